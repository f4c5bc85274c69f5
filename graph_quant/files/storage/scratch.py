"""Hidden folders that a save writes into first, and that outlive it only after a SIGKILL."""

import contextlib
import glob
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_SUFFIX = ".partial"
_LONGEST_STEM = 40
_STOPPING_SIGNALS = [getattr(signal, x) for x in ("SIGTERM", "SIGHUP") if hasattr(signal, x)]


@contextlib.contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[bool]:
    """Gives whether it has the lock. Windows and some network file systems have none."""
    with contextlib.ExitStack() as stack:
        has_lock = False
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                handle = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, handle)
                fcntl.flock(handle, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
                # A child that was forked meanwhile would keep it otherwise.
                stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)
                has_lock = True
        yield has_lock


@contextlib.contextmanager
def _unwinding_before_a_signal_ends_us() -> Iterator[None]:
    """The process still dies of the signal. A handler of the program's own is left alone."""
    received: list[int] = []

    def unwind(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) == 1:
            raise SystemExit(128 + number)

    numbers = []
    if threading.current_thread() is threading.main_thread():
        numbers = [x for x in _STOPPING_SIGNALS if signal.getsignal(x) == signal.SIG_DFL]
    try:
        for number in numbers:
            signal.signal(number, unwind)
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def _remove_abandoned(parent: Path, prefix: str) -> None:
    """A running save holds its folder's lock, and takes it before it writes there."""
    for folder in parent.glob(f"{glob.escape(prefix)}*{_SUFFIX}"):
        if folder.is_dir() and any(folder.glob("*")):
            with locked(folder, wait=False) as is_abandoned:
                if is_abandoned:
                    shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def scratch_folder(parent: Path, name: str) -> Iterator[Path]:
    """An empty folder below `parent`, for a save of `name`. It can be renamed into place."""
    prefix = f".{name[:_LONGEST_STEM]}.graph_quant."
    _remove_abandoned(parent, prefix)
    with (
        _unwinding_before_a_signal_ends_us(),
        tempfile.TemporaryDirectory(_SUFFIX, prefix, parent) as private,
        locked(Path(private)),
    ):
        # Unlike its parent, it has the permissions of any new folder.
        folder = Path(private, "new")
        folder.mkdir()
        yield folder


def files_in(folder: Path) -> list[str]:
    """Their paths from the folder, with forward slashes."""
    return sorted(x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file())
