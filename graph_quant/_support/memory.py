"""Decides when memory is freed, and when the system gets it back."""

import contextlib
import ctypes
import gc
import platform
from collections.abc import Iterator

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


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For short work that makes many objects. They would set off a full collection, which takes
    half a second once transformers is imported. Reference counts still free all but cycles."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
