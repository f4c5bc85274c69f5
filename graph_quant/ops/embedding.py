"""Reference of the quantized embedding lookup."""

import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError
from graph_quant.ops.checks import check_float, require
from graph_quant.ops.layout import PackedWeight, block_size_of, unpack
from graph_quant.ops.rotate import check_rotation
from graph_quant.ops.stock_ops import hadamard


def describe_embedding(
    indices: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_blocks: Tensor | None,
    width: int,
    dtype: torch.dtype | None,
    rotation: Tensor | None,
) -> Tensor:
    check_float(dtype, "dtype")
    require(
        indices.dtype in (torch.int64, torch.int32),
        f"indices must have dtype int64 or int32, not {indices.dtype}",
    )
    if weight_blocks is not None:
        block_size_of(PackedWeight(weight, weight_scale, weight_blocks), width)
    else:
        require(
            (weight.dtype, weight_scale.dtype) == (torch.int8, torch.float32)
            and weight_scale.dim() == 1
            and weight.shape == (weight_scale.shape[0], width),
            f"weight must be int8 rows of {width} with a float32 weight_scale for each, not "
            f"{weight.dtype} {list(weight.shape)} with "
            f"{weight_scale.dtype} {list(weight_scale.shape)}",
        )
    check_rotation(rotation, width)
    return weight_scale.new_empty((*indices.shape, width), dtype=dtype or torch.float32)


def embedding(
    indices: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_blocks: Tensor | None,
    width: int,
    dtype: torch.dtype | None,
    rotation: Tensor | None,
) -> Tensor:
    outside = indices[(indices < 0) | (indices >= len(weight_scale))]
    if len(outside):
        raise GraphQuantError(
            f"index {outside[0].item()} is out of range for a table of {len(weight_scale)} rows"
        )
    flat = indices.flatten()
    if weight_blocks is None:
        rows = weight[flat] * weight_scale[flat, None]
    else:
        rows = unpack(PackedWeight(weight, weight_scale, weight_blocks), width).dequantize()[flat]
    if rotation is not None:
        rows = hadamard(rows, rotation.shape[1]) * rotation.flatten()
    return rows.reshape(*indices.shape, width).to(dtype or torch.float32)
