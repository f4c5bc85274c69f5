"""The kernel path `float`, which runs where the kernel library is missing.

The references are exact but slow. Here a product uses a float copy of its weight and leaves a float
input unquantized, so that a model takes about its float time. Other ops run their references.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from graph_quant.formats import unpack
from graph_quant.formats.base import PackedWeight
from graph_quant.ops import native, qparams, stock_ops
from graph_quant.ops.attention import Attention
from graph_quant.ops.checks import check_zero_points
from graph_quant.ops.convolution import (
    Convolution,
    ConvolutionOp,
    DynamicConvolution,
    FloatConvolution,
)
from graph_quant.ops.embedding import Embedding
from graph_quant.ops.linear import PER_TOKEN, DynamicLinear, Linear, LinearOp, LinearQuantize
from graph_quant.ops.norm import Norm, NormQuantize
from graph_quant.ops.output_stage import Activate, WithOutputStage, function_named
from graph_quant.ops.spec import OpSpec

_LEAST_SCALE = 1e-30
_HAS_ONEDNN = torch.backends.mkldnn.is_available()


class _FloatCopy(NamedTuple):
    rows: Tensor
    # The scale, the blocks and any rotation, as they were. New codes would change the first two.
    made_from: list[Tensor]


# By the codes' storage, and then by their place in it. A copy goes when its codes do.
_copies = WeakIdKeyDictionary()


def _float_rows(
    weight: PackedWeight, width: int, rotation: Tensor | None = None, *, for_onednn: bool = False
) -> Tensor:
    """Returns the rows that multiply an input to which `rotation` has not been applied."""
    codes = weight.codes
    sources = [weight.scale, weight.blocks, *(() if rotation is None else [rotation])]
    known: dict[object, _FloatCopy] = _copies.setdefault(codes.untyped_storage(), {})
    place = codes.storage_offset(), codes.shape, codes.stride(), width, len(sources), for_onednn
    if place not in known or not all(map(torch.equal, sources, known[place].made_from)):
        rows = stock_ops.unrotate_weight(unpack(weight, width).dequantize(), rotation)
        rows = rows.to_mkldnn() if for_onednn else rows.contiguous()
        known[place] = _FloatCopy(rows, [x.clone() for x in sources])
    return known[place].rows


def _dequantized(codes: Tensor, scale: Tensor, zero_point: Tensor, group_size: int) -> Tensor:
    check_zero_points(zero_point, 0, 255)
    if 0 < group_size < codes.shape[-1]:
        scale, zero_point = (
            x.repeat_interleave(group_size, -1)[..., : codes.shape[-1]] for x in (scale, zero_point)
        )
    elif group_size == 0:
        scale, zero_point = scale.reshape(()), zero_point.reshape(())
    return codes.float().sub_(zero_point.float()).mul_(scale.float())


@functools.cache
def _hadamard_factors(size: int) -> list[Tensor]:
    return stock_ops.hadamard_factors(size)


def _quantized(x: Tensor, rotation: Tensor | None, group_size: int) -> tuple[Tensor, ...]:
    if rotation is not None:
        x = stock_ops.rotate(x, rotation, _hadamard_factors(rotation.shape[1]))
    if group_size != PER_TOKEN:
        return qparams.quantize_activation(x, group_size)
    low, high = x.amin(-1, keepdim=True).clamp_(max=0), x.amax(-1, keepdim=True).clamp_(min=0)
    scale = (high / 255 - low / 255).clamp_(min=_LEAST_SCALE)
    zero_point = (-low / scale).round_().nan_to_num_(0)
    codes = (x / scale).round_().add_(zero_point).clamp_(0, 255)
    return codes.to(torch.int32).to(torch.uint8), scale, zero_point.int()


def _float(x: Tensor | None) -> Tensor | None:
    return x if x is None else x.float()


def _with_output_stage(call: WithOutputStage, y: Tensor, dtype: torch.dtype | None) -> Tensor:
    if call.norm:
        mean, variance, gain, shift = call.norm
        y = stock_ops.channel_norm(y, mean, variance, gain, shift, call.eps)
    return call.finished(y, dtype)


def _times_weight(call: LinearOp, x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    # On some CPUs oneDNN is twice as fast as torch's default, which pays for this path's Python.
    uses_onednn = _HAS_ONEDNN and x.numel() > 0
    rows = _float_rows(weight, call.in_features, call.rotation, for_onednn=uses_onednn)
    if not uses_onednn:
        return functional.linear(x, rows, _float(bias))
    y = functional.linear(x.reshape(-1, x.shape[-1]).to_mkldnn(), rows, _float(bias))
    return y.to_dense().view(*x.shape[:-1], -1)


def _product(call: LinearOp, x: Tensor, dtype: torch.dtype | None) -> Tensor:
    products = [_times_weight(call, x, weight, bias) for weight, bias in call.layers()]
    y = products[0] if len(products) == 1 else torch.cat(products, -1)
    return _with_output_stage(call, y, dtype)


def _dynamic_linear(call: DynamicLinear) -> Tensor:
    x = stock_ops.patches(call.x, call.window) if call.window else call.x
    return _product(call, x.float(), x.dtype)


def _linear(call: Linear) -> Tensor:
    x = _dequantized(call.codes, call.scale, call.zero_point, call.group_size)
    return _product(call, x, call.dtype)


def _linear_quantize(call: LinearQuantize) -> tuple[Tensor, ...]:
    x = _dequantized(call.codes, call.scale, call.zero_point, call.group_size)
    return _quantized(_product(call, x, torch.float32), call.out_rotation, call.out_group_size)


def _convolved(call: ConvolutionOp, x: Tensor, rows: Tensor, dtype: torch.dtype | None) -> Tensor:
    y = stock_ops.convolution(x, rows, _float(call.bias), *call.window)
    return _with_output_stage(call, y, dtype)


def _convolution(call: Convolution) -> Tensor:
    x = _dequantized(call.codes, call.scale, call.zero_point, PER_TOKEN)
    return _convolved(call, x, _float_rows(call.packed, call.in_features), call.dtype)


def _dynamic_convolution(call: DynamicConvolution) -> Tensor:
    rows = _float_rows(call.packed, call.in_features, call.rotation)
    return _convolved(call, call.x.float(), rows, call.x.dtype)


def _float_convolution(call: FloatConvolution) -> Tensor:
    x, taps = call.x.float(), math.prod(call.kernel)
    rows = call.weight.float().reshape(len(call.weight), -1, taps).permute(2, 0, 1).flatten(0, 1)
    grouped = x.unflatten(-1, (call.groups, -1)) if call.groups > 1 else x
    return _convolved(call, grouped, rows, call.x.dtype)


def _embedding(call: Embedding) -> Tensor:
    if call.weight_blocks is None:
        return call.reference()
    call.check_indices()
    weight = PackedWeight(call.weight, call.weight_scale, call.weight_blocks)
    rows = functional.embedding(call.indices, _float_rows(weight, call.width, call.rotation))
    return rows.to(call.dtype or torch.float32)


def _normalized(call: Norm | NormQuantize) -> Tensor:
    x, weight, bias = call.x.float(), _float(call.weight), _float(call.bias)
    if call.center:
        return functional.layer_norm(x, x.shape[-1:], weight, bias, call.eps)
    return call.normalized()


def _norm_quantize(call: NormQuantize) -> tuple[Tensor, ...]:
    y = _normalized(call)
    values = y.to(call.x.dtype) if call.keep_values else call.x.new_empty(0)
    return *_quantized(y, call.rotation, call.group_size), values


def _attention(call: Attention) -> Tensor:
    has_two_masks = call.causal and call.mask is not None
    if call.cap or call.sinks is not None or call.real is not None or has_two_masks:
        return call.reference()
    query, key, value = (
        stock_ops.split_heads(x.float(), call.head_size) for x in (call.query, call.key, call.value)
    )
    mask = call.mask
    if mask is not None:
        mask = (mask if mask.dtype == torch.bool else mask.float())[(None,) * (4 - mask.dim())]
    heads = functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=call.causal, scale=call.scale, enable_gqa=True
    )
    return heads.transpose(1, 2).flatten(2).to(call.query.dtype).contiguous()


IN_FLOAT: dict[type[OpSpec], Callable[[Any], object]] = {
    Activate: lambda call: function_named(call.activation)(call.x).contiguous(),
    Attention: _attention,
    Convolution: _convolution,
    DynamicConvolution: _dynamic_convolution,
    DynamicLinear: _dynamic_linear,
    Embedding: _embedding,
    FloatConvolution: _float_convolution,
    Linear: _linear,
    LinearQuantize: _linear_quantize,
    Norm: lambda call: _normalized(call).to(call.x.dtype).contiguous(),
    NormQuantize: _norm_quantize,
}


def _run(call: OpSpec) -> object:
    call.describe()
    if native.current_path() == native.REFERENCE:
        return call.reference()
    return IN_FLOAT[type(call)](call)


if native.library_file is None:
    for _spec in IN_FLOAT:
        _spec.implement("CPU", _run)
