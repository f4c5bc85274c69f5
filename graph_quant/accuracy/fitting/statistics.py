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


class _TamedBatch:
    """Rows of which none counts for much more than the median one. A language model's first token
    can be thousands of times as large as the others, and would decide every statistic alone."""

    def __init__(self, rows: Tensor, peaks: Tensor) -> None:
        """`peaks` has each row's largest magnitude. They are finite, and not all zero."""
        # Each row is brought to one size, so that float32 holds its squares.
        squares = (rows / peaks.where(peaks > 0, 1)).square_()
        lengths = peaks.double() * squares.sum(1, keepdim=True).sqrt()
        self.median_length = float(lengths[lengths > 0].median())
        self._rows = rows
        self._factors = (_LARGEST_ROW * self.median_length / lengths).clamp(max=1)

        tamed_peaks = peaks * self._factors
        top = tamed_peaks.max()
        squares *= (tamed_peaks / top).square().float()
        # By channel, in float64.
        self.squares = squares.sum(0).double() * top**2
        self.largest = squares.amax(0).double() * top**2

    def moments(self) -> Tensor:
        """Each batch counts by its rows, whatever its scale."""
        typical_length = (self.squares.sum() / len(self._rows)).sqrt()
        scaled = (self._rows * (self._factors / typical_length)).float()
        return scaled.T @ scaled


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
        if not len(rows):
            return
        rows = rows.float()
        self._first = rows[0].clone() if self._first is None else self._first
        self._varies = self._varies or not rows.equal(self._first.expand_as(rows))
        self.rows += len(rows)
        self.all_rows += all_rows
        peaks = rows.amax(1, keepdim=True).abs().maximum(rows.amin(1, keepdim=True).abs())
        self.is_finite = self.is_finite and bool(peaks.isfinite().all())
        if not (self.is_finite and peaks.any()):
            return
        batch = _TamedBatch(rows, peaks)
        if with_moments:
            moments = batch.moments()
            self.moments = moments if self.moments is None else self.moments + moments
        exponent = math.frexp(batch.median_length)[1]
        empty = _Sums(torch.zeros_like(batch.squares), batch.largest, 0)
        sums = self._sums.setdefault(exponent, empty)
        sums.squares += batch.squares
        sums.largest = sums.largest.maximum(batch.largest)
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
