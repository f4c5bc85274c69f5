"""Spares `generate` a search of the whole vocabulary at each token.

Four of its logits processors hide a few tokens, and find them with `torch.isin`. That can take as
long as a quantized model's products. Here their own code runs on one score, to say whether and how
it hides them at this step.
"""

import copy
import functools
from typing import Any

import torch
import transformers
from torch import Tensor

# Each class, and its attribute that lists the tokens.
_HIDING = {
    transformers.MinLengthLogitsProcessor: "eos_token_id",
    transformers.MinNewTokensLengthLogitsProcessor: "eos_token_id",
    transformers.SuppressTokensLogitsProcessor: "suppress_tokens",
    transformers.SuppressTokensAtBeginLogitsProcessor: "begin_suppress_tokens",
}
_MAKER = "_get_logits_processor"
_FIRST_TOKEN = torch.zeros(1, dtype=torch.int64, device="cpu")
_ONE_SCORE = torch.zeros(1, 1, dtype=torch.float32, device="cpu")


@functools.lru_cache(16)
def _columns(tokens: tuple[int, ...], width: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor([x for x in tokens if 0 <= x < width], dtype=torch.int64, device="cpu")


class _OnOneColumn:
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        kind: Any = type(self).__bases__[-1]
        if not scores.is_cpu:
            return kind.__call__(self, input_ids, scores)
        trial = object.__new__(kind)
        vars(trial).update(vars(self), **{_HIDING[kind]: _FIRST_TOKEN})
        value = trial(input_ids, _ONE_SCORE)
        if value is _ONE_SCORE:
            return scores
        if not (hidden := value.item()):
            return scores.clone()
        tokens = getattr(self, _HIDING[kind]).flatten().tolist()
        return scores.index_fill(-1, _columns(tuple(tokens), scores.shape[-1]), hidden)


# Subclasses, since assisted generation looks for the library's classes.
_NARROWED = {kind: type(kind.__name__, (_OnOneColumn, kind), {}) for kind in _HIDING}


def _narrowed(processor: Any) -> Any:
    kind = type(processor)
    if kind not in _HIDING or not isinstance(getattr(processor, _HIDING[kind], None), Tensor):
        return processor
    twin: Any = object.__new__(_NARROWED[kind])
    # Shared, as whoever made the processor may still change it.
    twin.__dict__ = vars(processor)
    return twin


def logits_processors(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Saved pickles name this function."""
    processors = copy.copy(getattr(type(model), _MAKER)(model, *args, **kwargs))
    processors[:] = map(_narrowed, processors)
    return processors


def narrow_logits_processors(model: Any) -> None:
    if hasattr(type(model), _MAKER):
        vars(model).setdefault(_MAKER, functools.partial(logits_processors, model))
