"""Sets or pauses the function that Python tells of each call."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def tracing(tracer: Callable[..., object] | None) -> Iterator[None]:
    """Sets this thread's trace function for the block."""
    # A native tracer, such as line_profiler's, could not be put back. Profilers see calls too.
    is_native = sys.gettrace() is not None and not callable(sys.gettrace())
    get_hook, set_hook = (
        (sys.getprofile, sys.setprofile) if is_native else (sys.gettrace, sys.settrace)
    )
    earlier = get_hook()
    try:
        set_hook(tracer)  # type: ignore[arg-type]
        yield
    finally:
        set_hook(earlier)  # type: ignore[arg-type]
