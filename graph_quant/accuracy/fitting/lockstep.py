"""Runs many calls up to the same point, one at a time, so that they need no replay."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class _Stopped(BaseException):
    """Not an Exception, which the model's own code might catch."""


class PausedCall(Generic[Value]):
    """`work` gets a function that hands a value out and waits for the next `resume`.

    The thread only holds the call's frames: it never runs beside its owner.
    """

    def __init__(self, work: Callable[[Callable[[Value], None]], None]) -> None:
        # What the call has handed out; None before its start and after its end.
        self.value: Value | None = None
        self._may_run, self._has_paused = threading.Semaphore(0), threading.Semaphore(0)
        self._is_stopped = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._thread.start()

    def _wait(self) -> None:
        self._may_run.acquire()
        if self._is_stopped:
            raise _Stopped

    def _pause(self, value: Value) -> None:
        if self._is_stopped:
            raise _Stopped
        self.value = value
        self._has_paused.release()
        self._wait()

    def _run(self, work: Callable[[Callable[[Value], None]], None]) -> None:
        try:
            self._wait()
            work(self._pause)
        except _Stopped:
            pass
        except BaseException as error:
            self._error = error
        self._has_paused.release()

    def resume(self) -> None:
        self.value = None
        self._may_run.release()
        self._has_paused.acquire()
        if self._error:
            raise self._error

    def stop(self) -> None:
        self._is_stopped = True
        self._may_run.release()
        self._thread.join()
