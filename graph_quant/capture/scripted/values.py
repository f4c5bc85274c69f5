"""TorchScript's values as Python's ops take them."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graph_quant._support.compat import torch_ops, torch_trees

# TorchScript holds these as numbers.
DTYPES = [
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16),
    *(torch.float32, torch.float64, torch.complex32, torch.complex64, torch.complex128, torch.bool),
    *(None, None, None, torch.bfloat16),
]
_NUMBERED: dict[str, Any] = {
    "ScalarType": DTYPES,
    "Layout": [torch.strided],
    "MemoryFormat": [
        torch.contiguous_format,
        torch.preserve_format,
        torch.channels_last,
        torch.channels_last_3d,
    ],
}
_TAKE_A_NUMBER = ("add", "sub", "mul", "div")


def _divide(a: Any, b: Any, rounding: str | None = None) -> object:
    rounds_down = rounding == "floor" or (rounding == "trunc" and a >= 0 and b > 0)
    return a // b if rounds_down else None


_ON_SIZES: dict[str, Any] = {
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": operator.mul,
    "neg": operator.neg,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "div": _divide,
    "detach": lambda a: a,
}


@dataclass(frozen=True)
class Number:
    """A trace holds sizes and plain numbers as tensors, where export could not follow them."""

    value: Any
    dtype: torch.dtype

    @classmethod
    def of(cls, value: object) -> "Number":
        if isinstance(value, bool):
            return cls(value, torch.bool)
        return cls(value, torch.int64 if isinstance(value, int | torch.SymInt) else torch.float64)

    @staticmethod
    def read(x: object) -> Any:
        return x.value if isinstance(x, Number) else x.item() if isinstance(x, torch.Tensor) else x

    @staticmethod
    def as_tensor(x: Any) -> object:
        return torch.full((), x.value, dtype=x.dtype) if isinstance(x, Number) else x


def _is_size(x: object) -> bool:
    return (
        x.dtype == torch.int64 if isinstance(x, Number) else isinstance(x, int | str | torch.SymInt)
    )


def call_op(op: torch_ops.OpOverload, values: Sequence[object]) -> object:
    name = torch_ops.overload_packet_name(op)[1].rstrip("_")
    if name in _ON_SIZES and all(map(_is_size, values)):
        size = _ON_SIZES[name](*map(Number.read, values))
        if size is not None:
            return Number.of(size)
    given = list(values)
    if name in _TAKE_A_NUMBER and isinstance(given[0], torch.Tensor) and given[0].dim():
        given[1] = given[1].value if isinstance(given[1], Number) else given[1]
    args, kwargs = [], {}
    for parameter, value in zip(torch_ops.schema(op).arguments, given, strict=True):
        value = torch_trees.tree_map(Number.as_tensor, value)
        names = _NUMBERED.get(str(parameter.real_type).removeprefix("Optional[").rstrip("]"))
        value = names[value] if names and value is not None else value
        if not parameter.kwarg_only:
            args.append(value)
        elif not (parameter.has_default_value() and value == parameter.default_value):
            kwargs[parameter.name] = value
    return op(*args, **kwargs)
