"""Spares `generate` a search of the whole vocabulary at each token.

Four of its logits processors hide a few tokens, and find them with `torch.isin`. That can take as
long as a quantized model's products. Here their own code runs on those tokens' columns alone.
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


class _OnItsColumns:
    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        kind: Any = type(self).__bases__[-1]
        tokens = getattr(self, _HIDING[kind]).flatten().long().to(scores.device)
        columns = tokens[(tokens >= 0) & (tokens < scores.shape[-1])]
        narrow = object.__new__(kind)
        vars(narrow).update(vars(self), **{_HIDING[kind]: torch.arange(len(columns))})
        return scores.index_copy(-1, columns, narrow(input_ids, scores.index_select(-1, columns)))


# Subclasses, since assisted generation looks for the library's classes.
_NARROWED = {kind: type(kind.__name__, (_OnItsColumns, kind), {}) for kind in _HIDING}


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
