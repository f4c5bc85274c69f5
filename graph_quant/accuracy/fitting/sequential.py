"""Rounds 4-bit weights in the model's own order, each from inputs that are quantized already."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch import Tensor

from graph_quant.accuracy.fitting.observing import FloatModel
from graph_quant.accuracy.watching import Product
from graph_quant.capture.call import Arguments
from graph_quant.capture.padding import Padding
from graph_quant.formats.base import ceil_div
from graph_quant.ops import ops
from graph_quant.quant.compensation import Moments
from graph_quant.quant.table import Entry

Value = TypeVar("Value")


class _Stopped(BaseException):
    """Not an Exception, which the model's own code might catch."""


class PausedCall(Generic[Value]):
    """`work` gets a function that hands a value out and waits for the next `resume`.

    The thread only holds the call's frames: it never runs beside its owner.
    """

    def __init__(self, work: Callable[[Callable[[Value], None]], None]) -> None:
        # What the call has handed out; None before its start and after its end.
        self.value: Value | None = None
        self._may_run, self._has_paused = threading.Semaphore(0), threading.Semaphore(0)
        self._is_stopped = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._thread.start()

    def _wait(self) -> None:
        self._may_run.acquire()
        if self._is_stopped:
            raise _Stopped

    def _pause(self, value: Value) -> None:
        if self._is_stopped:
            raise _Stopped
        self.value = value
        self._has_paused.release()
        self._wait()

    def _run(self, work: Callable[[Callable[[Value], None]], None]) -> None:
        try:
            self._wait()
            work(self._pause)
        except _Stopped:
            pass
        except BaseException as error:
            self._error = error
        self._has_paused.release()

    def resume(self) -> None:
        self.value = None
        self._may_run.release()
        self._has_paused.acquire()
        if self._error:
            raise self._error

    def stop(self) -> None:
        self._is_stopped = True
        self._may_run.release()
        self._thread.join()


# Each holds a thread and one layer's activations.
_MOST_CALLS = 256


@dataclass
class _Input:
    entries: list[Entry]
    rows: Tensor


class _Runs:
    """Holds every call at one group's input, so only that group's moments ever exist."""

    def __init__(self, model: FloatModel, waiting: set[Entry]) -> None:
        self._model, self.waiting = model, waiting

    def _run(self, call: Arguments, pause: Callable[[_Input], None]) -> None:
        with self._model.copy() as duplicate:
            padding = Padding.of(duplicate, *call)

            def see(entries: list[Entry], product: Product) -> None:
                if self.waiting.intersection(entries):
                    pause(_Input(entries, padding.real_rows(product.rows)))
                stored = entries[0].values if entries else None
                if stored and product.call and stored.form.size == product.weight.numel():
                    product.call.result = product.to_call_layout(product.result_with(stored))

            with self._model.watching(duplicate, see):
                call.run(duplicate)

    @contextlib.contextmanager
    def paused(self, call: Arguments) -> Iterator[PausedCall[_Input]]:
        run = PausedCall(functools.partial(self._run, call))
        try:
            run.resume()
            yield run
        finally:
            run.stop()

    def input_of(self, run: PausedCall[_Input], group: list[Entry]) -> Tensor | None:
        """Rotated. None if this call does not reach the group."""
        if run.value and not self.waiting.intersection(run.value.entries):
            run.resume()
        if not (run.value and set(group).intersection(run.value.entries)):
            return None
        rows: Tensor = ops.rotate(run.value.rows, group[0].rotation)
        return rows


def inputs_in_turn(
    model: FloatModel, calls: list[Arguments], groups: list[list[Entry]]
) -> Iterator[tuple[list[Entry], Moments]]:
    """The caller rounds each group's weights before it asks for the next. A group has one input."""
    runs = _Runs(model, {entry for group in groups for entry in group})
    step = ceil_div(len(calls), _MOST_CALLS)
    with contextlib.ExitStack() as stack:
        paused = [stack.enter_context(runs.paused(call)) for call in calls[::step]]
        for group in groups:
            inputs = Moments()
            for run in paused:
                if (rows := runs.input_of(run, group)) is not None:
                    inputs.add(rows)
            yield group, inputs
            runs.waiting.difference_update(group)
