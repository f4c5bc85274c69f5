"""Runs the model and its graph at other sizes, to find what export assumed without saying."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graph_quant._support.errors import GraphQuantError
from graph_quant.capture.call import Call, flatten_output
from graph_quant.capture.conditions import Axis
from graph_quant.capture.export import quietly

_MOST_COMBINED_AXES = 6


class NoFastPaths(TorchFunctionMode):
    """Under any mode, stock attention takes the route that export sees."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


def resized(tensors: Sequence[Tensor], sizes: Mapping[Axis, int]) -> list[Tensor]:
    """Copies that are cut short, or lengthened by repeating the end, which keeps an order."""
    result = [tensor.clone() for tensor in tensors]
    for (index, axis), size in sizes.items():
        tensor = result[index]
        if tensor.shape[axis] == 0:
            result[index] = tensor.new_zeros(
                (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
            )
        else:
            result[index] = tensor.index_select(
                axis, torch.arange(size).clamp(max=tensor.shape[axis] - 1)
            )
    return result


@contextlib.contextmanager
def _repeatably(module: nn.Module) -> Iterator[None]:
    """Leaves the random generator and any state in buffers as they were."""
    writes = getattr(module, "meta", {}).get("graph_quant.writes_buffers", True)
    saved = [
        (owner, name, buffer, buffer.clone())
        for owner in (module.modules() if writes else ())
        for name, buffer in owner.named_buffers(recurse=False)
    ]
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad(), quietly():
            yield
    finally:
        for owner, name, buffer, before in saved:
            setattr(owner, name, buffer)
            if buffer.layout == torch.strided and not torch.equal(buffer, before):
                buffer.detach().copy_(before)


def outcome(module: nn.Module, call: Call, tensors: Sequence[Tensor]) -> Any:
    """The flattened output, or the exception."""
    try:
        with _repeatably(module), NoFastPaths():
            return flatten_output(call.run(module, [tensor.clone() for tensor in tensors]))
    except Exception as error:
        return error


def _close(a: Any, b: Any) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return type(a) is type(b) and a == b
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if not a.is_floating_point():
        return torch.equal(a, b) or (a.is_complex() and _close(*map(torch.view_as_real, (a, b))))
    # Masks are huge or infinite. They must match, and must not drown out the other values.
    huge = torch.finfo(a.dtype).max / 2
    ordinary = a.abs() < huge
    if not torch.equal(ordinary, b.abs() < huge):
        return False
    tolerance = 1e-3 if a.element_size() >= 4 else 5e-2
    a, b = a.where(ordinary, 0).double(), b.where(ordinary, 0).double()
    return bool((a - b).norm() <= tolerance * a.norm())


def agree(expected: Any, found: Any) -> bool:
    if isinstance(expected, Exception) or isinstance(found, Exception):
        return False
    return expected[1] == found[1] and all(map(_close, expected[0], found[0]))


def is_safe(model: nn.Module, graph: nn.Module, call: Call, tensors: Sequence[Tensor]) -> bool:
    """Whether the graph is right on these inputs, refuses them, or fails as the model does."""
    found = outcome(graph, call, tensors)
    if isinstance(found, GraphQuantError):
        return True
    expected = outcome(model, call, tensors)
    both_fail = isinstance(expected, Exception) and isinstance(found, Exception)
    return both_fail or agree(expected, found)


def widened(call: Call, groups: Iterable[Sequence[Axis]]) -> list[Tensor]:
    return resized(call.tensors, {axis: 2 for group in groups for axis in group})


def growable_groups(model: nn.Module, call: Call) -> list[tuple[Axis, ...]]:
    """The axes of size 0 or 1 that the model lets grow, grouped by which must grow together.

    Export fixes such a size with no guard, and a batch of 1 is the commonest example.
    """
    small = [
        (index, axis)
        for index, tensor in enumerate(call.tensors)
        for axis, size in enumerate(tensor.shape)
        if size < 2
    ]
    groups: list[tuple[Axis, ...]] = []

    def try_groups(candidates: Iterable[tuple[Axis, ...]]) -> None:
        for group in candidates:
            if all(axis in small for axis in group):
                trial = outcome(model, call, widened(call, [*groups, group]))
                if not isinstance(trial, Exception):
                    groups.append(group)
                    small[:] = [axis for axis in small if axis not in group]

    positions = sorted({axis for _, axis in small})
    try_groups([tuple(axis for axis in small if axis[1] == position) for position in positions])
    if len(small) <= _MOST_COMBINED_AXES:
        try_groups([c for n in (1, 2, 3) for c in itertools.combinations(small, n)])
    return groups
