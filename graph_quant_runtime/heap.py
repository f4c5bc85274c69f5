"""Returns freed memory to the system."""

import ctypes
import platform


def trim_heap() -> None:
    """Releases the free pages inside glibc's heap, which it would otherwise keep."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
