"""Builds a model's decoder, checks it against the model, and tells when it is outdated."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutput

from graph_quant._support.compat import torch_modules
from graph_quant._support.errors import first_line, is_out_of_memory
from graph_quant._support.tensors import collector_paused
from graph_quant.decoding.decoder import Decoder, in_plain_modes
from graph_quant.decoding.lowering import Lowered, StepInputs, lower
from graph_quant.decoding.refusal import Refusal, refuse_unless
from graph_quant.eager.libraries import has_users_hooks
from graph_quant.engine.compiled import CompiledForward
from graph_quant.engine.recorder import call_eagerly
from graph_quant.engine.replay.journal import Copies, Journal
from graph_quant.engine.replay.journal_recorder import JournaledCall
from graph_quant.engine.replay.model_guard import Functions, ModelGuard, Unwatchable
from graph_quant.engine.strategy import is_training
from graph_quant.files.programs import drafts_in
from graph_quant.hf.loop import caches
from graph_quant.hf.loop.preparation import CacheOfLength, check_preparation, has_own_preparation
from graph_quant_runtime.locks import Lock

# Two prompts that differ in their last token alone, in hundredths of the vocabulary. The special
# tokens, whose large values make rounding matter more, lie at its ends.
_PROMPTS = [[11, 23, 37, 41], [11, 23, 37, 53]]
_SOURCE_LENGTH = 10
# A journal is checked for this many tokens, or for a few times its own position.
_FARTHEST = 8192
# A share of the logits' spread. Rounding alone gives a few hundredths.
_LARGEST_ERROR = 0.25
# A model that was refused so often in a row is not tried again when it changes.
_MOST_REFUSALS = 3
_log = logging.getLogger("graph_quant")


class Kind(NamedTuple):
    """A description of the arguments that `generate` gives each step. Each has its own decoder."""

    cache_name: str
    has_mask: bool
    has_position_ids: bool
    has_logits_to_keep: bool
    # For an encoder-decoder, the width and dtype of the encoder's states, and the length of a mask
    # that is not as long as they are.
    source: tuple[int, torch.dtype] | None = None
    odd_mask_length: int | None = None
    # If some of the cache's layers are recurrent, how many states each has room for.
    state_counts: tuple[int, ...] = ()

    def new_cache(self) -> Cache:
        """Returns a cache that keeps every position, so that a sliding window shows in the mask."""
        own = DynamicCache()
        own.layers += [caches.new_layer(x) if x else DynamicLayer() for x in self.state_counts]
        return EncoderDecoderCache(own, DynamicCache()) if self.source else own

    def arguments(self, tokens: Tensor, cache: Cache) -> dict[str, Any]:
        name = "decoder_input_ids" if self.source else "input_ids"
        return {name: tokens, self.cache_name: cache, "use_cache": True, "return_dict": True}


def _tensors_of(model: PreTrainedModel) -> list[Tensor]:
    holders = torch_modules.all_tensor_holders(model)
    return [x for holder in holders for x in holder.values() if isinstance(x, Tensor)]


class Builder:
    """The trial steps that make a decoder. `functions` and `copies` collect what it relies on."""

    def __init__(self, model: PreTrainedModel, forward: CompiledForward, kind: Kind) -> None:
        self._model, self._forward, self._kind = model, forward, kind
        self._prompts = torch.empty(0)
        self.functions: Functions = {}
        self.copies = Copies()
        # The own part of the cache that the trial prompts have left.
        self.filled_cache: Cache = DynamicCache()
        self._source_cache: list[tuple[Tensor, Tensor]] = []
        # Whether attention to the source leaves out what the mask hides.
        self.masks_source = False

    def _source_mask(self) -> Tensor:
        length = self._kind.odd_mask_length or _SOURCE_LENGTH
        return (torch.arange(length) < length // 2).long()[None]

    def _source_arguments(self, rows: int) -> dict[str, object]:
        if self._kind.source is None:
            return {}
        width, dtype = self._kind.source
        generator = torch.Generator().manual_seed(0)
        encoded = torch.randn(1, _SOURCE_LENGTH, width, generator=generator).to(dtype)
        given: dict[str, object] = {"encoder_outputs": BaseModelOutput(encoded.repeat(rows, 1, 1))}
        if self._kind.has_mask:
            given["attention_mask"] = self._source_mask().repeat(rows, 1)
        return given

    @in_plain_modes()
    def run_prompts(self) -> Tensor:
        """Returns the trial prompts' logits, from the model's own Python."""
        vocabulary = self._model.config.get_text_config(decoder=True).vocab_size
        self._prompts = prompts = torch.tensor(_PROMPTS) * vocabulary // 100
        cache = self._kind.new_cache()
        given = self._kind.arguments(prompts, cache) | self._source_arguments(len(prompts))
        logits: Tensor = call_eagerly(lambda: self._model(**given)).logits.float()
        self.filled_cache = caches.parts_of(cache)[0]
        self._source_cache = [(k[:1], v[:1]) for k, v in caches.keys_and_values(cache)[1]]
        return logits

    def _cache_at(self, position: int) -> Cache:
        cache, filled = self._kind.new_cache(), self.filled_cache
        own, source = caches.parts_of(cache)
        pairs, _ = caches.keys_and_values(filled)
        for index, pair in zip(caches.filled_layers(filled), pairs, strict=True):
            own.update(*(x[:1, :, :1].expand(-1, -1, position, -1) for x in pair), index)
        if caches.states_of(filled):
            caches.fill_states(own, filled, [caches.memory_of(filled)], position)
        for index, pair in enumerate(self._source_cache):
            source.update(*pair, index)
            cache.is_updated[index] = True
        return cache

    def _step_arguments(self, position: int) -> dict[str, Any]:
        """Returns the arguments of a step at that position, without the token and the cache."""
        given = self._source_arguments(1)
        if self._kind.has_mask and not self._kind.source:
            given["attention_mask"] = torch.ones(1, position + 1, dtype=torch.int64)
        if self._kind.has_position_ids:
            given["position_ids"] = torch.tensor([[position]])
        if self._kind.has_logits_to_keep:
            given["logits_to_keep"] = 1
        return given

    def _check_preparation(self, position: int) -> None:
        given = self._step_arguments(position) | {"use_cache": True, "next_sequence_length": 1}
        given[self._kind.cache_name] = CacheOfLength(position)
        check_preparation(self._model, torch.zeros(1, position + 1, dtype=torch.int64), given)

    def _journal(self, position: int) -> tuple[JournaledCall, Journal | None, StepInputs]:
        token = self._prompts[:1, -1:].clone()
        cache = self._cache_at(position)
        given = self._kind.arguments(token, cache) | self._step_arguments(position)
        mask = None if self._kind.source else given.get("attention_mask")
        cached = *caches.keys_and_values(cache), caches.states_of(cache), caches.counters_of(cache)
        inputs = StepInputs(token, given.get("position_ids"), mask, *cached)
        call, journal = self._forward.journal(given, max(_FARTHEST, 3 * position))
        self.functions = self.functions | call.functions
        return call, journal, inputs

    @in_plain_modes()
    def lower_at(self, position: int) -> Lowered:
        call, journal, inputs = self._journal(position)
        if call.ran_other_code:
            # Once, it may have been an import or a finalizer.
            call, journal, inputs = self._journal(position)
        if journal is None:
            raise Refusal(call.horizon.reason)
        is_int8 = self._forward.plans.config.attention == "int8"
        guard = self._check_preparation if has_own_preparation(self._model) else None
        return lower(
            journal, call.state, inputs, self.copies, is_int8=is_int8, position_guard=guard
        )

    @in_plain_modes()
    def build(self, expected: Tensor) -> Decoder:
        """Returns a decoder that has been checked against `expected`, from `run_prompts`."""
        lowered = self.lower_at(len(_PROMPTS[0]))
        refuse_unless(torch.equal(*expected[:, :-1]), "a prompt's tokens see later ones")
        self.masks_source = any(x.any() for x in lowered.hidden_sources)
        if self.masks_source:
            masked = self._source_mask()[0] == 0
            follows_mask = all(torch.equal(x, masked) for x in lowered.hidden_sources)
            refuse_unless(follows_mask, "it derives the source's mask from another")
        drafts = drafts_in(Path(self._model.name_or_path))
        decoder = Decoder(lowered, self._forward.plans.config, _tensors_of(self._model), drafts)
        self._check(decoder, expected[0])
        return decoder

    def _check(self, decoder: Decoder, expected: Tensor) -> None:
        """Compares the decoder's logits for a trial prompt with the model's.

        This also tests the journal, which was made at a later position and for one token at a time.
        """
        prompt = self._prompts[0].numpy()
        refuse_unless(decoder.reach(len(prompt), self.lower_at) == len(prompt), decoder.limit)
        sequences = [decoder.new_sequence() for _ in prompt]
        found = torch.empty_like(expected)
        for index, sequence in enumerate(sequences):
            if self._kind.source:
                seen = self._source_mask()[0] == 1 if self.masks_source else None
                caches.add_source(sequence, self._source_cache, 0, seen, is_int8=decoder.is_int8)
            sequence.set_tokens(prompt[: index + 1])
            sequence.ask_for_logits(found[index].numpy())
        with decoder.steps.joined() as caller:
            decoder.steps.run(caller, sequences)
        # The first token's logits are the noisiest, and a fault there would reach the others.
        error = (found - expected)[1:].std(1).mean()
        spread = expected[1:].std(1).mean()
        is_close = error <= _LARGEST_ERROR * spread
        refuse_unless(is_close, "a prompt gives other logits than its tokens do one by one")


class _SavedAttributes:
    """A copy of what a model holds before a trial.

    Dynamic RoPE, for one, remembers the longest sequence so far, and a trial must not decide what
    the model's own Python does afterwards.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        holders = torch_modules.all_tensor_holders(model)
        self._copies = [(holder, dict(holder)) for holder in holders]

    def restore(self) -> None:
        for holder, copy in self._copies:
            holder.update(copy)


class WatchedDecoder:
    """A decoder, and what must stay as it is for that to be the model's step."""

    def __init__(self, model: PreTrainedModel, builder: Builder) -> None:
        self._model, self.builder = model, builder
        # A prompt may reset what an earlier sequence has left in the model, as dynamic RoPE does.
        expected = builder.run_prompts()
        self._guard = ModelGuard(model, {})
        self.decoder = builder.build(expected)
        self._watch_functions()

    def _watch_functions(self) -> None:
        copies = self.builder.copies
        is_unchanged = self._guard.holds() and copies.are_unchanged()
        refuse_unless(is_unchanged, "a step changes the model")
        copies.take()
        self._guard = ModelGuard(self._model, self.builder.functions)

    def _lower_at(self, position: int) -> Lowered:
        attributes = _SavedAttributes(self._model)
        try:
            lowered = self.builder.lower_at(position)
            self._watch_functions()
        except Refusal:
            attributes.restore()
            raise
        return lowered

    def reach(self, positions: int) -> int:
        return self.decoder.reach(positions, self._lower_at)

    def usual_windows(self) -> list[int | None]:
        """Returns each layer's sliding window in the cache that `generate` makes, or None."""
        return caches.windows_of(DynamicCache(config=self._model.config), self.builder.filled_cache)

    def is_current(self) -> bool:
        return self._guard.holds() and self.builder.copies.are_unchanged()

    def seems_current(self) -> bool:
        """Whether the model is unchanged, by a quicker check than `is_current`.

        It misses only a tensor whose shape or strides were changed in place.
        """
        return self._guard.has_same_members() and self.builder.copies.are_unchanged()


@dataclass(frozen=True)
class _Refused:
    reason: str
    count: int
    # None if a change would make no difference.
    guard: ModelGuard | None

    def is_current(self) -> bool:
        return self.guard is None or self.guard.holds()


class Decoders:
    """A model's decoders, or the reasons why it has none, by the kind of request."""

    def __init__(self) -> None:
        self._known: dict[Kind, WatchedDecoder | _Refused] = {}
        self._building = Lock()

    def first(self) -> WatchedDecoder | None:
        return next((x for x in self._known.values() if isinstance(x, WatchedDecoder)), None)

    def get(
        self, model: PreTrainedModel, forward: CompiledForward, kind: Kind, prompt_length: int
    ) -> WatchedDecoder:
        known = self._known.get(kind)
        if known is None or not known.is_current():
            # A decoder that is still current shows that neither has changed.
            refuse_unless(not has_users_hooks(model), "it has hooks")
            refuse_unless(not is_training(model), "it is in training mode")
            # Threads that come together must get one decoder, or they would share no steps.
            with self._building, collector_paused():
                if self._known.get(kind) is known:
                    attributes = _SavedAttributes(model)
                    made = self._known[kind] = _attempt(model, Builder(model, forward, kind), known)
                    if isinstance(made, _Refused) or made.reach(prompt_length) < prompt_length:
                        attributes.restore()
                known = self._known[kind]
        if isinstance(known, _Refused):
            raise Refusal(known.reason)
        return known


def _attempt(
    model: PreTrainedModel, builder: Builder, earlier: WatchedDecoder | _Refused | None
) -> WatchedDecoder | _Refused:
    try:
        return WatchedDecoder(model, builder)
    except Unwatchable as error:
        return _Refused(str(error), _MOST_REFUSALS, None)
    except Refusal as refusal:
        reason = str(refusal)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        _log.debug("A trial step failed here:", exc_info=True)
        reason = f"a trial step failed: {first_line(error)}"
    count = earlier.count + 1 if isinstance(earlier, _Refused) else 1
    try:
        is_final = count >= _MOST_REFUSALS
        return _Refused(reason, count, None if is_final else ModelGuard(model, builder.functions))
    except Unwatchable:
        return _Refused(reason, count, None)
