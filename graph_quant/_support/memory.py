"""Hands freed memory back to the system."""

import ctypes
import platform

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
