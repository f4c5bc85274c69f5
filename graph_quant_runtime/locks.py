"""Locks that a forked child gets back, and a cached property that needs none."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any


def around_fork(**hooks: Callable[[], object]) -> None:
    """Calls `os.register_at_fork`, on a system that has it."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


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
