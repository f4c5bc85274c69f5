"""The convolution ops, quantized and float. Their inputs have the channels last."""

import itertools
import math

import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError, require
from graph_quant.formats import INT8, format_of, unpack
from graph_quant.ops import qparams, stock_ops
from graph_quant.ops.checks import check_float, check_vector, check_zero_points
from graph_quant.ops.geometry import MOST_CHANNELS, MOST_EXTENT, Window
from graph_quant.ops.linear import PER_TOKEN, WeightedOp, check_codes, check_weight, totals
from graph_quant.ops.output_stage import WithOutputStage, fma
from graph_quant.ops.rotate import check_rotation, rotate


def _check_window(window: Window) -> None:
    rank = len(window.kernel)
    lengths = len(window.stride), len(window.dilation), len(window.padding)
    require(
        rank in (1, 2) and lengths == (rank, rank, 2 * rank),
        "kernel, stride and dilation must have an entry for each of 1 or 2 axes, and padding two",
    )
    require(1 <= window.groups <= MOST_EXTENT, "groups is out of range")


def _first_axis(x: Tensor, window: Window) -> int:
    """Returns the index of the first spatial axis."""
    return x.dim() - len(window.kernel) - 1 - (window.groups > 1)


def _seen_by(tap: tuple[int, ...], values: Tensor, window: Window, first: int) -> Tensor:
    """Returns the input that one tap reads for each output position, or zero in the padding."""
    for axis, size in enumerate(window.output_sizes(values.shape[first : first + len(tap)])):
        shift = tap[axis] * window.dilation[axis] - window.padding[2 * axis]
        outputs = torch.arange(size)
        stride, length = window.stride[axis], values.shape[first + axis]
        at = (outputs - shift) // stride if window.transposed else outputs * stride + shift
        is_seen = (at >= 0) & (at < length)
        if window.transposed:
            is_seen &= (outputs - shift) % stride == 0
        picked = values.movedim(first + axis, -1)[..., at.clamp(0, length - 1)]
        values = picked.where(is_seen, 0).movedim(-1, first + axis)
    return values


class ConvolutionOp(WithOutputStage):
    """A convolution with an output stage, quantized or float."""

    follows_autocast = True

    x: Tensor
    bias: Tensor | None
    kernel: list[int]
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int
    transposed: bool = False

    @property
    def window(self) -> Window:
        return Window._make(getattr(self, name) for name in Window._fields)

    def checked_result(self, y: Tensor) -> Tensor:
        require(not self.is_gated, "a convolution has no gated activation")
        check_vector(self.bias, y.shape[-1], "bias")
        self.check_output_stage(y.shape[-1], y)
        return y


class _QuantizedConvolutionOp(ConvolutionOp, WeightedOp):
    """A convolution whose weight has a row for each tap and output channel."""

    def describe_product(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        window, in_features = self.window, self.in_features
        _check_window(window)
        check_weight(self.packed, None, in_features, PER_TOKEN)
        has_row_scales = format_of(self.packed) is INT8 and self.weight_blocks.shape[2] == 1
        require(
            has_row_scales and in_features <= MOST_CHANNELS,
            "a convolution takes int8 weights with one scale a row, "
            f"and up to {MOST_CHANNELS} channels",
        )
        first = _first_axis(x, window)
        rank = len(window.kernel)
        channel_axes = (window.groups, in_features) if window.groups > 1 else (in_features,)
        if first < 0 or x.shape[first + rank :] != channel_axes:
            raise GraphQuantError(
                f"the input has shape {list(x.shape)} with its channels last, but the layer takes "
                f"{rank} spatial axes and {window.groups} group(s) of {in_features} channels"
            )
        sizes = window.output_sizes(x.shape[first : first + rank])
        rows, taps = self.weight_scale.shape[0], math.prod(window.kernel)
        require(
            rows % (taps * window.groups) == 0,
            f"the weight's {rows} rows do not divide among its taps and groups",
        )
        check_rotation(self.rotation, in_features)
        return self.checked_result(
            x.new_empty((*x.shape[:first], *sizes, rows // taps), dtype=dtype)
        )

    def product(
        self, codes: Tensor, scale: Tensor, zero_point: Tensor, dtype: torch.dtype | None
    ) -> Tensor:
        check_zero_points(zero_point, 0, 255)
        weight = unpack(self.packed, self.in_features)
        first_axis = _first_axis(codes, self.window)
        inputs = [x if self.groups > 1 else x.unsqueeze(-2) for x in (codes, scale, zero_point)]
        channels = len(weight.scale) // math.prod(self.kernel)
        per_group = channels // self.groups
        total = torch.zeros(channels, dtype=torch.float32)
        for index, tap in enumerate(itertools.product(*map(range, self.kernel))):
            first_row = index * channels
            products = []
            for group in range(self.groups):
                rows = slice(first_row + group * per_group, first_row + (group + 1) * per_group)
                own = weight._replace(codes=weight.codes[rows], scale=weight.scale[rows])
                its_codes, its_scale, its_zero_point = (x.select(-2, group) for x in inputs)
                products.append(totals(its_codes, its_scale, its_zero_point, own, self.in_features))
            seen = _seen_by(tap, torch.cat(products, -1), self.window, first_axis)
            total = fma(seen, weight.scale[first_row : first_row + channels], total)
        return self.finished(self.scaled(total, total.new_ones(channels), self.bias), dtype)


class Convolution(_QuantizedConvolutionOp, op="convolution"):
    """Convolves an input that is quantized already, with one scale for each position."""

    takes_output_stage = True

    codes: Tensor
    scale: Tensor
    zero_point: Tensor
    dtype: torch.dtype | None

    def describe(self) -> Tensor:
        check_float(self.dtype, "dtype")
        y = self.describe_product(self.codes, self.dtype or torch.float32)
        check_codes(self.codes, self.scale, self.zero_point, PER_TOKEN)
        return y

    def reference(self) -> Tensor:
        return self.product(self.codes, self.scale, self.zero_point, self.dtype)


class DynamicConvolution(_QuantizedConvolutionOp, op="dynamic_convolution"):
    """Rotates and quantizes each position of a float input, and convolves it."""

    is_layer = True
    on_codes = Convolution

    def describe(self) -> Tensor:
        check_float(self.x.dtype, "the input")
        return self.describe_product(self.x, self.x.dtype)

    def reference(self) -> Tensor:
        quantized = qparams.quantize_activation(rotate(self.x, self.rotation), PER_TOKEN)
        return self.product(*quantized, self.x.dtype)


class FloatConvolution(ConvolutionOp, op="float_convolution"):
    """Convolves in float. The weight is as torch holds it, or is flattened to a matrix."""

    takes_output_stage = True

    weight: Tensor

    def describe(self) -> Tensor:
        x, weight, kernel, groups = self.x, self.weight, self.kernel, self.groups
        check_float(x.dtype, "the input")
        check_float(weight.dtype, "weight")
        _check_window(self.window)
        require(
            x.dim() == len(kernel) + 2 and x.shape[-1] > 0 and x.shape[-1] % groups == 0,
            f"the layer takes a batch, {len(kernel)} spatial axes "
            f"and {groups} group(s) of channels",
        )
        sizes = self.window.output_sizes(x.shape[1:-1])
        inputs = x.shape[-1] // groups
        fits = weight.shape[1:] in ((inputs, *kernel), (inputs * math.prod(kernel),))
        require(
            fits and weight.shape[0] % groups == 0, "weight does not fit the input and the kernel"
        )
        return self.checked_result(x.new_empty((x.shape[0], *sizes, weight.shape[0])))

    def reference(self) -> Tensor:
        channels = len(self.weight)
        patches = stock_ops.patches(self.x.float().movedim(-1, 1), self.window.by_axis)
        patches = patches.unflatten(-1, (self.groups, 1, -1))
        matrix = self.weight.float().flatten(1).unflatten(0, (self.groups, channels // self.groups))
        total = patches.new_zeros(*patches.shape[:-2], matrix.shape[1])
        for k in range(matrix.shape[2]):
            total = fma(patches[..., k], matrix[..., k], total)
        y = self.scaled(total.flatten(-2), total.new_ones(channels), self.bias)
        return self.finished(y, self.x.dtype)
