"""The quantized linear ops. docs/numerics.md describes their arithmetic."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError, require
from graph_quant.formats import TWO_LEVEL, block_size_of, format_of, unpack
from graph_quant.formats.base import PANEL, PackedWeight, WeightCodes
from graph_quant.ops import qparams, stock_ops
from graph_quant.ops.checks import (
    check_float,
    check_in_features,
    check_qparams_dtypes,
    check_vector,
    check_zero_points,
)
from graph_quant.ops.geometry import describe_patches
from graph_quant.ops.output_stage import WithOutputStage, fma
from graph_quant.ops.qparams import ONE_SCALE
from graph_quant.ops.rotate import check_rotation, rotate
from graph_quant.ops.spec import OpSpec, ops

# The most products that one integer sum holds.
_MAX_SPAN = 32768
# Two values of `group_size`: one scale for each token, and one for the whole tensor.
PER_TOKEN = -1
_PER_TENSOR = 0


def check_weight(packed: PackedWeight, bias: Tensor | None, in_features: int, group: int) -> None:
    block_size = block_size_of(packed, in_features)
    check_vector(bias, packed.scale.shape[0], "bias")
    require(group >= -1, f"group_size must be positive, -1 (token) or 0 (tensor), not {group}")
    if not 0 < group < in_features:
        return
    require(
        format_of(packed) is not TWO_LEVEL,
        f"a two-level weight takes one scale for a row, not group_size {group}",
    )
    require(
        group % block_size == 0,
        f"group_size {group} is not a multiple of the weight's block size, {block_size}",
    )


def check_codes(codes: Tensor, scale: Tensor, zero_point: Tensor, group_size: int) -> None:
    require(codes.dtype == torch.uint8, f"codes must have dtype uint8, not {codes.dtype}")
    check_qparams_dtypes(scale, zero_point)
    if group_size == _PER_TENSOR:
        fits = scale.numel() == 1
    else:
        fits = list(scale.shape) == qparams.qparams_shape(codes, [group_size])
    if not fits or zero_point.shape != scale.shape:
        raise GraphQuantError(
            f"scale {list(scale.shape)} and zero_point {list(zero_point.shape)} do not fit "
            f"codes {list(codes.shape)} with group_size {group_size}"
        )


def totals(
    codes: Tensor, scale: Tensor, zero_point: Tensor, weight: WeightCodes, group: int
) -> Tensor:
    """Multiplies quantized rows by a weight, but not yet by the scales of the weight's rows."""
    centered = weight.centered()
    in_features = codes.shape[-1]
    span = _MAX_SPAN if weight.block_scale is None else weight.block_size
    total = scale.new_zeros((*codes.shape[:-1], len(weight.scale)), dtype=torch.float32)
    for index, first in enumerate(range(0, in_features, group)):
        end = min(first + group, in_features)
        for start in range(first, end, span):
            columns = slice(start, min(start + span, end))
            # Doubles hold these integer sums exactly.
            x = codes[..., columns].double() - zero_point[..., index, None]
            product = (x @ centered[:, columns].double().T).float()
            if weight.block_scale is not None:
                product = product * weight.block_scale[:, start // span]
            total = fma(product, scale[..., index, None].float(), total)
    return total


class WeightedOp(OpSpec):
    """An op that multiplies by a packed weight."""

    has_quantized_weight = True

    weight: Tensor
    weight_scale: Tensor
    weight_blocks: Tensor
    bias: Tensor | None
    in_features: int
    # How many activations share a scale.
    group_size: int = _PER_TENSOR
    rotation: Tensor | None = None

    @property
    def packed(self) -> PackedWeight:
        return PackedWeight(self.weight, self.weight_scale, self.weight_blocks)


class LinearOp(WeightedOp, WithOutputStage):
    """A product with one weight, or with several whose results lie side by side."""

    follows_autocast = True

    # The codes, scale, blocks and bias of each weight after the first.
    more: Sequence[Tensor | None] | None
    # The input, as floats or as codes, and the qparams of all but a dynamic linear.
    x: Tensor
    codes: Tensor
    scale: Tensor
    zero_point: Tensor

    def why_rows_mix(self) -> str | None:
        return ONE_SCALE if self.group_size == _PER_TENSOR else None

    def layers(self) -> list[tuple[PackedWeight, Tensor | None]]:
        """Returns each weight with its bias."""
        flat = [*self.packed, self.bias, *(self.more or ())]
        require(
            len(flat) % 4 == 0, "more must hold a weight, scale, blocks and bias for each weight"
        )
        layers = []
        for first in range(0, len(flat), 4):
            codes, scale, blocks, bias = flat[first : first + 4]
            if codes is None or scale is None or blocks is None:
                raise GraphQuantError("in more, only a bias may be None")
            layers.append((PackedWeight(codes, scale, blocks), bias))
        return layers

    def _output_width(self) -> int:
        weights = []
        for weight, bias in self.layers():
            check_weight(weight, bias, self.in_features, self.group_size)
            weights.append(weight)
        layouts = [(format_of(weight), *weight.blocks.shape[1:]) for weight in weights]
        has_one_scheme = all(layout == layouts[0] for layout in layouts)
        require(has_one_scheme, "the weights of one linear must have the same scheme")
        require(not self.norm or len(weights) == 1, "a linear with a norm takes one weight")
        widths = [weight.scale.shape[0] for weight in weights]
        if not self.is_gated:
            return sum(widths)
        require(
            widths[0] % (2 * PANEL) == 0 if len(widths) == 1 else widths == widths[:1] * 2,
            "a gated activation needs two weights of one size, "
            "or one with a multiple of 32 channels",
        )
        return sum(widths) // 2

    def describe_product(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        width = self._output_width()
        check_in_features(x, self.in_features)
        check_rotation(self.rotation, self.in_features)
        y = x.new_empty((*x.shape[:-1], width), dtype=dtype)
        self.check_output_stage(self.weight_scale.shape[0], y)
        return y

    def product(
        self, codes: Tensor, scale: Tensor, zero_point: Tensor, dtype: torch.dtype | None
    ) -> Tensor:
        check_zero_points(zero_point, 0, 255)
        group = self.group_size if self.group_size > 0 else self.in_features
        if self.group_size == _PER_TENSOR:
            scale, zero_point = scale.reshape(1), zero_point.reshape(1)
        products = []
        for weight, bias in self.layers():
            total = totals(codes, scale, zero_point, unpack(weight, self.in_features), group)
            products.append(self.scaled(total, weight.scale, bias))
        return self.finished(torch.cat(products, -1), dtype)


class Linear(LinearOp, op="linear"):
    """Multiplies an input that is quantized already."""

    takes_output_stage = True
    row_arguments = ("codes", "scale", "zero_point", "residual")

    dtype: torch.dtype | None

    def describe(self) -> Tensor:
        check_float(self.dtype, "dtype")
        y = self.describe_product(self.codes, self.dtype or torch.float32)
        check_codes(self.codes, self.scale, self.zero_point, self.group_size)
        return y

    def reference(self) -> Tensor:
        return self.product(self.codes, self.scale, self.zero_point, self.dtype)


class LinearQuantize(LinearOp, op="linear_quantize"):
    """Multiplies a quantized input, and gives the result's codes, scale and zero point."""

    follows_autocast = False
    row_arguments = ("codes", "scale", "zero_point")

    out_group_size: int
    out_rotation: Tensor | None

    def describe(self) -> tuple[Tensor, Tensor, Tensor]:
        require(
            self.out_group_size > 0 and 128 % self.out_group_size == 0,
            f"out_group_size must divide 128, not be {self.out_group_size}",
        )
        require(
            self.is_gated or not self.more,
            "only a gated linear may quantize the output of several weights",
        )
        y = self.describe_product(self.codes, torch.float32)
        check_codes(self.codes, self.scale, self.zero_point, self.group_size)
        check_rotation(self.out_rotation, y.shape[-1])
        return qparams.describe_quantized_activation(y, self.out_group_size)

    def reference(self) -> tuple[Tensor, Tensor, Tensor]:
        y = self.product(self.codes, self.scale, self.zero_point, torch.float32)
        return qparams.quantize_activation(rotate(y, self.out_rotation), self.out_group_size)


class DynamicLinear(LinearOp, op="dynamic_linear"):
    """Rotates and quantizes a float input, or the patches of its `window`, and multiplies it."""

    is_layer = True
    on_codes = Linear
    row_arguments = ("x", "residual")

    window: list[int]

    def why_rows_mix(self) -> str | None:
        if self.window:
            return "it has a convolution that has no native step"
        return super().why_rows_mix()

    def describe(self) -> Tensor:
        x = self.x
        check_float(x.dtype, "the input")
        if self.window:
            require(self.group_size != _PER_TENSOR, "patches take no group_size of 0")
            x = describe_patches(x, self.window, self.in_features)
        return self.describe_product(x, x.dtype)

    def reference(self) -> Tensor:
        rows = stock_ops.patches(self.x, self.window) if self.window else self.x
        quantized = qparams.quantize_activation(rotate(rows, self.rotation), self.group_size)
        return self.product(*quantized, self.x.dtype)


class StaticLinear(LinearOp, op="static_linear"):
    """Quantizes a float input with a calibrated scale and zero point, and multiplies it."""

    row_arguments = ("x", "residual")

    def why_rows_mix(self) -> None:
        return None

    def describe(self) -> Tensor:
        check_qparams_dtypes(self.scale, self.zero_point)
        require(
            self.scale.numel() == 1 and self.zero_point.shape == self.scale.shape,
            f"scale {list(self.scale.shape)} and zero_point {list(self.zero_point.shape)} "
            "must each hold one value",
        )
        check_float(self.x.dtype, "the input")
        return self.describe_product(self.x, self.x.dtype)

    def reference(self) -> Tensor:
        x = self.x.float()
        codes = ops.quantize(x, self.scale.float(), self.zero_point, [])
        y = self.product(codes, self.scale, self.zero_point, self.x.dtype)
        return y.masked_fill(~x.isfinite().all(-1, keepdim=True), math.nan)
