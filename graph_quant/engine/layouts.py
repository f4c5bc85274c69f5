"""Layouts, which describe a tensor before it is computed, and signatures of arguments."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graph_quant._support.tensors import order_of
from graph_quant_runtime.locks import cached_property

_SEQUENCES = (tuple, list, torch.Size)
# No value of one of these types equals a value of another.
SELF_DESCRIBING = frozenset(
    {int, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}
)


@dataclass(frozen=True, eq=False)
class Layout:
    """A tensor's shape, strides and dtype.

    Get one from `layout_of`. Equal layouts are then mostly one object, which is quick to compare
    and to hash.
    """

    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @cached_property
    def order(self) -> list[int]:
        """The axes from the outermost in memory to the innermost."""
        return order_of(self.shape, self.strides)

    @cached_property
    def is_dense(self) -> bool:
        dense = _dense_strides(self.shape, self.order)
        axes = zip(self.shape, self.strides, dense, strict=True)
        return all(size <= 1 or stride == wanted for size, stride, wanted in axes)

    @cached_property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize

    @cached_property
    def outline(self) -> tuple[object, ...]:
        """The part that stays the same at other sizes: the dtype, the rank and the empty axes."""
        return self.dtype, *(size == 0 for size in self.shape)

    def resized(self, shape: Sequence[int]) -> "Layout":
        """Returns a dense layout of that shape, with the same order of axes."""
        return _layout_with(torch.Size(shape), _dense_strides(shape, self.order), self.dtype)

    def empty(self, device: str = "cpu") -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def zeros(self) -> Tensor:
        tensor = self.empty()
        whole_storage = tensor.new_empty(0).set_(tensor.untyped_storage())
        whole_storage.zero_()
        return tensor


_layout_with = functools.lru_cache(2**13)(Layout)


def layout_of(x: Tensor) -> Layout:
    return _layout_with(x.shape, x.stride(), x.dtype)


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


class UnknownArgument(Exception):
    """The error for an argument that no signature can stand for."""


def _as_it_is(value: object) -> Hashable:
    if isinstance(value, Layout):
        return value
    raise UnknownArgument


def signature(value: Any, describe: Callable[[Any], Hashable] = _as_it_is) -> Hashable:
    """Returns a key that is equal only for values that no op can tell apart.

    So 1, 1.0 and True differ. `describe` gives the key of a tensor, or of whatever stands for one.
    """
    kind: Any = type(value)
    if kind in SELF_DESCRIBING:
        return value
    if kind is float or kind is bool:
        return kind, value if value else repr(value)
    if kind in _SEQUENCES or isinstance(value, list):
        if SELF_DESCRIBING.issuperset(map(type, value)):
            return kind, *value
        return kind, *[x if type(x) in SELF_DESCRIBING else signature(x, describe) for x in value]
    if kind is slice:
        return kind, signature((value.start, value.stop, value.step), describe)
    if isinstance(value, dict):
        return dict, *value, signature(tuple(value.values()), describe)
    return describe(value)
