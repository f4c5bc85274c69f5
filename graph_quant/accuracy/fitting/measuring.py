"""Measures the inputs of a model's layers, on the user's data or on synthetic input."""

import bisect
import contextlib
import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from graph_quant._support.compat import torch_dispatch
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.tensors import HeapTrimmer
from graph_quant.accuracy.fitting.containment import DoesNotFinish, limited
from graph_quant.accuracy.fitting.observing import FloatModel, without_cache
from graph_quant.accuracy.fitting.synthetic import (
    Example,
    Maker,
    colours_read_by,
    declared_maker,
    first_layer,
    maker_of_pictures,
    maker_of_tokens,
)
from graph_quant.accuracy.metrics import Padding
from graph_quant.accuracy.watching import Lookup, Product, WeightUse, WeightWatcher
from graph_quant.capture.call import Arguments
from graph_quant.quant.table import Entry

_ROWS_TO_SMOOTH = 8
# As a multiple of the median row's length.
_LARGEST_ROW = 4
# Convolutions up to this width also get their inputs' second moments measured.
_MOST_COMPENSATED_WIDTH = 256
_MOST_ROWS_OF_A_PICTURE_BATCH = 4096
# The probe ends when layers with this share of the weights have had this many rows.
_ENOUGH_SHARE, _ENOUGH_ROWS = 0.75, 384
_MOST_PROBE_CALLS = 8
# The sides of the pictures for a model that does not say which it takes.
_SIDES, _MOST_BYTES_OF_A_VALUE = (224, 128, 64, 32), 2**26
# An index that no position or token type starts with, and that nearly every table has.
_MARKED_TOKEN = 3
_UNKNOWN_INPUTS = "the model does not say which inputs it takes; pass batches of them as data="

# Each call with the name of the submodule that takes it.
_Calls = list[tuple[str, Arguments]]


class _TamedBatch:
    """Rows of which none counts for much more than the median one.

    A language model's first token can be thousands of times as large as the others, and would
    decide every statistic alone.
    """

    def __init__(self, rows: Tensor, peaks: Tensor) -> None:
        """Takes each row's largest magnitude as `peaks`. They are finite, and not all zero."""
        # Each row is brought to one size, so that float32 holds its squares.
        squares = (rows / peaks.where(peaks > 0, 1)).square_()
        lengths = peaks.double() * squares.sum(1, keepdim=True).sqrt()
        self.median_length = float(lengths[lengths > 0].median())
        self._rows = rows
        self._factors = (_LARGEST_ROW * self.median_length / lengths).clamp(max=1)

        tamed_peaks = peaks * self._factors
        top = tamed_peaks.max()
        squares *= (tamed_peaks / top).square().float()
        # These two are by channel, in float64.
        self.squares = squares.sum(0).double() * top**2
        self.largest = squares.amax(0).double() * top**2

    def moments(self) -> Tensor:
        """Returns the second moments, scaled so that a batch counts by its rows alone."""
        typical_length = (self.squares.sum() / len(self._rows)).sqrt()
        scaled = (self._rows * (self._factors / typical_length)).float()
        return scaled.T @ scaled


@dataclass
class _Sums:
    """The sum of the squares and the largest of them, by channel."""

    squares: Tensor
    largest: Tensor
    rows: int


@dataclass
class InputStatistics:
    # The rows that were measured, and all that they were picked from.
    rows: int = 0
    all_rows: int = 0
    is_finite: bool = True
    # The sum of the rows' outer products with themselves, where it is asked for.
    moments: Tensor | None = None
    _first: Tensor | None = None
    _varies: bool = False
    # By the binary exponent of a batch's median row length. A batch may be an outlier as a whole.
    _sums: dict[int, _Sums] = field(default_factory=dict)

    def add(self, rows: Tensor, all_rows: int, *, with_moments: bool) -> None:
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
        """Each channel's rms, relative to that of the largest channel."""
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
    """Returns each channel's largest rms in any source, relative to the median channel's."""
    sizes = [source.rms for source in sources]
    return torch.stack([rms / rms[rms > 0].median() for rms in sizes]).amax(0)


@dataclass
class Measured:
    inputs: dict[Entry, InputStatistics] = field(default_factory=dict)
    calls: _Calls = field(default_factory=list)
    _trimmer: HeapTrimmer = field(default_factory=HeapTrimmer)

    def add(self, entries: list[Entry], product: Product, padding: Padding) -> None:
        # The modes that watch the model would double the time of these many small ops.
        with contextlib.ExitStack() as modes:
            if not torch_dispatch.recording.problem:
                modes.enter_context(torch_dispatch.without_dispatch_modes())
                modes.enter_context(torch_dispatch.without_function_modes())
            if entries:
                self._add(entries, product, padding)

    def _add(self, entries: list[Entry], product: Product, padding: Padding) -> None:
        rows = padding.real_rows(product.rows)
        count = len(rows)
        if product.window:
            # An odd step visits every column of a picture.
            rows = rows[:: count // _MOST_ROWS_OF_A_PICTURE_BATCH | 1]
        with_moments = product.window is not None and rows.shape[1] <= _MOST_COMPENSATED_WIDTH
        for entry in entries:
            if entry not in self.inputs:
                self.inputs[entry] = InputStatistics()
                self._trimmer.after(entry.owner.form.size)
            self.inputs[entry].add(rows, count, with_moments=with_moments)

    def has_enough(self) -> bool:
        sizes = {entry: entry.owner.form.size for entry in self.inputs}
        covered = sum(sizes[x] for x, seen in self.inputs.items() if seen.rows >= _ENOUGH_ROWS)
        return covered >= _ENOUGH_SHARE * sum(sizes.values())

    def not_finite(self) -> Entry | None:
        return next((entry for entry, seen in self.inputs.items() if not seen.is_finite), None)


def measure_data(model: FloatModel, calls: list[Arguments]) -> Measured:
    """Measures the entries' inputs on real calls, in the order in which the model reaches them."""
    measured = Measured()
    with model.copy() as duplicate:
        for index, call in enumerate(tqdm(calls, "measuring the data", unit="batch")):
            call = without_cache(duplicate, call)
            see = functools.partial(measured.add, padding=Padding.of(duplicate, *call))
            try:
                with model.guard(), model.watching(duplicate, see):
                    call.run(duplicate)
            except Exception as error:
                raise GraphQuantError(
                    f"the model itself fails on batch {index} of the data: {first_line(error)}"
                ) from error
            if entry := measured.not_finite():
                raise GraphQuantError(
                    f"batch {index} of the data gives {entry.owner.layer} NaN or an infinity; "
                    "repair that batch or leave it out"
                )
            measured.calls.append(("", call))
    return measured


class _ReachedTheHead(BaseException):
    """The early end of a call. It is no Exception, which the model's own code might catch."""


def _probe_part(model: FloatModel, part: str, make: Maker) -> Measured:
    measured, generator = Measured(), torch.Generator().manual_seed(0)

    def see(entries: list[Entry], product: Product) -> None:
        measured.add(entries, product, Padding())
        # A language model's logits would take more time and memory than any other value.
        is_head = any(entry.owner.is_head for entry in entries)
        if is_head and len(measured.inputs) == len(model.entries):
            raise _ReachedTheHead

    with model.copy(keeps_hooks=False) as duplicate:
        called = duplicate.get_submodule(part)
        for _ in range(_MOST_PROBE_CALLS):
            call = without_cache(called, make(generator))
            with (
                contextlib.suppress(_ReachedTheHead),
                model.guard(),
                model.watching(duplicate, see),
                limited(called),
            ):
                call.run(called)
            measured.calls.append((part, call))
            if measured.has_enough():
                break
    if entry := measured.not_finite():
        raise ValueError(f"it gives {entry.owner.layer} NaN or an infinity")
    return measured


def _vocabulary(model: FloatModel, call: Arguments) -> int:
    """Returns the size of the smallest table that the call's marked tokens reach, or 0."""
    sizes = []

    def see(_: list[None], use: WeightUse) -> None:
        if isinstance(use, Lookup) and (use.indices == _MARKED_TOKEN).float().mean() > 0.5:
            sizes.append(len(use.weight))

    with model.copy(keeps_hooks=False) as duplicate:
        tables = [(None, x) for x in (*duplicate.parameters(), *duplicate.buffers())]
        with (
            torch.no_grad(),
            model.guard(),
            WeightWatcher(duplicate, tables, see),
            limited(duplicate),
        ):
            call.run(duplicate)
    return min(sizes, default=0)


def _example_maker(model: FloatModel, example: Example, shapes: list[tuple[int, ...]]) -> Maker:
    """Returns a maker of calls like the example. It finds the vocabulary only for tokens."""

    def marked(shape: tuple[int, ...]) -> Tensor:
        return torch.full(shape, _MARKED_TOKEN)

    @functools.cache
    def vocabulary() -> int:
        return _vocabulary(model, example.call(shapes, marked, torch.Generator().manual_seed(0)))

    def make(generator: torch.Generator) -> Arguments:
        def tokens(shape: tuple[int, ...]) -> Tensor:
            size = vocabulary()
            return torch.randint(size, shape, generator=generator) if size else marked(shape)

        return example.call(shapes, tokens, generator)

    return make


def _largest_value(model: FloatModel, make: Maker) -> int:
    """Returns the bytes of the largest tensor that the model makes, up to where it may fail."""
    call = make(torch.Generator().manual_seed(0))
    with (
        model.copy(keeps_hooks=False) as duplicate,
        torch.no_grad(),
        model.guard(),
        limited(duplicate) as meter,
        contextlib.suppress(Exception, SystemExit),
    ):
        call.run(duplicate)
    return max(meter.largest_bytes, 1)


def _picture_makers(model: FloatModel, colours: int) -> list[Maker]:
    """Returns a maker for each picture size that is expected to fit in memory, largest first."""
    source = model.for_reading
    makers = {side: maker_of_pictures(source, (colours, side, side)) for side in _SIDES}
    smallest, doubled = _SIDES[-1], _SIDES[-2]
    first, second = (_largest_value(model, makers[side]) for side in (smallest, doubled))
    # Attention over the pixels grows with the fourth power of the side.
    exponent = max(math.log2(second / first), 2)
    expected = {side: second * (side / doubled) ** exponent for side in _SIDES[:-1]}
    return [x for side, x in makers.items() if expected.get(side, 0) <= _MOST_BYTES_OF_A_VALUE]


def _makers_for_the_whole(model: FloatModel, example: Arguments | None) -> Iterator[Maker]:
    source = model.for_reading
    if example is not None:
        shaped = Example(source, example)
        yield from (_example_maker(model, shaped, shapes) for shapes in shaped.shapes_to_try())
    elif isinstance(first := first_layer(source), nn.Embedding):
        yield maker_of_tokens(first)
    elif colours := colours_read_by(first):
        yield from _picture_makers(model, colours)


def measure_probe(model: FloatModel, example: Arguments | None) -> tuple[Measured, str]:
    """Measures the entries' inputs on synthetic input, and says why it may have missed some.

    It never fails.
    """
    measured = Measured()
    failures = []

    def attempt(part: str, make: Maker) -> bool:
        try:
            found = _probe_part(model, part, make)
        except (Exception, SystemExit) as error:
            failures.append(f"the model fails on synthetic input ({first_line(error)[:200]})")
            return False
        measured.inputs = found.inputs | measured.inputs
        measured.calls += found.calls
        return True

    def has_any(part: str, entries: Iterable[Entry]) -> bool:
        prefix = f"{part}." if part else ""
        return any(f"{entry.owner.layer}.".startswith(prefix) for entry in entries)

    try:
        with torch.device("cpu"):
            # A wrapper, or a model of several kinds of input, has parts that say what they take.
            for name, part in model.for_reading.named_modules():
                make = declared_maker(part)
                if make and has_any(name, model.entries) and not has_any(name, measured.inputs):
                    attempt(name, make)
            if not measured.inputs:
                for make in _makers_for_the_whole(model, example):
                    if attempt("", make):
                        break
    except DoesNotFinish:
        failures.insert(0, "the model does not finish on synthetic input")
    if measured.inputs:
        return measured, "synthetic input does not reach them"
    return measured, failures[0] if failures else _UNKNOWN_INPUTS


class CachedProbe:
    """A `measure_probe` that keeps its results, for many configs of one model and example.

    A result depends on which weights are watched, and not on their schemes.
    """

    def __init__(self) -> None:
        # Entries would keep their rounded weights alive, so the inputs go by an entry's index.
        self._results: dict[Hashable, tuple[dict[int, InputStatistics], _Calls, str]] = {}

    def __call__(self, model: FloatModel, example: Arguments | None) -> tuple[Measured, str]:
        entries = model.entries
        key = tuple((x.owner.layer, x.owner.source, x.owner.form) for x in entries)
        if key not in self._results:
            # To bound the memory, only the first result and the latest are kept.
            if len(self._results) > 1:
                self._results.popitem()
            measured, why = measure_probe(model, example)
            inputs = {entries.index(entry): seen for entry, seen in measured.inputs.items()}
            self._results[key] = inputs, measured.calls, why
        inputs, calls, why = self._results[key]
        return Measured({entries[index]: seen for index, seen in inputs.items()}, calls), why
