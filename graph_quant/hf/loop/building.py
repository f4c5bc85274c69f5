"""Makes a model's decoder from a journal of one step, and checks it against the model."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import BaseModelOutput

from graph_quant._support.compat import torch_dispatch, torch_modules
from graph_quant.decoding.decoder import Decoder
from graph_quant.decoding.lowering import Lowered, StepInputs, lower
from graph_quant.decoding.refusal import Refusal, refuse_unless
from graph_quant.engine.compiled import CompiledForward
from graph_quant.engine.recorder import call_eagerly
from graph_quant.engine.replay.copies import Copies
from graph_quant.engine.replay.journal import Journal
from graph_quant.engine.replay.journaled_call import JournaledCall
from graph_quant.engine.replay.other_code import Functions
from graph_quant.hf.loop import states
from graph_quant.hf.loop.caches import add_source, filled_layers, keys_and_values, parts_of
from graph_quant.hf.loop.preparing import CacheOfLength, check_preparation, has_own_preparation

Result = TypeVar("Result")
# Two prompts that differ in their last token alone, in hundredths of the vocabulary. The special
# tokens, whose large values make rounding matter more, lie at its ends.
_PROMPTS = [[11, 23, 37, 41], [11, 23, 37, 53]]
_SOURCE_LENGTH = 10
# A journal is checked for this many tokens, or for a few times its own position.
_FARTHEST = 8192
# Of the logits' spread. Rounding alone gives a few hundredths.
_LARGEST_ERROR = 0.25


class Kind(NamedTuple):
    """Which arguments `generate` gives each step."""

    cache_name: str
    has_mask: bool
    has_position_ids: bool
    has_logits_to_keep: bool
    # Of an encoder-decoder: its states' width and dtype, and the length of a mask that is not as
    # long as they are.
    source: tuple[int, torch.dtype] | None = None
    odd_mask_length: int | None = None
    # If some of the cache's layers are recurrent, how many states each has room for.
    state_counts: tuple[int, ...] = ()

    def new_cache(self) -> Cache:
        """It keeps every position, so that a sliding window shows in the mask."""
        own = DynamicCache()
        own.layers += [states.new_layer(x) if x else DynamicLayer() for x in self.state_counts]
        return EncoderDecoderCache(own, DynamicCache()) if self.source else own

    def arguments(self, tokens: Tensor, cache: Cache) -> dict[str, Any]:
        name = "decoder_input_ids" if self.source else "input_ids"
        return {name: tokens, self.cache_name: cache, "use_cache": True, "return_dict": True}


def _plainly(function: Callable[..., Result]) -> Callable[..., Result]:
    """Its tensors outlive the request, so they must not take on that one's modes."""

    @functools.wraps(function)
    def call(*args: object) -> Result:
        with torch_dispatch.inference_mode(False), torch.no_grad():
            return function(*args)

    return call


def _tensors_of(model: PreTrainedModel) -> list[Tensor]:
    holders = torch_modules.all_tensor_holders(model)
    return [x for holder in holders for x in holder.values() if isinstance(x, Tensor)]


class Builder:
    """`functions` and `copies` collect what the decoder relies on."""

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
        states = torch.randn(1, _SOURCE_LENGTH, width, generator=generator).to(dtype)
        given: dict[str, object] = {"encoder_outputs": BaseModelOutput(states.repeat(rows, 1, 1))}
        if self._kind.has_mask:
            given["attention_mask"] = self._source_mask().repeat(rows, 1)
        return given

    @_plainly
    def run_prompts(self) -> Tensor:
        """Returns their logits, from the model's own Python."""
        vocabulary = self._model.config.get_text_config(decoder=True).vocab_size
        self._prompts = prompts = torch.tensor(_PROMPTS) * vocabulary // 100
        cache = self._kind.new_cache()
        given = self._kind.arguments(prompts, cache) | self._source_arguments(len(prompts))
        logits: Tensor = call_eagerly(lambda: self._model(**given)).logits.float()
        self.filled_cache = parts_of(cache)[0]
        self._source_cache = [(k[:1], v[:1]) for k, v in keys_and_values(cache)[1]]
        return logits

    def _cache_at(self, position: int) -> Cache:
        cache, filled = self._kind.new_cache(), self.filled_cache
        own, source = parts_of(cache)
        for index, pair in zip(filled_layers(filled), keys_and_values(filled)[0], strict=True):
            own.update(*(x[:1, :, :1].expand(-1, -1, position, -1) for x in pair), index)
        if states.states_of(filled):
            states.fill_states(own, filled, [states.memory_of(filled)], position)
        for index, pair in enumerate(self._source_cache):
            source.update(*pair, index)
            cache.is_updated[index] = True
        return cache

    def _step_arguments(self, position: int) -> dict[str, Any]:
        """Without the token and the cache."""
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
        token, cache = self._prompts[:1, -1:].clone(), self._cache_at(position)
        given = self._kind.arguments(token, cache) | self._step_arguments(position)
        mask = None if self._kind.source else given.get("attention_mask")
        cached = *keys_and_values(cache), states.states_of(cache), states.counters_of(cache)
        inputs = StepInputs(token, given.get("position_ids"), mask, *cached)
        call, journal = self._forward.journal(given, max(_FARTHEST, 3 * position))
        self.functions = self.functions | call.functions
        return call, journal, inputs

    @_plainly
    def lower_at(self, position: int) -> Lowered:
        call, journal, inputs = self._journal(position)
        if call.ran_other_code:
            # Once, it may have been an import or a finalizer.
            call, journal, inputs = self._journal(position)
        if journal is None:
            raise Refusal(call.horizon.reason)
        is_narrow = self._forward.plans.config.attention == "int8"
        lowered = lower(journal, call.state, inputs, is_narrow, self.copies)
        if has_own_preparation(self._model):
            lowered.recipe.actions.append(
                lambda frame: self._check_preparation(position + frame.tokens)
            )
        return lowered

    @_plainly
    def build(self, expected: Tensor) -> Decoder:
        """`expected` is what `run_prompts` gave."""
        lowered = self.lower_at(len(_PROMPTS[0]))
        refuse_unless(torch.equal(*expected[:, :-1]), "a prompt's tokens see later ones")
        self.masks_source = any(x.any() for x in lowered.hidden_sources)
        if self.masks_source:
            masked = self._source_mask()[0] == 0
            follows_mask = all(torch.equal(x, masked) for x in lowered.hidden_sources)
            refuse_unless(follows_mask, "it derives the source's mask from another")
        decoder = Decoder(lowered, self._forward.plans.config, _tensors_of(self._model))
        self._check(decoder, expected[0])
        return decoder

    def _check(self, decoder: Decoder, expected: Tensor) -> None:
        """The journal was made after these positions, and of one token at a time."""
        prompt = self._prompts[0].numpy()
        refuse_unless(decoder.reach(len(prompt), self.lower_at) == len(prompt), decoder.limit)
        texts, found = [decoder.new_text() for _ in prompt], torch.empty_like(expected)
        for index, text in enumerate(texts):
            if self._kind.source:
                seen = self._source_mask()[0] == 1 if self.masks_source else None
                add_source(text, self._source_cache, 0, seen, decoder.is_narrow)
            text.set_tokens(prompt[: index + 1])
            text.ask_for_logits(found[index])
        with decoder.steps.joined() as caller:
            decoder.steps.run(caller, texts)
        # The first token's logits are the noisiest, and a fault there would reach the others.
        error = (found - expected)[1:].std(1).mean()
        spread = expected[1:].std(1).mean()
        is_close = error <= _LARGEST_ERROR * spread
        refuse_unless(is_close, "a prompt gives other logits than its tokens do one by one")
