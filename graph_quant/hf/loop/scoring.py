"""transformers' logits processors as native rules. Any other is called between them."""

import math
import sys
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field

import torch
import transformers
from torch import Tensor
from transformers import LogitsProcessor, LogitsProcessorList

from graph_quant.engine.replay.model_guard import is_other_code
from graph_quant.ops import ops
from graph_quant_runtime.locks import cached_property
from graph_quant_runtime.program import Array

_FOREVER = sys.maxsize // 2
# The processors that hide tokens: the attribute that lists them, and the lengths at which they do.
_HIDERS: dict[type, tuple[str, Callable[[LogitsProcessor], tuple[int, int]]]] = {
    transformers.MinLengthLogitsProcessor: ("eos_token_id", lambda x: (0, x.min_length)),
    transformers.MinNewTokensLengthLogitsProcessor: (
        "eos_token_id",
        lambda x: (0, x.prompt_length_to_skip + x.min_new_tokens),
    ),
    transformers.SuppressTokensLogitsProcessor: ("suppress_tokens", lambda _: (0, _FOREVER)),
    transformers.SuppressTokensAtBeginLogitsProcessor: (
        "begin_suppress_tokens",
        lambda x: (x.begin_index, x.begin_index + 1),
    ),
}
# The processors that are settings of the op, with their attributes, in the order that they apply.
_SETTINGS: dict[type, str] = {
    transformers.RepetitionPenaltyLogitsProcessor: "penalty",
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}
# Each of these forces a token at one length, and does nothing at any other.
_FORCERS: dict[type, Callable[[LogitsProcessor], int]] = {
    transformers.ForcedBOSTokenLogitsProcessor: lambda _: 1,
    transformers.ForcedEOSTokenLogitsProcessor: lambda x: x.max_length - 1,
}
_NEUTRAL = {"penalty": 1.0, "temperature": 1.0, "top_k": 0.0, "top_p": 1.0, "min_p": 0.0}
# A processor with any other attribute is of a transformers that may mean something else by it.
_KNOWN_ATTRIBUTES = frozenset(
    "begin_index begin_suppress_tokens bos_token_id cu_seq_lens_q eos_token_id filter_value "
    "logits_indices max_length min_length min_new_tokens min_tokens_to_keep prompt_ignore_length "
    "prompt_length_to_skip suppress_tokens".split()
).union(_NEUTRAL)


@dataclass
class Rules:
    """The arguments of one call of `adjust_scores`."""

    settings: dict[str, float] = field(default_factory=dict)
    hidden: list[tuple[int, int, int]] = field(default_factory=list)

    def takes(self, processor: LogitsProcessor) -> bool:
        """Whether the op would apply that processor after those that it already has."""
        order = list(_NEUTRAL)
        # Hidden tokens come with the penalty, before or after it.
        first_later = 1 if type(processor) in _HIDERS else order.index(_SETTINGS[type(processor)])
        return not any(name in self.settings for name in order[first_later:])

    def add(self, processor: LogitsProcessor) -> None:
        if name := _SETTINGS.get(type(processor)):
            self.settings[name] = float(getattr(processor, name))
            return
        name, lengths_of = _HIDERS[type(processor)]
        first, end = lengths_of(processor)
        self.hidden += [(x, first, end) for x in getattr(processor, name).flatten().tolist()]

    @cached_property
    def tensors(self) -> tuple[Tensor, Tensor]:
        settings = torch.tensor([*(_NEUTRAL | self.settings).values()], dtype=torch.float64)
        return settings, torch.tensor(self.hidden, dtype=torch.int64).view(-1, 3)

    def without_padding(self, padding: int) -> tuple[Array, Array]:
        settings, hidden = self.tensors
        return settings.numpy(), hidden.numpy() - [0, padding, padding]


def _is_one_of(processor: LogitsProcessor, kinds: Container[type]) -> bool:
    kind = type(processor)
    if kind not in kinds or is_other_code(kind.__call__):
        return False
    return vars(processor).keys() <= _KNOWN_ATTRIBUTES


def _is_native(processor: LogitsProcessor, paddings: Sequence[int]) -> bool:
    if not _is_one_of(processor, {*_HIDERS, *_SETTINGS}):
        return False
    if type(processor) is transformers.RepetitionPenaltyLogitsProcessor:
        # The rule leaves out the padding, and nothing else.
        ignored = processor.prompt_ignore_length
        if isinstance(ignored, Tensor):
            return ignored.tolist() == list(paddings)
        return all(max(x, 0) == (ignored or 0) for x in paddings)
    keeps_one = getattr(processor, "min_tokens_to_keep", 1) == 1
    return keeps_one and getattr(processor, "filter_value", -math.inf) == -math.inf


def _in_stages(
    processors: Sequence[LogitsProcessor], paddings: Sequence[int]
) -> list[Rules | LogitsProcessorList]:
    stages: list[Rules | LogitsProcessorList] = []
    for processor in processors:
        if not _is_native(processor, paddings):
            stages.append(LogitsProcessorList([processor]))
            continue
        rules = stages[-1] if stages else None
        if not (isinstance(rules, Rules) and rules.takes(processor)):
            stages.append(rules := Rules())
        rules.add(processor)
    return stages


class Scoring:
    """A list of logits processors, in which each run of native ones is one call of an op."""

    def __init__(self, processors: LogitsProcessorList, paddings: Sequence[int]) -> None:
        self._paddings = paddings
        self._stages = _in_stages(processors, paddings)
        forcers = [x for x in processors if _is_one_of(x, _FORCERS)]
        self.forced_lengths = [_FORCERS[type(x)](x) for x in forcers]
        others = [x for x in processors if x not in forcers]
        self._unforced_stages = _in_stages(others, paddings) if forcers else self._stages

    def as_rules(self) -> Rules | None:
        """Returns the rules for all but the forced lengths, or None if one op cannot do it all."""
        first, *others = self._unforced_stages or [Rules()]
        return first if isinstance(first, Rules) and not others else None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens = input_ids.long()
        if any(self._paddings):
            is_padding = torch.arange(tokens.shape[1]) < torch.tensor(self._paddings)[:, None]
            tokens = tokens.masked_fill(is_padding, -1)
        for stage in self._stages:
            if isinstance(stage, Rules):
                scores = ops.adjust_scores.default(scores.float(), tokens, *stage.tensors)
            else:
                scores = stage(input_ids, scores)
        return scores
