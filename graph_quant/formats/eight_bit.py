"""The formats with 8-bit codes: pair-safe int8, uint8 with zero points, and embedding tables."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graph_quant._support.errors import require
from graph_quant.formats import base
from graph_quant.formats.base import (
    LEAST_SCALE,
    Grouping,
    PackedWeight,
    WeightCodes,
    ops,
    split_blocks,
)

# Compensation moves values by a few steps.
_ROOM_TO_COMPENSATE = 1.02


def _symmetric_scale(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    return tuple(ops.choose_qparams(x, [group], -127, 127, True, LEAST_SCALE))


def _compensated_int8(steps: Tensor, feedback: Tensor) -> Tensor:
    """Rounds values in units of each row's scale, and lets later columns take up each error.

    A pair that would not be safe is clipped, and that error is passed on like any other.
    """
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


def _as_words(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """Views neighbouring codes as one integer, which torch moves and shifts far more quickly."""
    groups = split_blocks(codes, dtype.itemsize)
    return groups.flatten().contiguous().view(dtype).view(groups.shape[:-1])


def _check_pair_sums(lowest: Tensor, highest: Tensor) -> None:
    require(
        bool(lowest >= -128 and highest <= 128),
        "two neighbouring weight codes add up to more than 128, which would overflow on "
        "AVX2; give the weight zero points, which selects the kernel for any codes",
    )


def _block_scale(weight: PackedWeight) -> Tensor | None:
    has_scales = weight.blocks.shape[2] == 2
    return weight.block_words()[..., 1].contiguous().view(torch.float32) if has_scales else None


class _EightBit(base.PackedFormat):
    """A packed 8-bit format. A block's words are its zero point and sum, and then any scale."""

    bits = 8
    step_shape = (base.PANEL, 4)

    def block_shapes(self, in_features: int) -> list[tuple[tuple[int, int], Grouping]]:
        return [
            ((base.ceil_div(in_features, size), words), Grouping(group, size, is_symmetric=False))
            for size in base.BLOCK_SIZES
            for words, group in ((1, -1), (2, size))
        ]

    def _packed(self, weight: WeightCodes, first_words: Tensor) -> PackedWeight:
        words = base.to_panels(_as_words(weight.codes, torch.int32)[..., None])
        codes = words.flatten().view(self.codes_dtype).view(*words.shape[:-1], 4)
        scales = [] if weight.block_scale is None else [weight.block_scale.view(torch.int32)]
        blocks = base.pack_blocks(torch.stack([first_words, *scales], -1))
        return PackedWeight(codes, weight.scale, blocks)

    def unpack(self, weight: PackedWeight, in_features: int, block_size: int) -> WeightCodes:
        codes = base.from_panels(weight.codes, len(weight.scale)).flatten(1)[:, :in_features]
        return WeightCodes(codes, weight.scale, None, _block_scale(weight), block_size, self.bits)

    def _pair_sums(self, codes: Tensor) -> Tensor:
        return base.pair_sums(codes.contiguous().view(torch.int32)[..., 0])

    def check_panels(self, weight: PackedWeight, in_features: int, block_size: int) -> None:
        pairs = self._pair_sums(weight.codes)
        sums, counts = base.sums_and_counts(pairs, in_features, block_size, self.bits)
        first = weight.blocks[:, :, 0]
        # Each code was read with 128 added, and so were the zeros that fill the last step.
        centered_sums = sums - 128 * (counts + -counts % 4) - (first >> 16) * counts
        require(torch.equal(centered_sums, first << 16 >> 16), base.MISMATCH)
        if (block_scale := _block_scale(weight)) is not None:
            base.check_block_scales(block_scale)


class PairSafeInt8(_EightBit):
    """Symmetric codes, of which no two neighbours add up to more than 128. AVX2 needs that."""

    codes_dtype = torch.int8

    def round(self, rows: Tensor, grouping: Grouping, feedback: Tensor | None) -> WeightCodes:
        codes, scale = _pair_safe_codes(rows, grouping.group)
        if feedback is not None and grouping.group < 0:
            scale = scale * _ROOM_TO_COMPENSATE
            codes = _compensated_int8(rows / scale, feedback)
        return grouping.as_codes(codes, scale, None, self.bits)

    def pack(self, weight: WeightCodes) -> PackedWeight:
        pairs = _as_words(weight.codes, torch.int16)
        pair_sums = (pairs << 8).bitwise_right_shift_(8).add_(pairs >> 8)
        _check_pair_sums(*pair_sums.aminmax())
        sums = split_blocks(pair_sums, weight.block_size // 2).sum(-1, dtype=torch.int16)
        return self._packed(weight, sums.int() & 0xFFFF)

    def _pair_sums(self, codes: Tensor) -> Tensor:
        pairs = super()._pair_sums(codes.view(torch.uint8) ^ 0x80)
        lowest, highest = pairs.view(torch.int16).aminmax()
        _check_pair_sums(lowest - 256, highest - 256)
        return pairs


class Uint8(_EightBit):
    """Codes with a zero point for each block. Unpacked, both are 128 lower, to fit int8."""

    codes_dtype = torch.uint8

    def round(self, rows: Tensor, grouping: Grouping, feedback: Tensor | None) -> WeightCodes:
        block = [grouping.group]
        scale, zero_point = ops.choose_qparams(rows, block, -128, 127, False, LEAST_SCALE)
        codes = ops.quantize(rows, scale, zero_point, block, -128, 127, torch.int8)
        return grouping.as_codes(codes, scale, zero_point, self.bits)

    def pack(self, weight: WeightCodes) -> PackedWeight:
        assert weight.zero_point is not None
        packed = self._packed(weight, weight.zero_point << 16 | weight.block_sums() & 0xFFFF)
        return packed._replace(codes=packed.codes ^ 0x80)

    def unpack(self, weight: PackedWeight, in_features: int, block_size: int) -> WeightCodes:
        rows = super().unpack(weight, in_features, block_size)
        codes = (rows.codes ^ 0x80).view(torch.int8)
        return rows._replace(codes=codes, zero_point=weight.block_words()[..., 0] >> 16)


class Table(base.WeightFormat):
    """Plain int8 rows with a scale for each, for an embedding that no linear shares."""

    parts = ("codes", "scale")

    def quantize(
        self, rows: Tensor, grouping: Grouping, feedback: Tensor | None
    ) -> Sequence[Tensor]:
        scale, zero_point = _symmetric_scale(rows, -1)
        return ops.quantize(rows, scale, zero_point, [-1], -127, 127, torch.int8), scale[:, 0]

    def check(self, parts: Sequence[Tensor], shape: tuple[int, int], grouping: Grouping) -> None:
        codes, scale = parts
        base.check_tensor("codes", codes, torch.int8, shape)
        base.check_scale("scale", scale, shape[:1])
