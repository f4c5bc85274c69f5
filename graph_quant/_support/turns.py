"""Export, fake tensors, Dynamo and the JIT keep state for the whole process, so callers take turns.

Work on fake tensors that runs beside another thread's export is traced into that export's graph.
"""

import contextlib
import importlib
import sys
import threading
from collections.abc import Iterator

from graph_quant._support.forks import delay_forks_while_held

_COMPILER = "torch._dynamo.convert_frame"
_lock = threading.RLock()


def expect_tracing() -> None:
    """Comes before a turn that may export, so that it holds Dynamo's lock throughout.
    Other turns do without, since the import takes seconds."""
    importlib.import_module("torch._dynamo")


def _locks() -> "list[threading.RLock]":
    # Dynamo's first, since export takes that one later.
    return [getattr(sys.modules.get(_COMPILER), "compile_lock", _lock), _lock]


@contextlib.contextmanager
def turn() -> Iterator[None]:
    compilers, ours = _locks()
    with compilers, ours:
        yield


# A child would keep another thread's turn for good, with the state that it has changed.
delay_forks_while_held(_locks)
