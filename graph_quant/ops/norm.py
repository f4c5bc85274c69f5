"""References of LayerNorm or RMSNorm, alone and fused with the quantization after it."""

from torch import Tensor

from graph_quant.ops import stock_ops
from graph_quant.ops.checks import check_float, check_vector, require
from graph_quant.ops.qparams import describe_quantized_activation, quantize_activation
from graph_quant.ops.rotate import check_rotation, rotate


def describe_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool
) -> Tensor:
    check_float(x.dtype, "the input")
    require(x.dim() >= 1 and x.shape[-1] >= 1, "the input needs a last dimension")
    check_vector(weight, x.shape[-1], "weight")
    check_vector(bias, x.shape[-1], "bias")
    return x.new_empty(x.shape)


norm = stock_ops.norm


def describe_norm_quantize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    center: bool,
    group_size: int,
    keep_values: bool,
    rotation: Tensor | None,
) -> tuple[Tensor, ...]:
    describe_norm(x, weight, bias, eps, center)
    require(
        group_size >= 1 or group_size == -1,
        f"group_size must be positive or -1 (token), not {group_size}",
    )
    check_rotation(rotation, x.shape[-1])
    values = x.new_empty(x.shape if keep_values else (0,))
    return *describe_quantized_activation(x, group_size), values


def norm_quantize(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    center: bool,
    group_size: int,
    keep_values: bool,
    rotation: Tensor | None,
) -> tuple[Tensor, ...]:
    y = norm(x.float(), weight, bias, eps, center)
    values = y.to(x.dtype) if keep_values else x.new_empty(0)
    return *quantize_activation(rotate(y, rotation), group_size), values
