"""The activation functions that an output stage takes, and the reference of the op for one."""

import functools
import re
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from graph_quant._support.errors import GraphQuantError
from graph_quant.ops import stock_ops
from graph_quant.ops.checks import check_float

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": torch.clone,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "quick_gelu": stock_ops.quick_gelu,
    "relu6": functional.relu6,
    "hardswish": functional.hardswish,
    "hardsigmoid": functional.hardsigmoid,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
_LEAKY_RELU = re.compile(r"leaky_relu\((-?\d+\.?\d*(?:e[-+]?\d+)?)\)")


def leaky_relu_name(slope: float) -> str:
    return f"leaky_relu({float(slope)!r})"


def slope_of(name: str) -> float | None:
    """None for any other function than leaky ReLU."""
    found = _LEAKY_RELU.fullmatch(name)
    return float(found[1]) if found else None


def function_named(name: str) -> Callable[[Tensor], Tensor]:
    if (slope := slope_of(name)) is not None:
        return functools.partial(functional.leaky_relu, negative_slope=slope)
    if name not in _FUNCTIONS:
        raise GraphQuantError(f"unknown activation '{name}'")
    return _FUNCTIONS[name]


def describe_activate(x: Tensor, activation: str) -> Tensor:
    check_float(x.dtype, "the input")
    function_named(activation)
    return x.new_empty(x.shape)


def activate(x: Tensor, activation: str) -> Tensor:
    # A row at a time, since torch rounds the last values of a tensor in another way.
    rows = x.float().contiguous().reshape(len(x) if x.dim() > 1 and x.numel() else 1, -1)
    results = [*map(function_named(activation), rows)]
    return torch.stack(results).reshape(x.shape).to(x.dtype)
