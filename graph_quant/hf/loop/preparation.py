"""Checks on `prepare_inputs_for_generation`, which the native loop does not call at each step."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedModel

from graph_quant.decoding.refusal import refuse_unless

_STOCK = GenerationMixin.prepare_inputs_for_generation


class CacheOfLength(DynamicCache):
    """A cache without tensors, for code that only asks how long it is."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def __bool__(self) -> bool:
        return True

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length


def has_own_preparation(model: PreTrainedModel) -> bool:
    return type(model).prepare_inputs_for_generation is not _STOCK


def _is_same(a: object, b: object) -> bool:
    return a is b or (isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b))


def _are_alike(a: dict[str, object], b: dict[str, object]) -> bool:
    return all(_is_same(a.get(name), b.get(name)) for name in a.keys() | b.keys())


def check_preparation(model: PreTrainedModel, input_ids: Tensor, given: dict[str, object]) -> None:
    own = model.prepare_inputs_for_generation(input_ids, **given)
    is_alike = _are_alike(own, _STOCK(model, input_ids, **given))
    refuse_unless(is_alike, "it prepares its inputs in a way of its own")


def is_for_the_prompt(model: PreTrainedModel, arguments: dict[str, Any], name: str) -> bool:
    """Whether the steps after the prompt get the same inputs without that argument."""
    later = {key: CacheOfLength(1) if isinstance(x, Cache) else x for key, x in arguments.items()}
    later["next_sequence_length"] = 1
    without = {key: x for key, x in later.items() if key != name}
    tokens = torch.zeros(1, 2, dtype=torch.int64)
    prepare = model.prepare_inputs_for_generation
    return _are_alike(prepare(tokens, **later), prepare(tokens, **without))
