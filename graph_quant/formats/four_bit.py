"""The formats with 4-bit codes.

Rounding searches each group's range, and may let later columns take up each error.
"""

import functools
from collections.abc import Callable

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

# In a two-level weight: the values that share a multiplier, the longest row, and the largest
# product of a multiplier and a centered code, which keeps every pair of them safe on AVX2.
TWO_LEVEL_BLOCK = 32
_TWO_LEVEL_MAX_FEATURES = 32768
_TWO_LEVEL_LIMIT = 64
_BFLOAT16_BITS = -65536
# Shares of a group's range that the search tries.
_CLIP_RATIOS = (1.0, 0.97, 0.94, 0.91, 0.88, 0.85, 0.81, 0.76)
# A two-level row's largest value, in units of its scale. The few beyond the limit are clipped.
_ROW_REACH = 70
# Compensation makes values grow, so it gets room.
_COMPENSATED_ROW_REACH = 62

# Steps and zero points to try, each with one for every group.
_Candidates = list[tuple[Tensor, Tensor]]


def _best(groups: Tensor, candidates: _Candidates) -> tuple[Tensor, Tensor]:
    """Picks the candidate with the least squared error in each group."""
    errors = []
    for scale, zero_point in candidates:
        codes = ops.quantize(groups, scale, zero_point, [-1], 0, 15)
        error = ops.dequantize(codes, scale, zero_point, [-1]).sub_(groups)
        errors.append(torch.linalg.vector_norm(error, dim=-1))
    best = torch.stack(errors, -1).argmin(-1, keepdim=True)
    scales, zero_points = (torch.cat(parts, -1) for parts in zip(*candidates, strict=True))
    return scales.float().gather(-1, best).squeeze(-1), zero_points.gather(-1, best).squeeze(-1)


def _scales(groups: Tensor, symmetric: bool) -> _Candidates:
    """Proposes bfloat16 steps that cover several shares of each group's range."""
    bounds = torch.stack([groups.amin(-1), groups.amax(-1)], -1)
    options = ([-1], 0, 15, symmetric, LEAST_SCALE, torch.bfloat16)
    return [ops.choose_qparams(bounds * x, *options) for x in _CLIP_RATIOS]


def _multipliers(groups: Tensor, symmetric: bool) -> _Candidates:
    """Proposes whole-numbered steps for groups that are in units of each row's scale."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    needed = (low / -8).maximum(high / 7) if symmetric else (high - low) / 15
    candidates = []
    for offset in (-1, 0, 1):
        step = (needed * 0.95 + offset).round_().clamp_(1, _TWO_LEVEL_LIMIT // 8)
        reach = (_TWO_LEVEL_LIMIT / step).floor_().clamp_(max=15)
        middle = (7.5 - (low + high) / (2 * step)).floor_()
        for zero_point in [torch.full_like(middle, 8)] if symmetric else [middle, middle + 1]:
            candidates.append((step, zero_point.clamp(15 - reach, reach).int()))
    return candidates


def _compensated_group(columns: Tensor, candidates: _Candidates, feedback: Tensor) -> list[Tensor]:
    """Rounds with every candidate, and keeps for each row the one that harms its outputs least.

    Returns the codes, the errors over the feedback's diagonal, the step and the zero point.
    """
    step, zero_point = (torch.stack(x).flatten().float() for x in zip(*candidates, strict=True))
    errors = columns.repeat(1, len(candidates))
    codes = torch.empty_like(errors)
    for k, (code, error) in enumerate(zip(codes, errors, strict=True)):
        torch.div(error, step, out=code).round_().add_(zero_point).clamp_(0, 15)
        error.addcmul_(zero_point - code, step).div_(feedback[k, k])
        errors[k + 1 :].addr_(feedback[k, k + 1 :], error, alpha=-1)
    count = columns.shape[1]
    harm = torch.linalg.vector_norm(errors, dim=0, dtype=torch.float64).view(-1, count)
    best = harm.argmin(0) * count + torch.arange(count, device="cpu")
    return [x[..., best] for x in (codes, errors, step, zero_point)]


def _compensated(
    rows: Tensor, group: int, propose: Callable[[Tensor], _Candidates], feedback: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Rounds group by group, and lets the later columns take up each column's error."""
    columns = rows.T.clone(memory_format=torch.contiguous_format)
    groups = []
    for first in range(0, len(columns), group):
        own, later = slice(first, first + group), slice(first + group, None)
        candidates = propose(columns[own].T.contiguous()[:, None])
        codes, errors, *qparams = _compensated_group(columns[own], candidates, feedback[own, own])
        columns[later].addmm_(feedback[own, later].T, errors, alpha=-1)
        groups.append((codes.T.to(torch.int8), *(x[:, None] for x in qparams)))
    codes, steps, zero_points = (torch.cat(parts, 1) for parts in zip(*groups, strict=True))
    return codes.contiguous(), steps, zero_points.int()


def _round_groups(
    rows: Tensor, grouping: Grouping, propose: Callable[..., _Candidates], feedback: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the codes, and the best of the proposed steps and zero points for each group."""
    propose = functools.partial(propose, symmetric=grouping.is_symmetric)
    if feedback is not None:
        return _compensated(rows, grouping.group, propose, feedback)
    groups = split_blocks(rows, grouping.group)
    step, zero_point = _best(groups, propose(groups))
    codes = ops.quantize(rows, step, zero_point, [grouping.group], 0, 15, torch.int8)
    return codes, step, zero_point


def _pack_nibbles(codes: Tensor) -> Tensor:
    eights = split_blocks(codes.view(torch.uint8), 8)
    return base.to_panels(eights[..., :4] | eights[..., 4:] << 4).flatten(2)


def _unpack_nibbles(weight: PackedWeight, in_features: int) -> Tensor:
    panels = weight.codes.view(torch.uint8).unflatten(2, (base.PANEL, 4))
    both = base.from_panels(panels, len(weight.scale))
    return torch.cat([both & 15, both >> 4], -1).flatten(1)[:, :in_features].view(torch.int8)


class FourBit(base.PackedFormat):
    """Codes with one word for each block: a bfloat16 scale, a 12-bit sum and a zero point."""

    bits = 4
    step_shape = (4 * base.PANEL,)
    codes_dtype = torch.uint8

    def block_shapes(self, in_features: int) -> list[tuple[tuple[int, int], Grouping]]:
        return [
            ((base.ceil_div(in_features, size), 1), Grouping(size, size, is_symmetric=False))
            for size in base.BLOCK_SIZES
        ]

    def round(self, rows: Tensor, grouping: Grouping, feedback: Tensor | None) -> WeightCodes:
        return grouping.as_codes(*_round_groups(rows, grouping, _scales, feedback), self.bits)

    def pack(self, weight: WeightCodes) -> PackedWeight:
        assert weight.block_scale is not None
        assert weight.zero_point is not None
        sums = (weight.block_sums() & 0xFFF) << 4
        words = weight.block_scale.view(torch.int32) | sums | weight.zero_point
        return PackedWeight(
            _pack_nibbles(weight.codes), weight.scale, base.pack_blocks(words[..., None])
        )

    def unpack(self, weight: PackedWeight, in_features: int, block_size: int) -> WeightCodes:
        codes = _unpack_nibbles(weight, in_features)
        words = weight.block_words()[..., 0]
        block_scale = (words & _BFLOAT16_BITS).view(torch.float32)
        return WeightCodes(codes, weight.scale, words & 15, block_scale, block_size, self.bits)

    def check_panels(self, weight: PackedWeight, in_features: int, block_size: int) -> None:
        nibbles = weight.codes.contiguous().view(torch.int32)
        pairs = base.pair_sums((nibbles & 0x0F0F0F0F) + (nibbles >> 4 & 0x0F0F0F0F))
        sums, counts = base.sums_and_counts(pairs, in_features, block_size, self.bits)
        words = weight.blocks[:, :, 0]
        require(torch.equal(sums - (words & 15) * counts, words << 16 >> 20), base.MISMATCH)
        base.check_block_scales((weight.block_words() & _BFLOAT16_BITS).view(torch.float32))


class TwoLevel(base.PackedFormat):
    """Codes whose groups' steps are whole multiples of one scale for the row.

    A row's first word is its sum. Then each block has a byte: a multiplier and a zero point.
    """

    bits = 4
    step_shape = (4 * base.PANEL,)
    codes_dtype = torch.int8

    def takes(self, in_features: int) -> bool:
        return in_features % TWO_LEVEL_BLOCK == 0 and in_features <= _TWO_LEVEL_MAX_FEATURES

    def block_shapes(self, in_features: int) -> list[tuple[tuple[int, int], Grouping]]:
        words = 1 + base.ceil_div(in_features, 4 * TWO_LEVEL_BLOCK)
        grouping = Grouping(TWO_LEVEL_BLOCK, TWO_LEVEL_BLOCK, is_symmetric=False)
        return [((words, 1), grouping)] if self.takes(in_features) else []

    def round(self, rows: Tensor, grouping: Grouping, feedback: Tensor | None) -> WeightCodes:
        reach = _ROW_REACH if feedback is None else _COMPENSATED_ROW_REACH
        scale, _ = ops.choose_qparams(rows, [-1], -reach, reach, True, LEAST_SCALE)
        codes, step, zero_point = _round_groups(rows / scale, grouping, _multipliers, feedback)
        return WeightCodes(
            codes, scale[:, 0], zero_point, None, grouping.group, self.bits, step.int()
        )

    def pack(self, weight: WeightCodes) -> PackedWeight:
        assert weight.multiplier is not None
        assert weight.zero_point is not None
        total = weight.centered().sum(1, keepdim=True, dtype=torch.int32)
        block_bytes = split_blocks((weight.multiplier << 4 | weight.zero_point).to(torch.uint8), 4)
        words = torch.cat([total, block_bytes.contiguous().view(torch.int32)[..., 0]], 1)
        codes = _pack_nibbles(weight.codes).view(torch.int8)
        return PackedWeight(codes, weight.scale, base.pack_blocks(words[..., None]))

    def unpack(self, weight: PackedWeight, in_features: int, block_size: int) -> WeightCodes:
        codes = _unpack_nibbles(weight, in_features)
        shifted = weight.block_words()[:, 1:] >> torch.arange(0, 32, 8, dtype=torch.int32)
        block_bytes = shifted.flatten(1)[:, : in_features // block_size]
        multiplier, zero_point = block_bytes >> 4 & 15, block_bytes & 15
        return WeightCodes(codes, weight.scale, zero_point, None, block_size, self.bits, multiplier)

    def check_panels(self, weight: PackedWeight, in_features: int, block_size: int) -> None:
        rows = self.unpack(weight, in_features, block_size)
        assert rows.multiplier is not None
        assert rows.zero_point is not None
        reach = rows.zero_point.maximum(15 - rows.zero_point) * rows.multiplier
        has_its_sums = (rows.centered().sum(1) == weight.block_words()[:, 0, 0]).all()
        require(bool(has_its_sums and (reach <= _TWO_LEVEL_LIMIT).all()), base.MISMATCH)
