"""Spares `generate` a search of the whole vocabulary at each token.

Four of its logits processors hide a few tokens, and find them with `torch.isin`. That can take as
long as a quantized model's products.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
import transformers
from torch import Tensor

from graph_quant._support.pickling import pickled_as

_MAKER = "_get_logits_processor"


class _Rule(NamedTuple):
    tokens: str
    hides_at: Callable[[Any, int], bool]
    example: tuple[Any, ...]


_RULES = {
    transformers.MinLengthLogitsProcessor: _Rule(
        "eos_token_id", lambda one, length: length < one.min_length, (3, [1, 4])
    ),
    transformers.MinNewTokensLengthLogitsProcessor: _Rule(
        "eos_token_id",
        lambda one, length: length - one.prompt_length_to_skip < one.min_new_tokens,
        (1, 2, [1, 4]),
    ),
    transformers.SuppressTokensLogitsProcessor: _Rule(
        "suppress_tokens", lambda one, length: True, ([1, 4],)
    ),
    transformers.SuppressTokensAtBeginLogitsProcessor: _Rule(
        "begin_suppress_tokens", lambda one, length: length == one.begin_index, ([1, 4], 3)
    ),
}


@functools.lru_cache(16)
def _columns(tokens: tuple[int, ...], width: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([x for x in tokens if 0 <= x < width], dtype=torch.int64, device=device)


class _Direct:
    graph_quant_rule: ClassVar[_Rule]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        rule = self.graph_quant_rule
        if not rule.hides_at(self, input_ids.shape[-1]):
            return scores.clone()
        tokens = tuple(getattr(self, rule.tokens).flatten().tolist())
        return scores.index_fill(-1, _columns(tokens, scores.shape[-1], scores.device), -torch.inf)


def _twin(processor: Any, kind: type) -> Any:
    twin: Any = object.__new__(kind)
    # Shared, as whoever made the processor may still change it.
    twin.__dict__ = vars(processor)
    return twin


@functools.cache
def _direct_kind(kind: type) -> type | None:
    """A subclass, since assisted generation looks for the library's classes. None if this
    transformers does something else than the rule says."""
    direct = type(kind.__name__, (_Direct, kind), {"graph_quant_rule": _RULES[kind]})
    with contextlib.suppress(Exception):
        stock, scores = kind(*_RULES[kind].example), torch.arange(12.0, device="cpu").view(2, 6)
        prompts = [scores[:, :length].long() for length in range(1, 6)]
        if all(stock(x, scores).equal(_twin(stock, direct)(x, scores)) for x in prompts):
            return direct
    return None


def _narrowed(processor: Any) -> Any:
    kind: Any = type(processor)
    rule = _RULES.get(kind)
    if not rule or not isinstance(getattr(processor, rule.tokens, None), Tensor):
        return processor
    direct = _direct_kind(kind)
    return _twin(processor, direct) if direct else processor


@pickled_as("hf.logits_processors")
def logits_processors(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    processors = copy.copy(getattr(type(model), _MAKER)(model, *args, **kwargs))
    processors[:] = map(_narrowed, processors)
    return processors


def narrow_logits_processors(model: Any) -> None:
    if hasattr(type(model), _MAKER):
        vars(model).setdefault(_MAKER, functools.partial(logits_processors, model))
