"""References of the quantized linear and its fused forms."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError
from graph_quant.ops import qparams, stock_ops
from graph_quant.ops.checks import (
    check_float,
    check_qparams_dtypes,
    check_vector,
    check_zero_points,
    require,
)
from graph_quant.ops.geometry import describe_patches
from graph_quant.ops.layout import PANEL, PackedWeight, WeightCodes, block_size_of, unpack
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

_MAX_SPAN = 32768
_PER_TENSOR = 0
# The codes, scale, blocks and bias of each weight after the first.
More = Sequence[Tensor | None] | None
# One of an op's weights, and its bias.
Layer = tuple[PackedWeight, Tensor | None]


def check_weight(packed: PackedWeight, bias: Tensor | None, in_features: int, group: int) -> None:
    block_size = block_size_of(packed, in_features)
    check_vector(bias, packed.scale.shape[0], "bias")
    require(group >= -1, f"group_size must be positive, -1 (token) or 0 (tensor), not {group}")
    require(
        not (0 < group < in_features and packed.is_two_level),
        f"a two-level weight takes one scale for a row, not group_size {group}",
    )
    require(
        not 0 < group < in_features or group % block_size == 0,
        f"group_size {group} is not a multiple of the weight's block size, {block_size}",
    )


def layers_of(
    weight: Tensor, weight_scale: Tensor, weight_blocks: Tensor, bias: Tensor | None, more: More
) -> list[Layer]:
    flat = [weight, weight_scale, weight_blocks, bias, *(more or ())]
    require(len(flat) % 4 == 0, "more must hold a weight, scale, blocks and bias for each weight")
    layers = []
    for first in range(0, len(flat), 4):
        codes, scale, blocks, its_bias = flat[first : first + 4]
        if codes is None or scale is None or blocks is None:
            raise GraphQuantError("in more, only a bias may be None")
        layers.append((PackedWeight(codes, scale, blocks), its_bias))
    return layers


def _output_width(layers: list[Layer], activation: str) -> int:
    forms = [(one.codes.dtype, one.codes.dim(), *one.blocks.shape[1:]) for one, _ in layers]
    require(
        all(form == forms[0] for form in forms),
        "the weights of one linear must have the same scheme",
    )
    check_activation(activation)
    widths = [one.scale.shape[0] for one, _ in layers]
    if not activation.endswith(GATE):
        return sum(widths)
    require(
        widths[0] % (2 * PANEL) == 0 if len(widths) == 1 else widths == widths[:1] * 2,
        "a gated activation needs two weights of one size, or one with a multiple of 32 channels",
    )
    return sum(widths) // 2


def describe_dynamic_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_blocks: Tensor,
    bias: Tensor | None,
    in_features: int,
    group_size: int,
    activation: str,
    residual: Tensor | None,
    more: More,
    rotation: Tensor | None,
    norm: Norm,
    eps: float,
    window: Sequence[int] = (),
) -> Tensor:
    check_float(x.dtype, "the input")
    layers = layers_of(weight, weight_scale, weight_blocks, bias, more)
    for layer in layers:
        check_weight(*layer, in_features, group_size)
    if window:
        require(group_size != _PER_TENSOR, "patches take no group_size of 0")
        x = describe_patches(x, window, in_features)
    if x.dim() == 0 or x.shape[-1] != in_features:
        raise GraphQuantError(
            f"the input has shape {list(x.shape)}, "
            f"but the layer takes a last dimension (in_features) of {in_features}"
        )
    check_rotation(rotation, in_features)
    y = x.new_empty((*x.shape[:-1], _output_width(layers, activation)))
    require(not norm or len(layers) == 1, "a linear with a norm takes one weight")
    check_norm(norm, weight_scale.shape[0])
    check_residual(residual, y)
    return y


def describe_linear(
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_blocks: Tensor,
    bias: Tensor | None,
    in_features: int,
    group_size: int,
    activation: str,
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
    more: More = None,
    norm: Norm = None,
    eps: float = 0.0,
) -> Tensor:
    check_float(dtype, "dtype")
    x = codes.new_empty(codes.shape, dtype=dtype or torch.float32)
    layer = weight, weight_scale, weight_blocks, bias, in_features, group_size
    y = describe_dynamic_linear(x, *layer, activation, residual, more, None, norm, eps)
    check_codes(codes, scale, zero_point, group_size)
    return y


def check_codes(codes: Tensor, scale: Tensor, zero_point: Tensor, group_size: int) -> None:
    require(codes.dtype == torch.uint8, f"codes must have dtype uint8, not {codes.dtype}")
    check_qparams_dtypes(scale, zero_point)
    if group_size == 0:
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
    """The product, before the scales of the weight's rows."""
    centered, in_features = weight.centered(), codes.shape[-1]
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


def linear(
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_blocks: Tensor,
    bias: Tensor | None,
    in_features: int,
    group_size: int,
    activation: str = "none",
    residual: Tensor | None = None,
    dtype: torch.dtype | None = None,
    more: More = None,
    norm: Norm = None,
    eps: float = 0.0,
) -> Tensor:
    check_zero_points(zero_point, 0, 255)
    group = group_size if group_size > 0 else in_features
    if group_size == 0:
        scale, zero_point = scale.reshape(1), zero_point.reshape(1)
    products = [
        fma(
            totals(codes, scale, zero_point, unpack(packed, in_features), group),
            *fold_norm(norm, eps, packed.scale, its_bias),
        )
        for packed, its_bias in layers_of(weight, weight_scale, weight_blocks, bias, more)
    ]
    return output_stage(torch.cat(products, -1), activation, residual, dtype)


def dynamic_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_blocks: Tensor,
    bias: Tensor | None,
    in_features: int,
    group_size: int,
    activation: str,
    residual: Tensor | None,
    more: More,
    rotation: Tensor | None,
    norm: Norm,
    eps: float,
    window: Sequence[int],
) -> Tensor:
    rows = stock_ops.patches(x, [*window]) if window else x
    codes, scale, zero_point = qparams.quantize_activation(rotate(rows, rotation), group_size)
    layer = weight, weight_scale, weight_blocks, bias, in_features, group_size
    return linear(codes, scale, zero_point, *layer, activation, residual, x.dtype, more, norm, eps)


def describe_static_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_blocks: Tensor,
    bias: Tensor | None,
    in_features: int,
    activation: str,
    residual: Tensor | None,
    more: More,
    norm: Norm,
    eps: float,
) -> Tensor:
    check_qparams_dtypes(scale, zero_point)
    require(
        scale.numel() == 1 and zero_point.shape == scale.shape,
        f"scale {list(scale.shape)} and zero_point {list(zero_point.shape)} "
        "must each hold one value",
    )
    layer = weight, weight_scale, weight_blocks, bias, in_features, _PER_TENSOR
    return describe_dynamic_linear(x, *layer, activation, residual, more, None, norm, eps)


def static_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_blocks: Tensor,
    bias: Tensor | None,
    in_features: int,
    activation: str,
    residual: Tensor | None,
    more: More,
    norm: Norm,
    eps: float,
) -> Tensor:
    codes = qparams.quantize(x.float(), scale.float(), zero_point, [])
    layer = weight, weight_scale, weight_blocks, bias, in_features, _PER_TENSOR
    y = linear(codes, scale, zero_point, *layer, activation, residual, x.dtype, more, norm, eps)
    return y.masked_fill(~x.float().isfinite().all(-1, keepdim=True), math.nan)


def describe_linear_quantize(
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_blocks: Tensor,
    bias: Tensor | None,
    in_features: int,
    group_size: int,
    activation: str,
    out_group_size: int,
    more: More,
    out_rotation: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    require(
        out_group_size > 0 and 128 % out_group_size == 0,
        f"out_group_size must divide 128, not be {out_group_size}",
    )
    require(
        activation.endswith(GATE) or not more,
        "only a gated linear may quantize the output of several weights",
    )
    layer = weight, weight_scale, weight_blocks, bias, in_features, group_size
    y = describe_linear(codes, scale, zero_point, *layer, activation, more=more)
    check_rotation(out_rotation, y.shape[-1])
    return qparams.describe_quantized_activation(y, out_group_size)


def linear_quantize(
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_blocks: Tensor,
    bias: Tensor | None,
    in_features: int,
    group_size: int,
    activation: str,
    out_group_size: int,
    more: More,
    out_rotation: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    layer = weight, weight_scale, weight_blocks, bias, in_features, group_size
    y = linear(codes, scale, zero_point, *layer, activation, more=more)
    return qparams.quantize_activation(rotate(y, out_rotation), out_group_size)
