"""Quantizes float weights, for the passes and for `quantize_dynamic` alike."""

import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError
from graph_quant.config import Scheme
from graph_quant.ops import ops
from graph_quant.ops.checks import FLOAT_DTYPES
from graph_quant.ops.layout import (
    LEAST_SCALE,
    MAX_IN_FEATURES,
    PANEL,
    PackedWeight,
    WeightCodes,
    ceil_div,
    pack,
    row_chunks,
    split_blocks,
)
from graph_quant.quant import four_bit
from graph_quant.quant.rotation import rotate_weight

# Rotating and scaling multiply a weight by 2**19 at most.
_LARGEST_ROTATED = 2.0**100
# Compensation moves values by a few steps.
_ROOM_TO_COMPENSATE = 1.02


def reason_to_stay_float(weight: Tensor) -> str | None:
    if weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {weight.dtype}"
    if weight.layout != torch.strided or type(weight.detach()) is not Tensor:
        return "its weight is not a plain dense tensor"
    if weight.numel() == 0:
        return "its weight is empty"
    if weight.shape[-1] > MAX_IN_FEATURES:
        return f"its rows are longer than {MAX_IN_FEATURES}"
    return None


def check_weight(weight: Tensor, name: str, scheme: Scheme) -> None:
    if weight.device.type != "cpu":
        raise GraphQuantError(
            f"{name} is on the device '{weight.device}'; graph-quant runs on the CPU, "
            "so load the model there, or fill it from a file with graph_quant.load"
        )
    largest = torch.stack(torch.aminmax(weight.detach())).float().abs().max()
    if not largest.isfinite():
        raise GraphQuantError(
            f"{name} holds NaN or an infinity (as float32); repair the weight or skip its layer"
        )
    if scheme.rotation and largest > _LARGEST_ROTATED:
        raise GraphQuantError(
            f"{name} holds {largest:.3g}, which is too large to rotate; pass Config(rotate=False)"
        )


def _symmetric_scale(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    return tuple(ops.choose_qparams(x, [group], -127, 127, True, LEAST_SCALE))


def _compensated_int8(steps: Tensor, feedback: Tensor) -> Tensor:
    """`steps` is in units of each row's scale. A pair that would not be safe is clipped, and that
    error is passed on like any other."""
    columns = steps.T.clone(memory_format=torch.contiguous_format)
    shares = feedback / feedback.diagonal()[:, None]
    for k, column in enumerate(columns):
        codes = column.round().clamp_(-127, 127)
        if k % 2:
            codes.clamp_(-128 - columns[k - 1], 128 - columns[k - 1])
        columns[k + 1 :].addr_(shares[k, k + 1 :], column - codes, alpha=-1)
        column.copy_(codes)
    return columns.T.to(torch.int8).contiguous()


def _pair_safe_codes(rows: Tensor, group: int) -> tuple[Tensor, Tensor]:
    scale, zero_point = _symmetric_scale(rows, group)
    pairs = split_blocks(rows, 2)
    # Just under 127.5 steps, each code rounding up by a half still leaves the pair within 128.
    # The sums are halved so as not to overflow.
    share = 127 / 127.5 / 2
    half_sums = (pairs[..., 0] * share).add_(pairs[..., 1], alpha=share)
    scale = scale.maximum(2 * _symmetric_scale(half_sums, group // 2 if group > 0 else -1)[0])
    return ops.quantize(rows, scale, zero_point, [group], -127, 127, torch.int8), scale


def _quantize_rows(rows: Tensor, scheme: Scheme, feedback: Tensor | None) -> WeightCodes:
    group, zero_point = scheme.weight_group or -1, None
    if scheme.bits == 4:
        codes, scale, zero_point, row_scale = four_bit.round_rows(rows, scheme, feedback)
        if row_scale is not None:
            return WeightCodes(codes, row_scale[:, 0], zero_point, None, group, 4, scale.int())
    elif scheme.weights == "uint8":
        # Codes of 0 to 255, less 128.
        scale, zero_point = ops.choose_qparams(rows, [group], -128, 127, False, LEAST_SCALE)
        codes = ops.quantize(rows, scale, zero_point, [group], -128, 127, torch.int8)
    else:
        codes, scale = _pair_safe_codes(rows, group)
        if feedback is not None and group < 0:
            scale = scale * _ROOM_TO_COMPENSATE
            codes = _compensated_int8(rows / scale, feedback)

    blocks = ceil_div(rows.shape[1], scheme.block_size)
    repeats = group // scheme.block_size if group > 0 else blocks

    def per_block(per_group: Tensor) -> Tensor:
        return per_group.repeat_interleave(repeats, 1)[:, :blocks].contiguous()

    return WeightCodes(
        codes,
        scale[:, 0].contiguous() if group < 0 else scale.new_ones(len(rows)),
        None if zero_point is None else per_block(zero_point),
        None if group < 0 else per_block(scale),
        scheme.block_size,
        scheme.bits,
    )


def quantize_weight(
    weight: Tensor,
    scheme: Scheme,
    rotation: Tensor | None = None,
    feedback: Tensor | None = None,
) -> PackedWeight:
    """Packs a checked (out_features, in_features) weight. `feedback` is as in compensation.py."""
    panels, packed, done = ceil_div(len(weight), PANEL), None, 0
    # Compensation goes column by column, so it takes all the rows at once.
    chunks = row_chunks(weight) if feedback is None else [weight.detach().float().contiguous()]
    for chunk in chunks:
        rows = rotate_weight(chunk, rotation)
        codes, scale, blocks = pack(_quantize_rows(rows, scheme, feedback))
        if packed is None:
            packed = PackedWeight(
                codes.new_empty(panels, *codes.shape[1:]),
                scale.new_empty(len(weight)),
                blocks.new_empty(panels, *blocks.shape[1:]),
            )
        packed.codes[done : done + len(codes)] = codes
        packed.blocks[done : done + len(codes)] = blocks
        packed.scale[done * PANEL : done * PANEL + len(scale)] = scale
        done += len(codes)
    assert packed is not None
    return packed


def quantize_table(table: Tensor) -> tuple[Tensor, Tensor]:
    """Int8 rows and a scale for each, for an embedding that no linear shares."""
    codes, scales, done = torch.empty(table.shape, dtype=torch.int8), [], 0
    for chunk in row_chunks(table):
        scale, zero_point = _symmetric_scale(chunk, -1)
        rows = ops.quantize(chunk, scale, zero_point, [-1], -127, 127, torch.int8)
        codes[done : done + len(rows)] = rows
        scales.append(scale[:, 0])
        done += len(rows)
    return codes, torch.cat(scales)
