"""The locks around imports and exports, which a fork waits for."""

import contextlib
import importlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType

from graph_quant_runtime.locks import around_fork

_LONGEST_WAIT_SECONDS = 60
_COMPILER = "torch._dynamo.convert_frame"


def _delay_forks_while_held(locks: "Callable[[], list[threading.RLock]]") -> None:
    """Makes a fork wait for those locks, for work that a child could not start again.

    It goes ahead after a minute, in case their holders wait for the forking thread.
    """
    taken = threading.local()

    def acquire() -> None:
        taken.locks = [x for x in locks() if x.acquire(timeout=_LONGEST_WAIT_SECONDS)]

    def release() -> None:
        for lock in vars(taken).pop("locks", ()):
            lock.release()

    around_fork(before=acquire, after_in_parent=release, after_in_child=release)


_importing = threading.RLock()
_delay_forks_while_held(lambda: [_importing])


def import_without_forks(name: str) -> ModuleType:
    """Imports a module. A child that was forked meanwhile would wait for that import for good."""
    with _importing:
        return importlib.import_module(name)


_turn_lock = threading.RLock()


def expect_tracing() -> None:
    """Imports Dynamo, so that a later turn which exports holds its lock throughout.

    Other turns do without, since the import takes seconds.
    """
    importlib.import_module("torch._dynamo")


def _turn_locks() -> "list[threading.RLock]":
    # Dynamo's first, since export takes that one later.
    return [getattr(sys.modules.get(_COMPILER), "compile_lock", _turn_lock), _turn_lock]


@contextlib.contextmanager
def turn() -> Iterator[None]:
    """Excludes other threads' exports, which would trace this thread's work on fake tensors."""
    compilers, ours = _turn_locks()
    with compilers, ours:
        yield


# A child would keep another thread's turn for good, with the state that it has changed.
_delay_forks_while_held(_turn_locks)
