"""Hands freed memory back to the system."""

import ctypes
import platform


def release_free_memory() -> None:
    """glibc keeps the holes that temporary tensors leave between lasting ones."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
