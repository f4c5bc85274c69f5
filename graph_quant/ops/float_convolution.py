"""Reference of the convolution for layers that stay in float. It has the channels last."""

import math

from torch import Tensor

from graph_quant.ops import stock_ops
from graph_quant.ops.checks import check_float, check_vector, require
from graph_quant.ops.convolution import check_window, output_sizes
from graph_quant.ops.geometry import Window
from graph_quant.ops.output_stage import (
    GATE,
    Norm,
    check_activation,
    check_norm,
    check_residual,
    fma,
    fold_norm,
    output_stage,
)


def describe_float_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    activation: str,
    residual: Tensor | None,
    norm: Norm,
    eps: float,
) -> Tensor:
    check_float(x.dtype, "the input")
    check_float(weight.dtype, "weight")
    window = Window(kernel, stride, padding, dilation, groups, False)
    check_window(window)
    require(
        x.dim() == len(kernel) + 2 and x.shape[-1] > 0 and x.shape[-1] % groups == 0,
        f"the layer takes a batch, {len(kernel)} spatial axes and {groups} group(s) of channels",
    )
    sizes, inputs = output_sizes(window, x.shape[1:-1]), x.shape[-1] // groups
    fits = weight.shape[1:] in ((inputs, *kernel), (inputs * math.prod(kernel),))
    require(fits and weight.shape[0] % groups == 0, "weight does not fit the input and the kernel")
    check_activation(activation)
    require(not activation.endswith(GATE), "a convolution has no gated activation")
    check_vector(bias, weight.shape[0], "bias")
    check_norm(norm, weight.shape[0])
    y = x.new_empty((x.shape[0], *sizes, weight.shape[0]))
    check_residual(residual, y)
    return y


def float_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kernel: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    groups: int,
    activation: str,
    residual: Tensor | None,
    norm: Norm,
    eps: float,
) -> Tensor:
    """`weight` is as torch holds it, and may be flattened to a matrix."""
    window = stock_ops.by_axis(kernel, stride, padding, dilation)
    patches = stock_ops.patches(x.float().movedim(-1, 1), window).unflatten(-1, (groups, 1, -1))
    matrix = weight.float().flatten(1).unflatten(0, (groups, len(weight) // groups))
    total = patches.new_zeros(*patches.shape[:-2], matrix.shape[1])
    for k in range(matrix.shape[2]):
        total = fma(patches[..., k], matrix[..., k], total)
    y = fma(total.flatten(-2), *fold_norm(norm, eps, total.new_ones(len(weight)), bias))
    return output_stage(y, activation, residual, x.dtype)
