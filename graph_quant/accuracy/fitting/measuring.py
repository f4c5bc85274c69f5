"""Measures the inputs of a model's layers, on the user's data or on synthetic input."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from graph_quant._support.compat import torch_dispatch
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.memory import HeapTrimmer
from graph_quant.accuracy.fitting.limits import DoesNotFinish, limited
from graph_quant.accuracy.fitting.running import FloatModel, without_cache
from graph_quant.accuracy.fitting.statistics import InputStatistics
from graph_quant.accuracy.fitting.synthetic import (
    Example,
    Maker,
    colours_read_by,
    declared_maker,
    first_layer,
    maker_of_pictures,
    maker_of_tokens,
)
from graph_quant.accuracy.products import Lookup, Product, WeightUse
from graph_quant.accuracy.watching import WeightWatcher
from graph_quant.capture.call import Arguments
from graph_quant.capture.padding import Padding
from graph_quant.quant.table import Entry

# Convolutions up to this width also get their inputs' second moments measured.
MOST_COMPENSATED_WIDTH = 256
_MOST_ROWS_OF_A_PICTURE_BATCH = 4096
# The probe ends when layers with this share of the weights have had this many rows.
_ENOUGH_SHARE, _ENOUGH_ROWS = 0.75, 384
_MOST_PROBE_CALLS = 8
# Those of the pictures for a model that does not say which it takes.
_SIDES, _MOST_BYTES_OF_A_VALUE = (224, 128, 64, 32), 2**26
# An index that no position or token type starts with, and that nearly every table has.
_MARKED_TOKEN = 3
_UNKNOWN_INPUTS = "the model does not say which inputs it takes; pass batches of them as data="


@dataclass
class Measured:
    inputs: dict[Entry, InputStatistics] = field(default_factory=dict)
    # Each with the name of the part of the model that takes it.
    calls: list[tuple[str, Arguments]] = field(default_factory=list)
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
        is_narrow = product.window is not None and rows.shape[1] <= MOST_COMPENSATED_WIDTH
        for entry in entries:
            if entry not in self.inputs:
                self.inputs[entry] = InputStatistics()
                self._trimmer.after(entry.owner.form.size)
            self.inputs[entry].add(rows, count, is_narrow)

    def has_enough(self) -> bool:
        sizes: dict[bool, int] = defaultdict(int)
        for entry, seen in self.inputs.items():
            sizes[seen.rows >= _ENOUGH_ROWS] += entry.owner.form.size
        return sizes[True] >= _ENOUGH_SHARE * sum(sizes.values())

    def not_finite(self) -> Entry | None:
        return next((entry for entry, seen in self.inputs.items() if not seen.is_finite), None)


def measure_data(model: FloatModel, calls: list[Arguments]) -> Measured:
    """The entries come in the order in which the model reaches them."""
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
    """Not an Exception, which the model's own code might catch."""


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
    """The size of the smallest table that the call's marked tokens reach, or 0."""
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
    """The size of the vocabulary is found out only when a call needs tokens."""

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
    """The bytes of the largest tensor that the model makes on such input, before it may fail."""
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
    """The largest first, of the sizes at which no tensor is expected to take too much memory."""
    source = model.for_reading
    makers = {side: maker_of_pictures(source, (colours, side, side)) for side in _SIDES}
    smallest, doubled = _SIDES[-1], _SIDES[-2]
    first, second = (_largest_value(model, makers[side]) for side in (smallest, doubled))
    # Attention over the pixels grows with the fourth power of the side.
    exponent = max(math.log2(second / first), 2)
    expected = {side: second * (side / doubled) ** exponent for side in _SIDES[:-1]}
    return [x for side, x in makers.items() if expected.get(side, 0) <= _MOST_BYTES_OF_A_VALUE]


def _makers_for_the_whole(
    model: FloatModel, source: nn.Module, example: Arguments | None
) -> Iterator[Maker]:
    if example is not None:
        shaped = Example(source, example)
        yield from (_example_maker(model, shaped, shapes) for shapes in shaped.shapes_to_try())
    elif isinstance(first := first_layer(source), nn.Embedding):
        yield maker_of_tokens(first)
    elif colours := colours_read_by(first):
        yield from _picture_makers(model, colours)


def measure_probe(model: FloatModel, example: Arguments | None) -> tuple[Measured, str]:
    """With the reason why it may have missed some layers. It never fails."""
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

    source = model.for_reading
    try:
        with torch.device("cpu"):
            # A wrapper, or a model of several kinds of input, has parts that say what they take.
            for name, part in source.named_modules():
                make = declared_maker(part)
                if make and has_any(name, model.entries) and not has_any(name, measured.inputs):
                    attempt(name, make)
            if not measured.inputs:
                makers = _makers_for_the_whole(model, source, example)
                any(attempt("", make) for make in makers)
    except DoesNotFinish:
        failures.insert(0, "the model does not finish on synthetic input")
    if measured.inputs:
        return measured, "synthetic input does not reach them"
    return measured, failures[0] if failures else _UNKNOWN_INPUTS
