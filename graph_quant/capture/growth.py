"""Chooses the sizes to export at. Export fixes a size of 0 or 1, and a batch of 1 is the
commonest example."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from graph_quant._support.tensors import axis_order, in_order

# A place in the inputs: (which tensor, which axis).
Axis = tuple[int, int]
_MOST_COMBINED_AXES = 6


def resized(tensors: Sequence[Tensor], sizes: Mapping[Axis, int]) -> list[Tensor]:
    """Dense copies that are cut short, or lengthened by repeating the end, which keeps an order."""
    result = list(tensors)
    for (index, axis), size in sizes.items():
        tensor = result[index]
        if tensor.shape[axis] == 0:
            result[index] = tensor.new_zeros(
                (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
            )
        else:
            places = torch.arange(size).clamp(max=tensor.shape[axis] - 1)
            result[index] = tensor.index_select(axis, places)
    return [in_order(new, axis_order(old)) for new, old in zip(result, tensors, strict=True)]


def widened(tensors: Sequence[Tensor], groups: Iterable[Sequence[Axis]]) -> list[Tensor]:
    return resized(tensors, {axis: 2 for group in groups for axis in group})


def growable_groups(
    tensors: Sequence[Tensor], runs: Callable[[list[Tensor]], bool]
) -> list[tuple[Axis, ...]]:
    """The axes of size 0 or 1 that the model lets grow, grouped by which must grow together."""
    small = [
        (index, axis)
        for index, tensor in enumerate(tensors)
        for axis, size in enumerate(tensor.shape)
        if size < 2
    ]
    groups: list[tuple[Axis, ...]] = []

    def try_groups(candidates: Iterable[tuple[Axis, ...]]) -> None:
        for group in candidates:
            if all(axis in small for axis in group) and runs(widened(tensors, [*groups, group])):
                groups.append(group)
                small[:] = [axis for axis in small if axis not in group]

    positions = sorted({axis for _, axis in small})
    try_groups([tuple(axis for axis in small if axis[1] == position) for position in positions])
    if len(small) <= _MOST_COMBINED_AXES:
        try_groups([c for n in (1, 2, 3) for c in itertools.combinations(small, n)])
    return groups
