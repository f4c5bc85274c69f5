"""References of the quantized linear and its fused forms."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from graph_quant._support.errors import GraphQuantError
from graph_quant.ops import qparams
from graph_quant.ops.checks import (
    check_float,
    check_qparams_dtypes,
    check_vector,
    check_zero_points,
    require,
)
from graph_quant.quant.layout import PANEL, PackedWeight, block_size_of, unpack

GATE = "_gate"
_MAX_SPAN = 32768
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda y: y,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def _fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return (a.double() * b.double() + c.double()).float()


def output_stage(y: Tensor, activation: str, residual: Tensor | None) -> Tensor:
    activate = _ACTIVATIONS[activation.removesuffix(GATE)]
    if activation.endswith(GATE):
        gate, y = y.chunk(2, -1)
        y = activate(gate) * y
    else:
        y = activate(y)
    return y if residual is None else y + residual


def check_weight(packed: PackedWeight, bias: Tensor | None, in_features: int, group: int) -> None:
    block_size = block_size_of(packed, in_features)
    check_vector(bias, packed.scale.shape[0], "bias")
    require(group >= -1, f"group_size must be positive, -1 (token) or 0 (tensor), not {group}")
    require(
        not 0 < group < in_features or group % block_size == 0,
        f"group_size {group} is not a multiple of the weight's block size, {block_size}",
    )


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
) -> Tensor:
    check_float(x.dtype, "the input")
    check_weight(PackedWeight(weight, weight_scale, weight_blocks), bias, in_features, group_size)
    if x.dim() == 0 or x.shape[-1] != in_features:
        raise GraphQuantError(
            f"the input has shape {list(x.shape)}, "
            f"but the layer takes a last dimension (in_features) of {in_features}"
        )
    require(activation.removesuffix(GATE) in _ACTIVATIONS, f"unknown activation '{activation}'")
    width = weight_scale.shape[0]
    if activation.endswith(GATE):
        require(
            width % (2 * PANEL) == 0,
            f"a gated activation needs a multiple of 32 channels, not {width}",
        )
        width //= 2
    y = x.new_empty((*x.shape[:-1], width))
    if residual is not None:
        check_float(residual.dtype, "residual")
        if residual.shape != y.shape:
            raise GraphQuantError(
                f"residual must have the output's shape {list(y.shape)}, not {list(residual.shape)}"
            )
    return y


def describe_linear(codes: Tensor, scale: Tensor, zero_point: Tensor, *rest: Any) -> Tensor:
    *_, group_size, _, _, dtype = rest
    require(codes.dtype == torch.uint8, f"codes must have dtype uint8, not {codes.dtype}")
    check_float(dtype, "dtype")
    x = codes.new_empty(codes.shape, dtype=dtype or torch.float32)
    y = describe_dynamic_linear(x, *rest[:-1])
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
    return y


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
) -> Tensor:
    check_zero_points(zero_point, 0, 255)
    unpacked = unpack(PackedWeight(weight, weight_scale, weight_blocks), in_features)
    centered = unpacked.centered()
    group = group_size if group_size > 0 else in_features
    span = _MAX_SPAN if unpacked.block_scale is None else unpacked.block_size
    if group_size == 0:
        scale, zero_point = scale.reshape(1), zero_point.reshape(1)
    total = scale.new_zeros((*codes.shape[:-1], len(weight_scale)), dtype=torch.float32)
    for index, first in enumerate(range(0, in_features, group)):
        end = min(first + group, in_features)
        for start in range(first, end, span):
            columns = slice(start, min(start + span, end))
            # Doubles hold these integer sums exactly.
            x = codes[..., columns].double() - zero_point[..., index, None]
            product = (x @ centered[:, columns].double().T).float()
            if unpacked.block_scale is not None:
                product = product * unpacked.block_scale[:, start // span]
            total = _fma(product, scale[..., index, None].float(), total)
    y = _fma(total, weight_scale, torch.zeros_like(weight_scale) if bias is None else bias.float())
    y = output_stage(y, activation, None if residual is None else residual.float())
    return y.to(dtype or torch.float32).contiguous()


def dynamic_linear(x: Tensor, *rest: Any) -> Tensor:
    *_, group_size, _, _ = rest
    arguments: list[Any] = [*qparams.quantize_activation(x, group_size), *rest, x.dtype]
    return linear(*arguments)


def _per_tensor(rest: tuple[Any, ...]) -> list[Any]:
    """A static linear's last arguments, with the `group_size` that it has no need of."""
    *layer, activation, residual = rest
    return [*layer, 0, activation, residual]


def describe_static_linear(x: Tensor, scale: Tensor, zero_point: Tensor, *rest: Any) -> Tensor:
    check_qparams_dtypes(scale, zero_point)
    require(
        scale.numel() == 1 and zero_point.shape == scale.shape,
        f"scale {list(scale.shape)} and zero_point {list(zero_point.shape)} "
        "must each hold one value",
    )
    return describe_dynamic_linear(x, *_per_tensor(rest))


def static_linear(x: Tensor, scale: Tensor, zero_point: Tensor, *rest: Any) -> Tensor:
    codes = qparams.quantize(x.float(), scale.float(), zero_point, [])
    y = linear(codes, scale, zero_point, *_per_tensor(rest)).to(x.dtype)
    return y.masked_fill(~x.float().isfinite().all(-1, keepdim=True), math.nan)


def describe_linear_quantize(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *inputs, out_group_size = arguments
    require(
        out_group_size > 0 and 128 % out_group_size == 0,
        f"out_group_size must divide 128, not be {out_group_size}",
    )
    inputs += [None, None]
    y = describe_linear(*inputs)
    return qparams.describe_quantized_activation(y, out_group_size)


def linear_quantize(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *inputs, out_group_size = arguments
    return qparams.quantize_activation(linear(*inputs), out_group_size)
