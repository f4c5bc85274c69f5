"""A quantized weight in rows, as the stock ops of a portable file read it."""

from typing import NamedTuple

import torch
from torch import Tensor

from graph_quant.ops.layout import PackedWeight, split_blocks, unpack


class PortableWeight(NamedTuple):
    """The first four are the arguments of `stock_ops.decode`."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    width: int
    # Only where each row is this times pair-safe int8 codes.
    channel_scale: Tensor | None = None


def portable_weight(
    codes: Tensor, scale: Tensor, blocks: Tensor | None, width: int
) -> PortableWeight:
    """`blocks` is None for a plain embedding table."""
    if blocks is None:
        return PortableWeight(codes[:, None], scale[:, None, None], None, width)
    weight = unpack(PackedWeight(codes, scale, blocks), width)
    zero_point = None if weight.zero_point is None else weight.zero_point.to(torch.int8)[..., None]
    per_block = weight.block_scale if weight.multiplier is None else weight.multiplier
    if per_block is None:
        rows, row_scale = weight.codes.contiguous()[:, None], scale[:, None, None]
        if zero_point is None:
            return PortableWeight(rows, row_scale, None, width, scale)
        return PortableWeight(rows, row_scale, zero_point[:, :1].contiguous(), width)
    rows = split_blocks(weight.codes, weight.block_size).contiguous()
    block_scale = (per_block * scale[:, None])[..., None].contiguous()
    is_two_level = weight.multiplier is not None
    if weight.bits == 4:
        low, high = rows.view(torch.uint8).chunk(2, -1)
        rows, block_scale = low | high << 4, block_scale if is_two_level else block_scale.bfloat16()
    zero_point = None if zero_point is None else zero_point.contiguous()
    return PortableWeight(rows, block_scale, zero_point, width, scale if is_two_level else None)
