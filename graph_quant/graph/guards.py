"""Graph nodes that refuse an input which the capture does not cover."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from graph_quant._support import compat
from graph_quant._support.errors import GraphQuantError

WAY_OUT = "Quantize again with such an example, or use quantize_dynamic, which needs none."


def tensor_message(name: str, dtype: torch.dtype, sizes: Sequence[int]) -> str:
    shape = ", ".join("*" if size < 0 else str(size) for size in sizes)
    return f"{name} must be a tensor of dtype {dtype} and shape ({shape}) on the CPU device"


def constant_message(name: str, expected: Any) -> str:
    return f"{name} was {expected!r} when the model was captured, and is fixed at that. {WAY_OUT}"


def items_message(name: str, keys: Sequence[Any]) -> str:
    return f"{name} must have exactly the items {list(keys)}, as when captured. {WAY_OUT}"


def shape_message(condition: str) -> str:
    return f"the captured graph holds only for input shapes where {condition}. {WAY_OUT}"


def check_tensor(x: Any, name: str, dtype: torch.dtype, sizes: Sequence[int]) -> Tensor:
    """A size of -1 is dynamic."""
    if not isinstance(x, Tensor):
        found = type(x).__name__
    elif (
        x.dtype != dtype
        or x.dim() != len(sizes)
        or not x.is_cpu
        or any(size >= 0 and x.shape[axis] != size for axis, size in enumerate(sizes))
    ):
        found = f"{x.dtype} of shape {tuple(x.shape)} on {x.device}"
    else:
        return x
    raise GraphQuantError(f"{tensor_message(name, dtype, sizes)}, not {found}. {WAY_OUT}")


def check_constant(value: Any, name: str, expected: Any) -> None:
    if value is not expected and (isinstance(value, Tensor) or value != expected):
        raise GraphQuantError(constant_message(name, expected))


def check_items(container: Any, name: str, keys: Sequence[Any]) -> Any:
    """The keys of a sequence are its indices."""
    if isinstance(container, Mapping):
        fits = len(container) == len(keys) and all(key in container for key in keys)
    else:
        fits = isinstance(container, list | tuple) and list(keys) == list(range(len(container)))
    if not fits:
        raise GraphQuantError(items_message(name, keys))
    return container


def check_shapes(holds: bool, condition: str) -> None:
    if not holds:
        raise GraphQuantError(shape_message(condition))


def check_not_all(sizes: Sequence[int], value: int, unless: Sequence[int], condition: str) -> None:
    """Refuses `sizes` that are all 0 or all 1, unless there are others and they are so too.

    Export takes such sizes for impossible, and would drop an ordinary check of them.
    """
    if torch.compiler.is_exporting():

        def all_equal(group: Sequence[int]) -> Tensor:
            return torch.stack([torch.scalar_tensor(size) == value for size in group]).all()

        holds = ~all_equal(sizes) | all_equal(unless) if unless else ~all_equal(sizes)
        compat.assert_tensor(holds, shape_message(condition))
    elif all(size == value for size in sizes):
        check_shapes(bool(unless) and all(size == value for size in unless), condition)


GUARDS = (check_tensor, check_constant, check_items, check_shapes, check_not_all)
