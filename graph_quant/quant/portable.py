"""A quantized weight in rows, as the stock ops of a portable file read it."""

from typing import NamedTuple

import torch
from torch import Tensor

from graph_quant.ops.layout import PackedWeight, split_blocks, unpack


class PortableWeight(NamedTuple):
    """The arguments of `stock_ops.decode`."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None


def portable_weight(
    codes: Tensor, scale: Tensor, blocks: Tensor | None, width: int
) -> PortableWeight:
    """`blocks` is None for a plain embedding table."""
    if blocks is None:
        return PortableWeight(codes[:, None], scale[:, None, None], None)
    weight = unpack(PackedWeight(codes, scale, blocks), width)
    zero_point = None if weight.zero_point is None else weight.zero_point.to(torch.int8)[..., None]
    per_block = weight.block_scale if weight.multiplier is None else weight.multiplier
    if per_block is None:
        zero_point = None if zero_point is None else zero_point[:, :1].contiguous()
        return PortableWeight(weight.codes.contiguous()[:, None], scale[:, None, None], zero_point)
    rows = split_blocks(weight.codes, weight.block_size).contiguous()
    scale = (per_block * scale[:, None])[..., None].contiguous()
    if weight.bits == 4:
        low, high = rows.view(torch.uint8).chunk(2, -1)
        rows, scale = low | high << 4, scale.bfloat16() if weight.multiplier is None else scale
    return PortableWeight(rows, scale, None if zero_point is None else zero_point.contiguous())
