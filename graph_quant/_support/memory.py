"""Decides when memory is freed, and when the system gets it back."""

import contextlib
import ctypes
import gc
import platform
import threading
from collections.abc import Iterator

from graph_quant._support.forks import Lock, around_fork

_WEIGHTS_TO_A_RELEASE = 10_000_000


class HeapTrimmer:
    """For work that goes through a model's weights, and keeps a little from each.

    glibc holds on to the gaps that temporary tensors leave between the lasting ones.
    """

    def __init__(self) -> None:
        self._weights = 0

    def after(self, weights: int) -> None:
        self._weights += weights
        if self._weights >= _WEIGHTS_TO_A_RELEASE and platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
            self._weights = 0


class _Pauses:
    """The blocks, on any thread, for which the garbage collector is off."""

    def __init__(self) -> None:
        self._lock = Lock()
        # By a token for each block, its thread.
        self._threads: dict[object, int] = {}
        self._was_enabled = False

    def begin(self, token: object) -> None:
        with self._lock:
            if not self._threads:
                self._was_enabled = gc.isenabled()
            self._threads[token] = threading.get_ident()
            gc.disable()

    def end(self, token: object) -> None:
        with self._lock:
            if token in self._threads and len(self._threads) == 1 and self._was_enabled:
                gc.enable()
            self._threads.pop(token, None)

    def end_those_of_other_threads(self) -> None:
        for token, thread in [*self._threads.items()]:
            if thread != threading.get_ident():
                self.end(token)


_pauses = _Pauses()
around_fork(after_in_child=_pauses.end_those_of_other_threads)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Turns the garbage collector off for short work that makes many objects.

    They would set off a full collection, which takes half a second once transformers is imported.
    Reference counts still free all but cycles.
    """
    token = object()
    try:
        _pauses.begin(token)
        yield
    finally:
        _pauses.end(token)
