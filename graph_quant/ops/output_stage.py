"""What follows a product inside its op: a norm of its channels, an activation and a residual."""

import functools
import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from graph_quant._support.errors import GraphQuantError
from graph_quant.ops import stock_ops
from graph_quant.ops.checks import check_float, require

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


# After an activation's name: it multiplies the other half of the channels; it follows the residual.
GATE, LAST = "_gate", "_last"
# A mean, a variance, a gain and a shift, each with a value for each channel.
Norm = Sequence[Tensor | None] | None


def function_name(activation: str) -> str:
    return activation.removesuffix(GATE if activation.endswith(GATE) else LAST)


def check_activation(activation: str) -> None:
    function_named(function_name(activation))


def check_norm(norm: Norm, channels: int) -> None:
    require(len(norm or ()) in (0, 4), "norm must hold a mean, a variance, a gain and a shift")
    for part in (part for part in norm or () if part is not None):
        check_float(part.dtype, "norm")
        if part.numel() != channels:
            raise GraphQuantError(
                f"each part of norm must hold {channels} values, not have shape {list(part.shape)}"
            )


def check_residual(residual: Tensor | None, y: Tensor) -> None:
    if residual is not None:
        check_float(residual.dtype, "residual")
        if residual.shape != y.shape:
            raise GraphQuantError(
                f"residual must have the output's shape {list(y.shape)}, not {list(residual.shape)}"
            )


def fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return (a.double() * b.double() + c.double()).float()


def fold_norm(norm: Norm, eps: float, scale: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each channel's scale and bias."""
    offset = torch.zeros_like(scale) if bias is None else bias.float()
    if not norm:
        return scale, offset
    mean, variance, gain, shift = (x if x is None else x.float().flatten() for x in norm)
    factor = torch.ones_like(scale) if gain is None else gain
    if variance is not None:
        # Through doubles, the root is rounded exactly.
        factor = factor / (variance + eps).double().sqrt().float()
    offset = (offset if mean is None else offset - mean) * factor
    return factor * scale, offset if shift is None else offset + shift


def output_stage(
    y: Tensor, activation: str, residual: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    activate = function_named(function_name(activation))
    if residual is not None and activation.endswith(LAST):
        y, residual = y + residual.float(), None
    if activation.endswith(GATE):
        gate, y = y.chunk(2, -1)
        y = activate(gate) * y
    else:
        y = activate(y)
    if residual is not None:
        # A 16-bit model rounds before it adds.
        rounds = residual.dtype == dtype and residual.element_size() == 2
        y = y.to(dtype) + residual if rounds else y + residual.float()
    return y.to(dtype or torch.float32).contiguous()
