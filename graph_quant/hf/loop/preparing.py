"""The native loop skips `prepare_inputs_for_generation`, so a model's own must add nothing."""

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin, PreTrainedModel

from graph_quant.decoding.refusal import refuse_unless

_STOCK = GenerationMixin.prepare_inputs_for_generation


class CacheOfLength(DynamicCache):
    """It has no tensors, for code that only asks how long it is."""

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


def check_preparation(model: PreTrainedModel, input_ids: Tensor, given: dict[str, object]) -> None:
    own = model.prepare_inputs_for_generation(input_ids, **given)
    stock = _STOCK(model, input_ids, **given)
    is_alike = all(_is_same(own.get(name), stock.get(name)) for name in own.keys() | stock.keys())
    refuse_unless(is_alike, "it prepares its inputs in a way of its own")
