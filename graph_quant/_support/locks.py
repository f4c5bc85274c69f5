"""The locks that threads share, and how a forked child gets them back."""

import contextlib
import importlib
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

_LONGEST_WAIT_SECONDS = 60
_COMPILER = "torch._dynamo.convert_frame"


def around_fork(**hooks: Callable[[], object]) -> None:
    """Calls `os.register_at_fork`, on a system that has it."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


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


class Lock:
    """A reentrant lock that is free in a forked child if another thread held it.

    The child must be able to start again whatever that thread had half done.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def free_if_orphaned(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def _free_orphaned_locks() -> None:
    for lock in _locks:
        lock.free_if_orphaned()


around_fork(after_in_child=_free_orphaned_locks)

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property:
        """A `functools.cached_property` without the lock that it takes before Python 3.12."""

        def __init__(self, compute: Callable[[Any], object]) -> None:
            self._compute, self.__doc__ = compute, compute.__doc__

        def __get__(self, instance: object, owner: type | None = None) -> object:
            if instance is None:
                return self
            return vars(instance).setdefault(self._compute.__name__, self._compute(instance))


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
