"""The convolution ops, quantized and float. Their inputs have the channels last."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError
from graph_quant.ops import qparams, stock_ops
from graph_quant.ops.checks import check_float, check_vector, check_zero_points, require
from graph_quant.ops.geometry import MOST_CHANNELS, MOST_EXTENT, Window, output_size
from graph_quant.ops.layout import PackedWeight, unpack
from graph_quant.ops.linear import check_codes, check_weight, totals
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
from graph_quant.ops.rotate import check_rotation, rotate

_PER_POSITION = -1


def check_window(window: Window) -> None:
    rank = len(window.kernel)
    require(
        rank in (1, 2)
        and (len(window.stride), len(window.dilation), len(window.padding))
        == (rank, rank, 2 * rank),
        "kernel, stride and dilation must have an entry for each of 1 or 2 axes, and padding two",
    )
    require(1 <= window.groups <= MOST_EXTENT, "groups is out of range")


def output_sizes(window: Window, sizes: Sequence[int]) -> list[int]:
    axes = window.by_axis
    return [
        output_size(size, axes[5 * i : 5 * i + 5], window.transposed)
        for i, size in enumerate(sizes)
    ]


def _first_axis(x: Tensor, window: Window) -> int:
    return x.dim() - len(window.kernel) - 1 - (window.groups > 1)


class _Layer(NamedTuple):
    """The arguments that both ops have, after their input and before their last one."""

    weight: Tensor
    weight_scale: Tensor
    weight_blocks: Tensor
    bias: Tensor | None
    in_features: int
    kernel: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    transposed: bool
    activation: str
    residual: Tensor | None
    norm: Norm
    eps: float

    @property
    def packed(self) -> PackedWeight:
        return PackedWeight(self.weight, self.weight_scale, self.weight_blocks)

    @property
    def window(self) -> Window:
        return Window._make(getattr(self, name) for name in Window._fields)


def _describe(x: Tensor, layer: _Layer, rotation: Tensor | None) -> Tensor:
    packed, window, in_features = layer.packed, layer.window, layer.in_features
    check_float(x.dtype, "the input")
    check_window(window)
    check_weight(packed, None, in_features, _PER_POSITION)
    require(
        (packed.codes.dtype, packed.codes.dim(), packed.blocks.shape[2]) == (torch.int8, 4, 1)
        and in_features <= MOST_CHANNELS,
        "a convolution takes int8 weights with one scale a row, "
        f"and up to {MOST_CHANNELS} channels",
    )
    first, rank = _first_axis(x, window), len(window.kernel)
    channel_axes = (window.groups, in_features) if window.groups > 1 else (in_features,)
    if first < 0 or x.shape[first + rank :] != channel_axes:
        raise GraphQuantError(
            f"the input has shape {list(x.shape)} with its channels last, but the layer takes "
            f"{rank} spatial axes and {window.groups} group(s) of {in_features} channels"
        )
    sizes = output_sizes(window, x.shape[first : first + rank])
    rows, taps = packed.scale.shape[0], math.prod(window.kernel)
    require(
        rows % (taps * window.groups) == 0,
        f"the weight's {rows} rows do not divide among its taps and groups",
    )
    check_activation(layer.activation)
    require(not layer.activation.endswith(GATE), "a convolution has no gated activation")
    check_vector(layer.bias, rows // taps, "bias")
    check_norm(layer.norm, rows // taps)
    check_rotation(rotation, in_features)
    y = x.new_empty((*x.shape[:first], *sizes, rows // taps))
    check_residual(layer.residual, y)
    return y


def describe_dynamic_convolution(x: Tensor, *rest: Any) -> Tensor:
    *layer, rotation = rest
    return _describe(x, _Layer(*layer), rotation)


def describe_convolution(codes: Tensor, scale: Tensor, zero_point: Tensor, *rest: Any) -> Tensor:
    *layer, dtype = rest
    check_float(dtype, "dtype")
    y = _describe(codes.new_empty(codes.shape, dtype=dtype or torch.float32), _Layer(*layer), None)
    check_codes(codes, scale, zero_point, _PER_POSITION)
    return y


def _seen_by(place: tuple[int, ...], values: Tensor, window: Window, first: int) -> Tensor:
    """For each output position, the values at the input position that this tap reads, or zero."""
    for axis, size in enumerate(output_sizes(window, values.shape[first : first + len(place)])):
        shift = place[axis] * window.dilation[axis] - window.padding[2 * axis]
        outputs = torch.arange(size)
        stride, length = window.stride[axis], values.shape[first + axis]
        at = (outputs - shift) // stride if window.transposed else outputs * stride + shift
        is_seen = (at >= 0) & (at < length)
        if window.transposed:
            is_seen &= (outputs - shift) % stride == 0
        picked = values.movedim(first + axis, -1)[..., at.clamp(0, length - 1)]
        values = picked.where(is_seen, 0).movedim(-1, first + axis)
    return values


def convolution(codes: Tensor, scale: Tensor, zero_point: Tensor, *rest: Any) -> Tensor:
    *shared, dtype = rest
    layer = _Layer(*shared)
    window, in_features = layer.window, layer.in_features
    check_zero_points(zero_point, 0, 255)
    weight, first = unpack(layer.packed, in_features), _first_axis(codes, window)
    inputs = [x if window.groups > 1 else x.unsqueeze(-2) for x in (codes, scale, zero_point)]
    channels = len(weight.scale) // math.prod(window.kernel)
    each, total = channels // window.groups, torch.zeros(channels, dtype=torch.float32)
    for tap, place in enumerate(itertools.product(*map(range, window.kernel))):
        products = []
        for group in range(window.groups):
            rows = slice(tap * channels + group * each, tap * channels + (group + 1) * each)
            own = weight._replace(codes=weight.codes[rows], scale=weight.scale[rows])
            its_codes, its_scale, its_zero_point = (x.select(-2, group) for x in inputs)
            products.append(totals(its_codes, its_scale, its_zero_point, own, in_features))
        seen = _seen_by(place, torch.cat(products, -1), window, first)
        total = fma(seen, weight.scale[tap * channels : (tap + 1) * channels], total)
    y = fma(total, *fold_norm(layer.norm, layer.eps, total.new_ones(channels), layer.bias))
    return output_stage(y, layer.activation, layer.residual, dtype)


def dynamic_convolution(x: Tensor, *rest: Any) -> Tensor:
    *layer, rotation = rest
    return convolution(
        *qparams.quantize_activation(rotate(x, rotation), _PER_POSITION), *layer, x.dtype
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
