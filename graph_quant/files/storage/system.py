"""Locks on files and questions about processes, which Windows has other calls for."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


if sys.platform == "win32":
    import ctypes
    import msvcrt

    def _lock(path: Path, stack: contextlib.ExitStack, *, wait: bool) -> None:
        # Only after it is closed. The removal fails while another has the file open.
        stack.callback(_remove, path)
        handle = os.open(path, os.O_RDWR | os.O_CREAT)
        stack.callback(os.close, handle)
        while True:
            try:
                msvcrt.locking(handle, msvcrt.LK_NBLCK, 1)
                break
            except PermissionError as error:
                if not wait:
                    raise BlockingIOError from error
            # The call that waits gives up after ten seconds.
            time.sleep(0.05)
        stack.callback(msvcrt.locking, handle, msvcrt.LK_UNLCK, 1)

    def has_ended(process: int) -> bool:
        synchronize, no_such_process = 0x100000, 87
        kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        handle = kernel.OpenProcess(synchronize, False, process)
        if not handle:
            return ctypes.get_last_error() == no_such_process
        is_signalled = kernel.WaitForSingleObject(handle, 0) == 0
        kernel.CloseHandle(handle)
        return bool(is_signalled)

    def is_held_open(path: Path) -> bool:
        """Whether a program has a writable file open in a way that forbids replacing it."""
        try:
            path.open("r+b").close()
        except PermissionError:
            return True
        return False

else:
    import fcntl

    def _is_still_at(path: Path, handle: int) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(handle), path.stat())
        return False

    def _lock(path: Path, stack: contextlib.ExitStack, *, wait: bool) -> None:
        while True:
            handle = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            stack.callback(os.close, handle)
            fcntl.flock(handle, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A child that was forked meanwhile would keep it otherwise.
            stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)
            # The holder before this one removes the file as it leaves.
            if _is_still_at(path, handle):
                return
            stack.close()

    def has_ended(process: int) -> bool:
        try:
            os.kill(process, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError)
        return False

    def is_held_open(path: Path) -> bool:
        return False


@contextlib.contextmanager
def lock_file(path: Path, *, wait: bool) -> Iterator[bool]:
    """Creates, locks and then removes a file. Yields False if another has it and `wait` is off.

    Some network file systems have no locks, and the block then runs without one.
    """
    is_taken = False
    with contextlib.ExitStack() as stack:
        try:
            _lock(path, stack, wait=wait)
        except OSError as error:
            is_taken = isinstance(error, BlockingIOError)
        if not is_taken:
            stack.callback(_remove, path)
        yield not is_taken
