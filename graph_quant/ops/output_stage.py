"""The activation functions, and what follows a product inside its op."""

import functools
import re
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from graph_quant._support.errors import GraphQuantError, require
from graph_quant.ops import stock_ops
from graph_quant.ops.checks import check_float
from graph_quant.ops.spec import OpSpec

# Suffixes of an activation's name. With GATE, its result multiplies the other half of the channels.
# With LAST, it is applied after the residual is added.
GATE, LAST = "_gate", "_last"
# The activations that are one call without settings, as a graph spells them.
PLAIN_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    name: getattr(torch.ops.aten, name).default
    for name in ("relu", "relu6", "silu", "hardswish", "hardsigmoid", "sigmoid", "tanh")
} | {"quick_gelu": stock_ops.quick_gelu}
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **PLAIN_ACTIVATIONS,
    "none": torch.clone,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
}
_LEAKY_RELU = re.compile(r"leaky_relu\((-?\d+\.?\d*(?:e[-+]?\d+)?)\)")


def leaky_relu_name(slope: float) -> str:
    return f"leaky_relu({float(slope)!r})"


def slope_of(name: str) -> float | None:
    """Returns the slope of a leaky ReLU, and None for any other function."""
    found = _LEAKY_RELU.fullmatch(name)
    return float(found[1]) if found else None


def function_named(name: str) -> Callable[[Tensor], Tensor]:
    if (slope := slope_of(name)) is not None:
        return functools.partial(functional.leaky_relu, negative_slope=slope)
    if name not in _FUNCTIONS:
        raise GraphQuantError(f"unknown activation '{name}'")
    return _FUNCTIONS[name]


class Activate(OpSpec, op="activate"):
    """An activation function by itself."""

    row_arguments = ("x",)

    x: Tensor
    activation: str

    def describe(self) -> Tensor:
        check_float(self.x.dtype, "the input")
        function_named(self.activation)
        return self.x.new_empty(self.x.shape)

    def reference(self) -> Tensor:
        x = self.x
        # A row at a time, since torch rounds the last values of a tensor in another way.
        rows = x.float().contiguous().reshape(len(x) if x.dim() > 1 and x.numel() else 1, -1)
        results = [*map(function_named(self.activation), rows)]
        return torch.stack(results).reshape(x.shape).to(x.dtype)


def function_name(activation: str) -> str:
    """Returns an activation's name without its suffix."""
    return activation.removesuffix(GATE if activation.endswith(GATE) else LAST)


def fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return (a.double() * b.double() + c.double()).float()


class WithOutputStage(OpSpec):
    """A product that is followed, inside its op, by a norm, an activation and a residual."""

    activation: str
    residual: Tensor | None = None
    # A mean, a variance, a gain and a shift, each with a value for each channel.
    norm: Sequence[Tensor | None] | None = None
    eps: float = 0.0

    @property
    def is_gated(self) -> bool:
        return self.activation.endswith(GATE)

    def check_output_stage(self, channels: int, y: Tensor) -> None:
        """Checks the stage of a product that has that many channels, and the result `y`."""
        function_named(function_name(self.activation))
        norm = self.norm or ()
        require(len(norm) in (0, 4), "norm must hold a mean, a variance, a gain and a shift")
        for part in (part for part in norm if part is not None):
            check_float(part.dtype, "norm")
            if part.numel() != channels:
                raise GraphQuantError(
                    f"each part of norm must hold {channels} values, "
                    f"not have shape {list(part.shape)}"
                )
        if self.residual is not None:
            check_float(self.residual.dtype, "residual")
            if self.residual.shape != y.shape:
                raise GraphQuantError(
                    f"residual must have the output's shape {list(y.shape)}, "
                    f"not {list(self.residual.shape)}"
                )

    def scaled(self, total: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
        """Applies each channel's scale and bias, into which the norm is folded."""
        offset = torch.zeros_like(scale) if bias is None else bias.float()
        if not self.norm:
            return fma(total, scale, offset)
        mean, variance, gain, shift = (x if x is None else x.float().flatten() for x in self.norm)
        factor = torch.ones_like(scale) if gain is None else gain
        if variance is not None:
            # Through doubles, the root is rounded exactly.
            factor = factor / (variance + self.eps).double().sqrt().float()
        offset = (offset if mean is None else offset - mean) * factor
        return fma(total, factor * scale, offset if shift is None else offset + shift)

    def finished(self, y: Tensor, dtype: torch.dtype | None) -> Tensor:
        """Applies the activation and adds the residual."""
        activate = function_named(function_name(self.activation))
        residual = self.residual
        if residual is not None and self.activation.endswith(LAST):
            y, residual = y + residual.float(), None
        if self.is_gated:
            gate, y = y.chunk(2, -1)
            y = activate(gate) * y
        elif self.activation != "none":
            y = activate(y)
        if residual is not None:
            # A 16-bit model rounds before it adds.
            rounds = residual.dtype == dtype and residual.element_size() == 2
            y = y.to(dtype) + residual if rounds else y + residual.float()
        return y.to(dtype or torch.float32).contiguous()
