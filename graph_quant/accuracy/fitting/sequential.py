"""Rounds 4-bit weights in the model's own order, each from inputs that are quantized already."""

import contextlib
import functools
import threading
from collections.abc import Iterator

from torch import Tensor

from graph_quant.accuracy.fitting.compensation import Moments
from graph_quant.accuracy.fitting.observing import FloatModel
from graph_quant.accuracy.metrics import Padding
from graph_quant.accuracy.watching import Product
from graph_quant.capture.call import Arguments
from graph_quant.formats.base import ceil_div
from graph_quant.ops import ops
from graph_quant.quant.table import Entry

# Each call holds a thread and one layer's activations.
_MOST_CALLS = 256


class _Stopped(BaseException):
    """The early end of a call. It is no Exception, which the model's own code might catch."""


class _PausedCall:
    """One call of the model, which pauses at the input of each entry that is still `waiting`.

    The thread only holds the call's frames: it never runs beside its owner.
    """

    def __init__(self, model: FloatModel, call: Arguments, waiting: set[Entry]) -> None:
        self._waiting = waiting
        # The entries at which it has paused, with their input. None while it runs, and at its end.
        self._paused_at: tuple[list[Entry], Tensor] | None = None
        self._may_run, self._has_paused = threading.Semaphore(0), threading.Semaphore(0)
        self._is_stopped = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(model, call), daemon=True)
        self._thread.start()

    def _wait(self) -> None:
        self._may_run.acquire()
        if self._is_stopped:
            raise _Stopped

    def _see(self, padding: Padding, entries: list[Entry], product: Product) -> None:
        if self._waiting.intersection(entries):
            if self._is_stopped:
                raise _Stopped
            self._paused_at = entries, padding.real_rows(product.rows)
            self._has_paused.release()
            self._wait()
        stored = entries[0].values if entries else None
        if stored and product.call and stored.form.size == product.weight.numel():
            product.call.result = product.to_call_layout(product.result_with(stored))

    def _run(self, model: FloatModel, call: Arguments) -> None:
        try:
            self._wait()
            with model.copy() as duplicate:
                see = functools.partial(self._see, Padding.of(duplicate, *call))
                with model.watching(duplicate, see):
                    call.run(duplicate)
        except _Stopped:
            pass
        except BaseException as error:
            self._error = error
        self._has_paused.release()

    def resume(self) -> None:
        self._paused_at = None
        self._may_run.release()
        self._has_paused.acquire()
        if self._error:
            raise self._error

    def stop(self) -> None:
        self._is_stopped = True
        self._may_run.release()
        self._thread.join()

    def input_of(self, group: list[Entry]) -> Tensor | None:
        """Returns the group's rotated input, or None if this call does not reach the group."""
        if self._paused_at and self._waiting.isdisjoint(self._paused_at[0]):
            self.resume()
        if not self._paused_at or set(group).isdisjoint(self._paused_at[0]):
            return None
        rows: Tensor = ops.rotate(self._paused_at[1], group[0].rotation)
        return rows


def inputs_in_turn(
    model: FloatModel, calls: list[Arguments], groups: list[list[Entry]]
) -> Iterator[tuple[list[Entry], Moments]]:
    """Yields each group with the moments of its input, which its entries share.

    The caller rounds a group's weights before it asks for the next. Every call is held at one
    group's input, so only that group's moments ever exist.
    """
    waiting = {entry for group in groups for entry in group}
    step = ceil_div(len(calls), _MOST_CALLS)
    with contextlib.ExitStack() as stack:
        runs = []
        for call in calls[::step]:
            run = _PausedCall(model, call, waiting)
            stack.callback(run.stop)
            run.resume()
            runs.append(run)
        for group in groups:
            inputs = Moments()
            for run in runs:
                if (rows := run.input_of(group)) is not None:
                    inputs.add(rows)
            yield group, inputs
            waiting.difference_update(group)
