"""The sequences of one `generate`, which the decoder advances for as far as it can."""

import sys
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from transformers.utils import ModelOutput

from graph_quant.decoding.lowering import KeysAndValues
from graph_quant.decoding.refusal import refuse_unless
from graph_quant.engine.recorder import call_eagerly
from graph_quant.hf.loop import caches
from graph_quant.hf.loop.decoders import Kind, WatchedDecoder
from graph_quant.hf.loop.request import Request
from graph_quant_runtime.sequence import Picking, Status, Tokens, TokenSequence
from graph_quant_runtime.sharing import Caller


def _without_padding(tokens: Tokens, padding: int) -> Tokens:
    """Returns a token for each real position. One that was given as a vector gets -1."""
    return tokens[padding:] if padding >= 0 else np.pad(tokens, (-padding, 0), constant_values=-1)


def _last_logits(outputs: ModelOutput) -> Tensor:
    logits: Tensor = outputs.logits
    return logits[:, -1].to(torch.float32, copy=True)


class Batch:
    """The rows of a request. Where the decoder can go no further, the model's `forward` does.

    Lengths count the padding, as those of `input_ids` do. The sequences themselves have none.
    """

    def __init__(
        self,
        request: Request,
        kind: Kind,
        watched: WatchedDecoder,
        caller: Caller,
        note: Callable[[str], None],
    ) -> None:
        """Checks that the decoder can take the request. A `Refusal` leaves everything unchanged."""
        self._request, self._watched, self._caller, self._note = request, watched, caller, note
        self._kind = kind
        self._decoder = decoder = watched.decoder
        self.paddings, prompts = request.paddings, request.prompts
        # Those in a cache, which also has the positions that `input_ids` lacks.
        self._cache_paddings = [x + request.unlisted_positions for x in self.paddings]
        fed = torch.tensor([request.pad_token or 0])
        fed = fed if request.prompt_inputs else torch.cat([fed, prompts.flatten()])
        is_readable = fed.min() >= 0 and fed.max() < decoder.readable_tokens
        refuse_unless(is_readable, "a token is outside its vocabulary")
        has_special = any(x in prompts[:, :-1] for x in decoder.special_tokens)
        refuse_unless(not has_special, "its prompt has a token that the model treats apart")
        has_past = request.prompt_inputs or request.cache.get_seq_length()
        continues_compressed = has_past and decoder.layers.are_expanded
        refuse_unless(not continues_compressed, "it continues a compressed cache")
        self._windows = caches.windows_of(request.cache, watched.builder.filled_cache)
        # Up to this many positions, no window has been found that the decoder's masks lack.
        self._checked_positions = min(filter(None, self._windows), default=sys.maxsize)
        refuse_unless(self._reach(prompts.shape[1]) == prompts.shape[1], self._limit)
        self._past = caches.keys_and_values(request.cache)[0]
        # The logits of the prompts' last positions, from when `forward` gives them until their use.
        self._first_logits: Tensor | None = None
        if request.prompt_inputs:
            self._run_prompts_in_forward()
        if self._past:
            expected = [(len(prompts), x.heads, x.head_size) for x in decoder.layers.own]
            found = [(*keys.shape[:2], keys.shape[3]) for keys, _ in self._past]
            refuse_unless(found == expected, "its cache is of another model or batch")
        self._is_native = True
        self._weights_version: object = None
        self._may_share_prompts = not (request.has_encoder or self._past)
        self._source: KeysAndValues = []
        self.sequences: list[TokenSequence] = []

    def _run_prompts_in_forward(self) -> None:
        """Runs prompts with inputs that the decoder cannot read, such as images."""
        request, cache = self._request, self._kind.new_cache()
        given = request.arguments | {request.cache_name: cache, "is_first_iteration": True}
        inputs = request.model.prepare_inputs_for_generation(request.prompts, **given)
        self._first_logits = _last_logits(request.model(**inputs, return_dict=True))
        self._past = caches.keys_and_values(cache)[0]
        lengths = {keys.shape[2] for keys, _ in self._past}
        length = request.prompts.shape[1] + request.unlisted_positions
        refuse_unless(lengths == {length}, "its prompt leaves more than its keys in the cache")
        refuse_unless(self._watched.is_current(), "its prompt changes the model")

    @property
    def has_first_logits(self) -> bool:
        return self._first_logits is not None

    def start(self) -> None:
        """Gives each prompt a sequence, with as much of its past as is known."""
        request, decoder, is_int8 = self._request, self._decoder, self._decoder.is_int8
        prompts = request.prompts.long().numpy()
        # Beams and samples of one prompt come one after another.
        repeats = max(request.config.num_beams or 1, request.config.num_return_sequences or 1)
        repeats = 1 if self._past else repeats
        self._source = self._encoded_source(repeats)
        self._weights_version = decoder.drop_outdated_prompts()
        for row in range(0, len(prompts), repeats):
            padding = self.paddings[row]
            prompt = _without_padding(prompts[row], padding)
            sequence = decoder.prompts.beginning_of(prompt) if self._may_share_prompts else None
            sequence = sequence or decoder.new_sequence()
            sequence.window = caches.longest_window(self._windows)
            if self._past:
                caches.add_past(
                    sequence, self._past, row, self._cache_paddings[row], is_int8=is_int8
                )
            if self._source:
                mask = request.source_mask if self._watched.builder.masks_source else None
                seen = None if mask is None else mask[row] != 0
                caches.add_source(sequence, self._source, row // repeats, seen, is_int8=is_int8)
            if decoder.memory_size and len(prompt) > 1:
                self._take_prompt(sequence, request.prompts[row, padding:-1])
            sequence.set_tokens(prompt[:-1] if repeats > 1 else prompt)
            self.sequences.append(sequence)
        if repeats > 1:
            self._run_for_logits()
            self.reorder([row // repeats for row in range(len(prompts))])
            self.set_tokens(request.prompts)
        self._past = []
        # The source's keys and values are large, and only a returned cache needs them again.
        self._source = self._source if request.needs_cache else []

    def _take_prompt(self, sequence: TokenSequence, tokens: Tensor) -> None:
        """Runs a recurrent model's prompt through `forward`, which takes it in chunks.

        The decoder would take it a token at a time. Each prompt goes alone, so that no other can
        change its bits.
        """
        cache = self._kind.new_cache()
        given = self._kind.arguments(tokens[None], cache)
        if self._kind.has_logits_to_keep:
            given["logits_to_keep"] = 1
        self._request.model(**given)
        sequence.memory = caches.memory_of(cache).numpy(force=True)
        sequence.set_past([], len(tokens))
        if past := caches.keys_and_values(cache)[0]:
            caches.add_past(sequence, past, row=0, padding=0, is_int8=self._decoder.is_int8)

    def _encoded_source(self, repeats: int) -> KeysAndValues:
        """Returns the keys and values of the encoder's output, from the model's first step."""
        request, kind = self._request, self._kind
        if not request.has_encoder:
            return []
        cache, outputs = kind.new_cache(), request.arguments["encoder_outputs"]
        given = kind.arguments(request.prompts[::repeats, :1], cache)
        given["encoder_outputs"] = type(outputs)(
            last_hidden_state=outputs["last_hidden_state"][::repeats]
        )
        if request.source_mask is not None:
            given["attention_mask"] = request.source_mask[::repeats]
        call_eagerly(lambda: request.model(**given))
        return caches.keys_and_values(cache)[1]

    def _reach(self, length: int) -> int:
        padding = min(self.paddings)
        positions = self._watched.reach(length - padding)
        if positions > self._checked_positions:
            checked = self._checked_positions
            self._checked_positions = self._decoder.reach_within(self._windows, checked)
        return min(positions, self._checked_positions) + padding

    @property
    def _limit(self) -> str:
        return self._decoder.limit or "its cache has a sliding window that its mask does not show"

    def set_tokens(self, input_ids: Tensor) -> None:
        rows = zip(self.sequences, input_ids.long().numpy(), self.paddings, strict=True)
        for sequence, tokens, padding in rows:
            sequence.set_tokens(_without_padding(tokens, padding))

    def _run_for_logits(self) -> Tensor:
        logits = torch.empty(len(self.sequences), self._decoder.vocabulary, dtype=torch.float32)
        for sequence, row in zip(self.sequences, logits.numpy(), strict=True):
            sequence.ask_for_logits(row)
        self._caller.is_streaming = False
        self._decoder.steps.run(self._caller, self.sequences)
        return logits

    def can_step(self, length: int) -> bool:
        """Whether the decoder can take the last of that many tokens."""
        if not self._is_native:
            return False
        if self._request.has_callbacks and not self._watched.seems_current():
            self._note("a callback has changed the model")
            self._may_share_prompts = False
            return False
        if self._reach(length) < length:
            self._note(self._limit)
            return False
        return True

    def pick_tokens(
        self, pickings: Sequence[Picking], pause: int, end: int, *, is_streaming: bool
    ) -> None:
        """Lets the decoder extend the running sequences to `pause` tokens, or with drafts to `end`.

        While it is streaming, it comes back after a short time with the tokens that it has.
        """
        self._caller.is_streaming = is_streaming
        end = self._reach(end - 1) + 1
        for sequence, picking, padding in zip(self.sequences, pickings, self.paddings, strict=True):
            if sequence.status == Status.RUNNING:
                sequence.ask_for_tokens(picking, min(pause, end) - padding, end - padding)
        self._decoder.steps.run(self._caller, self.sequences)

    @property
    def can_go_back(self) -> bool:
        return not self._decoder.memory_size

    def go_back(self, length: int) -> None:
        """Rewinds the sequences to when the last of that many tokens was picked."""
        rows = zip(self.sequences, self.paddings, strict=True)
        self.sequences = [sequence.fork(length - padding - 1) for sequence, padding in rows]

    def logits(self, input_ids: Tensor) -> Tensor:
        """Returns the logits of each row's last token."""
        if (first := self._first_logits) is not None:
            self._first_logits = None
            return first
        if self.can_step(input_ids.shape[1]):
            self.set_tokens(input_ids)
            return self._run_for_logits()
        self._fill_cache(input_ids)
        return self._logits_from_forward(input_ids)

    def _logits_from_forward(self, input_ids: Tensor) -> Tensor:
        return _last_logits(self._run_forward(input_ids))

    def _run_forward(self, input_ids: Tensor) -> ModelOutput:
        """Runs the tokens that the request's own cache lacks."""
        request, given = self._request, dict(self._request.arguments)
        length = input_ids.shape[1] + request.unlisted_positions
        positions = torch.arange(length) - torch.tensor(self._cache_paddings)[:, None]
        if given.get(request.mask_name) is not None:
            given[request.mask_name] = (positions >= 0).long()
        if given.get("position_ids") is not None:
            given["position_ids"] = positions.clamp(min=0)
        inputs = request.model.prepare_inputs_for_generation(
            input_ids, next_sequence_length=length - int(request.cache.get_seq_length()), **given
        )
        outputs: ModelOutput = request.model(**inputs, return_dict=True)
        request.arguments[request.cache_name] = outputs.get(request.cache_name, request.cache)
        return outputs

    def reorder(self, parents: Sequence[int]) -> None:
        """Makes each row go on from its parent's sequence. Beams share the pages of their past."""
        if not self._is_native:
            self._request.cache.reorder_cache(torch.tensor(parents))
            return
        earlier, self.sequences = self.sequences, []
        taken = set()
        for parent in parents:
            sequence = earlier[parent]
            self.sequences.append(sequence.fork(sequence.cached) if parent in taken else sequence)
            taken.add(parent)

    def _fill_cache(self, input_ids: Tensor) -> None:
        """Fills the request's own cache with all but the last token, and uses it from then on."""
        if not self._is_native:
            return
        self._is_native = False
        request = self._request
        if input_ids.shape[1] == request.prompts.shape[1]:
            return
        if self._decoder.layers.are_expanded:
            # The pages cannot be compressed again.
            self._run_forward(input_ids[:, :-1])
            return
        # The library feeds padding to the sequences that have ended.
        self.set_tokens(input_ids[:, :-1])
        self._run_for_logits()
        own, source = caches.parts_of(request.cache)
        like = self._watched.builder.filled_cache
        layers = self._decoder.layers.own
        caches.extend_cache(own, like, layers, self.sequences, self._cache_paddings)
        for index, pair in enumerate(self._source):
            repeats = len(self.sequences) // len(pair[0])
            source.update(*(x.repeat_interleave(repeats, 0) for x in pair), index)
            request.cache.is_updated[index] = True

    def finish(self, input_ids: Tensor) -> None:
        if self._may_share_prompts:
            if self._request.has_callbacks:
                self._decoder.drop_outdated_prompts()
            self._decoder.prompts.keep(self.sequences, self._weights_version)
        if self._request.needs_cache:
            self._fill_cache(input_ids)
