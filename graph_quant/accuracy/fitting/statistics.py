"""The size of each input channel of a layer, in a way that no outlier decides."""

import bisect
import itertools
import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

_ROWS_TO_SMOOTH = 8
# As a multiple of the median row's length.
_LARGEST_ROW = 4


def _lengths(rows: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float64)
    return lengths


def tamed(rows: Tensor) -> Tensor:
    """A language model's first token can be thousands of times as large as the others, and
    would decide every statistic alone."""
    rows = rows.float()
    lengths = _lengths(rows)
    limit = _LARGEST_ROW * lengths[lengths > 0].median()
    return rows * (limit / lengths).where(lengths > limit, 1).float()


@dataclass
class _Sums:
    """By channel, the sum of the squares and the largest of them."""

    squares: Tensor
    largest: Tensor
    rows: int


@dataclass
class InputStatistics:
    # Those that were measured, and all that they were picked from.
    rows: int = 0
    all_rows: int = 0
    is_finite: bool = True
    # The sum of the rows' outer products with themselves, where it is asked for.
    moments: Tensor | None = None
    _first: Tensor | None = None
    _varies: bool = False
    # By the binary exponent of a batch's median row length. A batch may be an outlier as a whole.
    _sums: dict[int, _Sums] = field(default_factory=dict)

    def add(self, rows: Tensor, all_rows: int, with_moments: bool) -> None:
        """The rows have been tamed."""
        if not len(rows):
            return
        self._first = rows[0].clone() if self._first is None else self._first
        self._varies = self._varies or bool((rows != self._first).any())
        self.rows += len(rows)
        self.all_rows += all_rows
        squares = torch.linalg.vector_norm(rows, dim=0, dtype=torch.float64).square()
        self.is_finite = self.is_finite and bool(squares.isfinite().all())
        if not (self.is_finite and squares.any()):
            return
        lengths, largest = _lengths(rows), rows.abs().amax(0).double().square()
        if with_moments:
            # Each batch counts by its rows, whatever its scale.
            scaled = rows / (squares.sum() / len(rows)).sqrt().float()
            moments = scaled.T @ scaled
            self.moments = moments if self.moments is None else self.moments + moments
        exponent = math.frexp(float(lengths[lengths > 0].median()))[1]
        sums = self._sums.setdefault(exponent, _Sums(torch.zeros_like(squares), largest, 0))
        sums.squares += squares
        sums.largest = sums.largest.maximum(largest)
        sums.rows += len(rows)

    @property
    def flaw(self) -> str | None:
        if not self.rows:
            return "the data reaches no matrix product with this weight"
        if self.rows < _ROWS_TO_SMOOTH:
            return f"the data gives it only {self.rows} row(s) of input"
        return None if self._varies else "the data gives it the same input every time"

    def _median_exponent(self) -> int:
        exponents = sorted(self._sums)
        rows_up_to = [*itertools.accumulate(self._sums[exponent].rows for exponent in exponents)]
        return exponents[bisect.bisect_left(rows_up_to, rows_up_to[-1] / 2)]

    @property
    def rms(self) -> Tensor:
        """Relative to that of the largest channel."""
        median = self._median_exponent()
        squares, largest = [], []
        for exponent, sums in self._sums.items():
            excess = 2.0 ** (exponent - median)
            # A batch far above the others counts as a median one.
            weight = excess**-2 if excess > _LARGEST_ROW else 1.0
            squares.append(sums.squares * weight)
            largest.append(sums.largest * weight)
        total, top = torch.stack(squares).sum(0), torch.stack(largest).amax(0)
        # One value counts for no more than the rest of its channel, or than a median channel.
        rest = (total - top).clamp(min=0)
        trimmed = rest + top.minimum(rest.clamp(min=float(total[total > 0].median())))
        return (trimmed / trimmed.max()).sqrt().float()


def pooled_rms(sources: list[InputStatistics]) -> Tensor:
    """Beside the median channel, each is as large as any source has seen it."""
    sizes = [source.rms for source in sources]
    return torch.stack([rms / rms[rms > 0].median() for rms in sizes]).amax(0)
