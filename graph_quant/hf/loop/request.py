"""The arguments that `generate` hands to its decoding method, and the native loop's checks."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from transformers import (
    Cache,
    DynamicCache,
    EncoderDecoderCache,
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
    TextStreamer,
)
from transformers.generation import BaseStreamer

from graph_quant.decoding.refusal import Refusal, refuse_unless
from graph_quant.hf.loop.caches import is_plain, is_recurrent, parts_of, state_count, states_of
from graph_quant.hf.loop.decoders import Kind
from graph_quant.hf.loop.preparation import (
    check_preparation,
    has_own_preparation,
    is_for_the_prompt,
)
from graph_quant_runtime.locks import cached_property

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_FOLLOWED = frozenset(
    "attention_mask decoder_attention_mask encoder_outputs logits_to_keep position_ids tokenizer "
    "use_cache".split()
).union(_CACHE_NAMES)
_LENGTHS = ("max_length", "min_length", "begin_index", "prompt_lookup_num_tokens")


def _is_off(name: str, value: object) -> bool:
    return value is None or (value is False and name.startswith("output_"))


@dataclass
class Request:
    model: PreTrainedModel
    prompts: Tensor
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    config: GenerationConfig
    streamer: BaseStreamer | None
    # The keywords for the model's `forward`.
    arguments: dict[str, Any]
    # Whether the user's code runs between the steps.
    has_callbacks: bool
    was_given_a_cache: bool

    def __post_init__(self) -> None:
        # TrOCR's checkpoints turn the cache off, which changes nothing but the time.
        is_off_by_default = self.has_encoder and self.model.generation_config.use_cache is False
        if is_off_by_default and self.cache is None and not self.config.return_dict_in_generate:
            settings = self.model.config.get_text_config(decoder=True)
            cache = EncoderDecoderCache(*(DynamicCache(config=settings) for _ in range(2)))
            self.arguments |= {"use_cache": True, "past_key_values": cache}

    @property
    def cache_name(self) -> str:
        return next((name for name in _CACHE_NAMES if name in self.arguments), _CACHE_NAMES[0])

    @property
    def cache(self) -> Cache:
        return self.arguments.get(self.cache_name)

    @property
    def has_encoder(self) -> bool:
        return bool(self.model.config.is_encoder_decoder)

    @property
    def mask_name(self) -> str:
        """The name of the prompts' mask among the arguments."""
        return "decoder_attention_mask" if self.has_encoder else "attention_mask"

    @property
    def source_mask(self) -> Tensor | None:
        return self.arguments.get("attention_mask") if self.has_encoder else None

    @cached_property
    def prompt_inputs(self) -> list[str]:
        """The names of the arguments that the loop does not follow, such as images."""
        return [
            name
            for name, value in self.arguments.items()
            if name not in _FOLLOWED and not _is_off(name, value)
        ]

    @property
    def unlisted_positions(self) -> int:
        """How many more positions the prompts have than tokens, as with `inputs_embeds`."""
        vectors = self.arguments.get("inputs_embeds")
        return 0 if vectors is None else int(vectors.shape[1] - self.prompts.shape[1])

    @cached_property
    def pad_token(self) -> int | None:
        token = self.config._pad_token_tensor
        return None if token is None else int(token)

    @cached_property
    def end_tokens(self) -> list[int]:
        tokens = self.config._eos_token_tensor
        return [] if tokens is None else tokens.tolist()

    def returns(self, what: str) -> bool:
        return bool(self.config.return_dict_in_generate and getattr(self.config, f"output_{what}"))

    @property
    def _has_users_cache(self) -> bool:
        return self.was_given_a_cache or getattr(self.cache, "_is_user_defined", False)

    @property
    def needs_cache(self) -> bool:
        return bool(self.config.return_dict_in_generate or self._has_users_cache)

    def kind(self) -> Kind:
        """Returns the request's kind, or raises a `Refusal` if the loop does not take it."""
        self._check_arguments()
        self._check_numbers()
        refuse_unless(len(self.paddings) == len(self.prompts), "its mask has other rows")
        given = self.arguments
        kind = Kind(
            cache_name=self.cache_name,
            has_mask="attention_mask" in given,
            has_position_ids=given.get("position_ids") is not None,
            has_logits_to_keep="logits_to_keep" in given,
        )
        counts = tuple(map(state_count, parts_of(self.cache)[0].layers))
        if any(counts):
            is_new = not (self.has_encoder or states_of(self.cache))
            refuse_unless(is_new, "it continues the states of recurrent layers")
            # Only attention needs a mask once the padding is gone.
            kind = kind._replace(state_counts=counts, has_mask=kind.has_mask and not all(counts))
        if not self.has_encoder:
            return kind
        outputs, mask = given["encoder_outputs"], self.source_mask
        # A vision encoder pools its states too. A decoder that read those would fail to lower.
        names = {*outputs} - {"pooler_output"} if isinstance(outputs, dict) else None
        is_usual = names == {"last_hidden_state"}
        refuse_unless(is_usual, "its encoder gives more than one tensor")
        states = outputs["last_hidden_state"]
        refuse_unless(states.dim() == 3 and states.numel(), "its encoder gives no sequence")
        source_rows = {len(states), len(states if mask is None else mask)}
        refuse_unless(source_rows == {len(self.prompts)}, "its prompts share a source")
        refuse_unless(mask is None or (mask.dim() == 2 and mask.any(1).all()), "a source is empty")
        is_odd = mask is not None and mask.shape[1] != states.shape[1]
        return kind._replace(
            source=(states.shape[2], states.dtype),
            has_mask=mask is not None,
            odd_mask_length=mask.shape[1] if mask is not None and is_odd else None,
        )

    def _check_arguments(self) -> None:
        refuse_unless(
            not (self.returns("attentions") or self.returns("hidden_states")),
            "it returns attentions or hidden states",
        )
        refuse_unless(not self.config.is_assistant, "it drafts for another model")
        refuse_unless(self.arguments.get("use_cache") and self.cache is not None, "it has no cache")
        refuse_unless(is_plain(self.cache), "its cache is no DynamicCache of keys and values")
        # The loop fills the cache only at its end. This streamer has no reader who could see that.
        is_observed = self.has_callbacks or type(self.streamer) not in (type(None), TextStreamer)
        refuse_unless(
            not (is_observed and self._has_users_cache),
            "a callback or a stream's reader may look at the cache that it was given",
        )
        prompts = self.prompts
        is_usual = prompts.dim() == 2 and prompts.dtype in (torch.int64, torch.int32)
        is_filled = len(prompts) and prompts.shape[-1] + self.unlisted_positions
        refuse_unless(is_usual and is_filled and prompts.is_cpu, "its prompt is not tokens")
        if self.prompt_inputs:
            self._check_prompt_inputs()
        elif has_own_preparation(self.model):
            check_preparation(self.model, prompts, self.arguments | {"is_first_iteration": True})
        if known := self.cache.get_seq_length():
            has_positions = self.arguments.get("position_ids") is not None
            is_continued = has_positions and known < prompts.shape[1]
            refuse_unless(is_continued, "its prompt does not repeat the cache's tokens")
            refuse_unless((self.config.num_beams or 1) == 1, "its beams continue a cache")

    def _check_prompt_inputs(self) -> None:
        """Refuses the request unless `forward` can take those with the prompts, and be done."""
        has_state = self.has_encoder or any(map(is_recurrent, parts_of(self.cache)[0].layers))
        is_new = not (has_state or self.cache.get_seq_length()) and self.unlisted_positions >= 0
        for name in self.prompt_inputs:
            is_done = is_new and is_for_the_prompt(self.model, self.arguments, name)
            refuse_unless(is_done, f"it is given {name}")

    def _check_numbers(self) -> None:
        """Refuses lengths that are floats or tensors, which the library takes too."""
        limited = (self.config, *self.criteria, *self.processors)
        lengths = [getattr(x, name, None) for x in limited for name in _LENGTHS]
        logits_to_keep = self.arguments.get("logits_to_keep")
        numbers = [*lengths, *self.end_tokens, logits_to_keep]
        are_whole = all(isinstance(x, Integral | None) for x in numbers)
        refuse_unless(are_whole, "a length or logits_to_keep is no integer")
        refuse_unless((logits_to_keep or 0) >= 0, "logits_to_keep is negative")

    @cached_property
    def paddings(self) -> list[int]:
        """The number of padding tokens before each prompt. Leaving them out must change nothing.

        Each unlisted position counts against them, so the number can be negative.
        """
        mask, position_ids = self.arguments.get(self.mask_name), self.arguments.get("position_ids")
        rows, length = len(self.prompts), self.prompts.shape[1] + self.unlisted_positions
        if mask is None:
            mask = torch.ones(rows, length, dtype=torch.bool)
        refuse_unless(mask.dim() == 2 and mask.shape[1] == length, "its mask has another length")
        paddings = length - (mask == 1).sum(1, keepdim=True)
        positions = torch.arange(length) - paddings
        is_real = positions >= 0
        is_on_the_left = (mask == is_real).all() and is_real[:, -1].all()
        refuse_unless(is_on_the_left, "its mask hides more than padding on the left")
        if position_ids is None:
            layers = parts_of(self.cache)[0].layers
            has_no_positions = layers and all(map(is_recurrent, layers))
            refuse_unless(
                is_real.all() or has_no_positions, "it counts padding among its positions"
            )
        elif position_ids.dim() != 2 or position_ids.shape[1] != length:
            raise Refusal("it has other positions than one for each token")
        else:
            is_counted = (position_ids == positions) | ~is_real
            refuse_unless(is_counted.all(), "its positions do not count from zero")
        return (paddings - self.unlisted_positions).flatten().tolist()
