"""Stops a model that does not finish on synthetic input, as when it awaits an end token."""

import contextlib
import ctypes
import sys
import threading
import traceback
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graph_quant._support.calls import Args, Function, Kwargs

# A count, so that the same model is stopped on every machine. It leaves room for a Python loop
# over each token or frame.
_FREE_CALLS, _CALLS_FOR_EACH_MODULE = 10_000, 1000
# For a loop that calls nothing of torch's.
_MOST_IDLE_SECONDS = 3.0


class DoesNotFinish(BaseException):
    """Not an Exception, which the model's own code might catch."""


class Meter(TorchFunctionMode):
    """Counts the torch functions that one call of a model makes, and sizes their results."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.calls, self.is_in_a_call, self.largest_bytes = 0, False, 0
        self._most_calls = _FREE_CALLS + _CALLS_FOR_EACH_MODULE * sum(1 for _ in model.modules())

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        self.calls += 1
        if self.calls > self._most_calls:
            raise DoesNotFinish
        try:
            self.is_in_a_call = True
            result = func(*args, **kwargs or {})
        finally:
            self.is_in_a_call = False
        if type(result) is Tensor and result.layout == torch.strided:
            # A view has little memory of its own if it is expanded, or a part of a mapped file.
            size = min(result.nbytes, result.untyped_storage().nbytes())
            self.largest_bytes = max(self.largest_bytes, size)
        return result


def _import_depth(thread: int) -> int:
    frames = traceback.walk_stack(sys._current_frames()[thread])
    return sum(frame.f_globals.get("__name__") == "importlib._bootstrap" for frame, _ in frames)


def _stop_when_idle(meter: Meter, thread: int, has_ended: threading.Event) -> None:
    """An import that the model begins may be slow, and must not be left half done."""
    calls, imports = meter.calls, _import_depth(thread)
    while not has_ended.wait(_MOST_IDLE_SECONDS):
        if meter.calls == calls and not meter.is_in_a_call and _import_depth(thread) <= imports:
            error = ctypes.py_object(DoesNotFinish)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), error)
        calls = meter.calls


@contextlib.contextmanager
def limited(model: nn.Module) -> Iterator[Meter]:
    """Raises DoesNotFinish in the block, if a call of the model goes on for too long."""
    meter, has_ended = Meter(model), threading.Event()
    watchdog = threading.Thread(
        target=_stop_when_idle, args=(meter, threading.get_ident(), has_ended), daemon=True
    )
    watchdog.start()
    try:
        with meter:
            yield meter
    finally:
        has_ended.set()
        watchdog.join()
