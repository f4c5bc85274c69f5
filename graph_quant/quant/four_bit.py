"""Rounds to 4 bits: searches each group's range, and may let later columns take up each error."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graph_quant.config import Scheme
from graph_quant.ops import ops
from graph_quant.ops.layout import TWO_LEVEL_LIMIT, split_blocks

# Shares of a group's range that the search tries.
_CLIP_RATIOS = (1.0, 0.97, 0.94, 0.91, 0.88, 0.85, 0.81, 0.76)
# A two-level row's largest value, in units of its scale. The few beyond the limit are clipped.
_ROW_REACH = 70
# Compensation makes values grow, so it gets room.
_COMPENSATED_ROW_REACH = 62
# Added to the inputs' second moments, as a share of their mean, to keep corrections small.
_DAMPING = 0.1
# More of it for each channel to a row of data, since few rows show chance correlations.
_DAMPING_OF_FEW = 1.0

# Steps and zero points to try, each with one for every group.
Candidates = list[tuple[Tensor, Tensor]]


@dataclass
class Moments:
    """The sum of the outer products of a weight's rotated inputs with themselves.

    Each row counts alike, whatever its length: a norm follows sooner or later.
    """

    total: Any = 0
    rows: int = 0

    def add(self, rows: Tensor) -> None:
        lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float64)
        rows = (rows / lengths.where(lengths > 0, 1)).float()
        self.total += (rows.T @ rows).double()
        self.rows += len(rows)

    @functools.cached_property
    def factor(self) -> Tensor:
        """Over its diagonal, row k says how much of column k's error each later column takes up.
        What is left of that error is inverse to the diagonal."""
        damped = self.total.flip(0, 1)
        damping = _DAMPING + _DAMPING_OF_FEW * len(damped) / self.rows
        damped.diagonal().add_(damping * float(damped.diagonal().mean()) or 1)
        # The upper Cholesky factor of the inverse, through the factor of the reversed matrix.
        upper = torch.linalg.cholesky(damped).flip(0, 1)
        identity = torch.eye(len(upper), dtype=upper.dtype)
        inverse: Tensor = torch.linalg.solve_triangular(upper, identity, upper=True)
        return (inverse / inverse.diagonal().mean()).float()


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
    options = ([-1], 0, 15, symmetric, 0.0, torch.bfloat16)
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


def _compensated_group(columns: Tensor, candidates: Candidates, factor: Tensor) -> list[Tensor]:
    """Rounds with every candidate, and keeps for each row the one that harms its outputs least.
    Returns the codes, the errors over the factor's diagonal, the step and the zero point."""
    step, zero_point = (torch.stack(x).flatten().float() for x in zip(*candidates, strict=True))
    errors = columns.repeat(1, len(candidates))
    codes = torch.empty_like(errors)
    for k, (code, error) in enumerate(zip(codes, errors, strict=True)):
        torch.div(error, step, out=code).round_().add_(zero_point).clamp_(0, 15)
        error.addcmul_(zero_point - code, step).div_(factor[k, k])
        errors[k + 1 :].addr_(factor[k, k + 1 :], error, alpha=-1)
    count = columns.shape[1]
    harm = torch.linalg.vector_norm(errors, dim=0, dtype=torch.float64).view(-1, count)
    best = harm.argmin(0) * count + torch.arange(count, device="cpu")
    return [x[..., best] for x in (codes, errors, step, zero_point)]


def _compensated(
    rows: Tensor, group: int, propose: Callable[[Tensor], Candidates], factor: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """GPTQ (Frantar et al., 2022): the columns yet to be rounded take up each column's error, as
    far as their inputs tell of its input."""
    columns, groups = rows.T.clone(memory_format=torch.contiguous_format), []
    for first in range(0, len(columns), group):
        own, later = slice(first, first + group), slice(first + group, None)
        candidates = propose(columns[own].T.contiguous()[:, None])
        codes, errors, *qparams = _compensated_group(columns[own], candidates, factor[own, own])
        columns[later].addmm_(factor[own, later].T, errors, alpha=-1)
        groups.append((codes.T.to(torch.int8), *(x[:, None] for x in qparams)))
    codes, steps, zero_points = (torch.cat(parts, 1) for parts in zip(*groups, strict=True))
    return codes.contiguous(), steps, zero_points.int()


def round_rows(
    rows: Tensor, scheme: Scheme, moments: Moments | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The codes, each group's step and zero point, and a two-level row's scale, which its steps
    are in units of."""
    group, row_scale = scheme.weight_group or 0, None
    if scheme.is_two_level(rows.shape[1]):
        reach = _ROW_REACH if moments is None else _COMPENSATED_ROW_REACH
        row_scale = ops.choose_qparams(rows, [-1], -reach, reach, True)[0]
        rows = rows / row_scale

    def propose(groups: Tensor) -> Candidates:
        way = _scales if row_scale is None else _multipliers
        return way(groups, scheme.weights == "int4")

    if moments is not None:
        return *_compensated(rows, group, propose, moments.factor), row_scale
    groups = split_blocks(rows, group)
    step, zero_point = _best(groups, propose(groups))
    codes = ops.quantize(rows, step, zero_point, [group], 0, 15, torch.int8)
    return codes, step, zero_point, row_scale
