"""Rounds to 4 bits: searches each group's range, and may let later columns take up each error."""

from collections.abc import Callable

import torch
from torch import Tensor

from graph_quant.config import Scheme
from graph_quant.ops import ops
from graph_quant.ops.layout import LEAST_SCALE, TWO_LEVEL_LIMIT, split_blocks

# Shares of a group's range that the search tries.
_CLIP_RATIOS = (1.0, 0.97, 0.94, 0.91, 0.88, 0.85, 0.81, 0.76)
# A two-level row's largest value, in units of its scale. The few beyond the limit are clipped.
_ROW_REACH = 70
# Compensation makes values grow, so it gets room.
_COMPENSATED_ROW_REACH = 62

# Steps and zero points to try, each with one for every group.
Candidates = list[tuple[Tensor, Tensor]]


def _best(groups: Tensor, candidates: Candidates) -> tuple[Tensor, Tensor]:
    """The candidate with the least squared error in each group."""
    errors = []
    for scale, zero_point in candidates:
        codes = ops.quantize(groups, scale, zero_point, [-1], 0, 15)
        error = ops.dequantize(codes, scale, zero_point, [-1]).sub_(groups)
        errors.append(torch.linalg.vector_norm(error, dim=-1))
    best = torch.stack(errors, -1).argmin(-1, keepdim=True)
    scales, zero_points = (torch.cat(parts, -1) for parts in zip(*candidates, strict=True))
    return scales.float().gather(-1, best).squeeze(-1), zero_points.gather(-1, best).squeeze(-1)


def _scales(groups: Tensor, symmetric: bool) -> Candidates:
    bounds = torch.stack([groups.amin(-1), groups.amax(-1)], -1)
    options = ([-1], 0, 15, symmetric, LEAST_SCALE, torch.bfloat16)
    return [ops.choose_qparams(bounds * x, *options) for x in _CLIP_RATIOS]


def _multipliers(groups: Tensor, symmetric: bool) -> Candidates:
    """`groups` is in units of each row's scale."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    needed = (low / -8).maximum(high / 7) if symmetric else (high - low) / 15
    candidates = []
    for offset in (-1, 0, 1):
        step = (needed * 0.95 + offset).round_().clamp_(1, TWO_LEVEL_LIMIT // 8)
        reach = (TWO_LEVEL_LIMIT / step).floor_().clamp_(max=15)
        middle = (7.5 - (low + high) / (2 * step)).floor_()
        for zero_point in [torch.full_like(middle, 8)] if symmetric else [middle, middle + 1]:
            candidates.append((step, zero_point.clamp(15 - reach, reach).int()))
    return candidates


def _compensated_group(columns: Tensor, candidates: Candidates, feedback: Tensor) -> list[Tensor]:
    """Rounds with every candidate, and keeps for each row the one that harms its outputs least.
    Returns the codes, the errors over the feedback's diagonal, the step and the zero point."""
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
    rows: Tensor, group: int, propose: Callable[[Tensor], Candidates], feedback: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The columns yet to be rounded take up each column's error."""
    columns, groups = rows.T.clone(memory_format=torch.contiguous_format), []
    for first in range(0, len(columns), group):
        own, later = slice(first, first + group), slice(first + group, None)
        candidates = propose(columns[own].T.contiguous()[:, None])
        codes, errors, *qparams = _compensated_group(columns[own], candidates, feedback[own, own])
        columns[later].addmm_(feedback[own, later].T, errors, alpha=-1)
        groups.append((codes.T.to(torch.int8), *(x[:, None] for x in qparams)))
    codes, steps, zero_points = (torch.cat(parts, 1) for parts in zip(*groups, strict=True))
    return codes.contiguous(), steps, zero_points.int()


def round_rows(
    rows: Tensor, scheme: Scheme, feedback: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The codes, each group's step and zero point, and a two-level row's scale, which its steps
    are in units of."""
    group, row_scale = scheme.weight_group or 0, None
    if scheme.is_two_level(rows.shape[1]):
        reach = _ROW_REACH if feedback is None else _COMPENSATED_ROW_REACH
        row_scale = ops.choose_qparams(rows, [-1], -reach, reach, True, LEAST_SCALE)[0]
        rows = rows / row_scale

    def propose(groups: Tensor) -> Candidates:
        way = _scales if row_scale is None else _multipliers
        return way(groups, scheme.weights == "int4")

    if feedback is not None:
        return *_compensated(rows, group, propose, feedback), row_scale
    groups = split_blocks(rows, group)
    step, zero_point = _best(groups, propose(groups))
    codes = ops.quantize(rows, step, zero_point, [group], 0, 15, torch.int8)
    return codes, step, zero_point, row_scale
