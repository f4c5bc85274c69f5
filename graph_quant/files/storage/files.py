"""Replaces one file in one step, through a hidden scratch folder beside it."""

import contextlib
import errno
import os
import re
import secrets
import shutil
import signal
import socket
import stat
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from graph_quant.files.storage.system import has_ended, is_held_open, lock_file

_LOCK = ".graph_quant_lock"
_SUFFIX = ".partial"
_OWNER = re.compile(r"\.graph_quant\.(?P<host>\d+)\.(?P<process>\d+)\.")
# After so long, a save whose process cannot be looked up is taken to have been killed.
_LONGEST_SAVE_SECONDS = 24 * 3600
_STOPPING_SIGNALS = [
    getattr(signal, x) for x in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, x)
]
# What a mount answers to a call that it does not have, or to an owner that it cannot map.
_UNSUPPORTED = {
    errno.EACCES,
    errno.EINVAL,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.EPERM,
}


def locked(folder: Path, *, wait: bool = True) -> contextlib.AbstractContextManager[bool]:
    """Locks a folder against other saves. Yields False if another has the lock and `wait` is off.

    It locks a file, since NFS keeps a folder's own lock within one host.
    """
    return lock_file(folder / _LOCK, wait=wait)


@contextlib.contextmanager
def _unwinding_on_signal() -> Iterator[None]:
    """Runs the stack's clean-ups before SIGTERM, SIGHUP or Ctrl+Break ends the process.

    A handler of the program's own is left alone.
    """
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


def _this_host() -> str:
    return str(zlib.crc32(socket.gethostname().encode()))


def _is_abandoned(folder: Path) -> bool:
    owner = _OWNER.match(folder.name)
    if owner and owner["host"] == _this_host() and has_ended(int(owner["process"])):
        return True
    return time.time() - folder.stat().st_mtime > _LONGEST_SAVE_SECONDS


def remove_abandoned(parent: Path) -> None:
    """Removes the scratch folders that killed saves have left directly below `parent`."""
    for folder in parent.glob(f"*.graph_quant.*{_SUFFIX}"):
        # Another save may be removing it too.
        with contextlib.suppress(OSError):
            if not _is_abandoned(folder):
                continue
            # Containers may share a host's name, and not see each other's processes.
            with locked(folder, wait=False) as is_unused:
                if not is_unused:
                    continue
            shutil.rmtree(folder, ignore_errors=True)


def _new_scratch_name(parent: Path) -> Path:
    return parent / f".graph_quant.{_this_host()}.{os.getpid()}.{secrets.token_hex(4)}{_SUFFIX}"


def discard(folder: Path) -> None:
    """Removes a folder. Windows cannot remove a mapped file, which then waits for a later save."""
    shutil.rmtree(folder, ignore_errors=True)
    if not folder.exists():
        return
    leftovers = _new_scratch_name(folder.parent)
    leftovers.mkdir()
    for number, name in enumerate(files_in(folder)):
        (folder / name).rename(leftovers / str(number))
    shutil.rmtree(folder)


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yields an empty folder below `parent`, which can be renamed into place."""
    remove_abandoned(parent)
    private = _new_scratch_name(parent)
    with _unwinding_on_signal():
        try:
            # On Windows, what is made in a private folder stays private after it has moved.
            private.mkdir(0o777 if sys.platform == "win32" else 0o700)
            with locked(private):
                # Unlike its parent, it has the permissions of any new folder.
                (private / "new").mkdir()
                yield private / "new"
        finally:
            shutil.rmtree(private, ignore_errors=True)


def files_in(folder: Path) -> list[str]:
    """Returns the relative paths of all the files below a folder, with forward slashes."""
    return sorted(x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file())


@contextlib.contextmanager
def _where_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def real_path(path: Path) -> Path:
    """Follows links, and raises an OSError for a loop of them."""
    with contextlib.suppress(FileNotFoundError):
        path.stat()
    return Path(os.path.realpath(path))


def check_may_replace(path: Path) -> None:
    """Refuses a file that is read-only or in use. Root may write to any, so the mode counts too."""
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(
            errno.EACCES, f"{path.name} is read-only; make it writable or name another"
        )
    if path.is_file() and is_held_open(path):
        raise PermissionError(
            errno.EACCES,
            f"{path.name} is in use, and Windows cannot replace it; end the program or delete the "
            "model that has it open, or name another",
        )


def prepare_to_replace(new: Path, target: Path) -> None:
    """Flushes `new` to disk, and gives it the owner and mode of the file that it is to replace."""
    check_may_replace(target)
    # Windows flushes only through a handle that can write.
    with new.open("r+b") as stream, _where_supported():
        os.fsync(stream.fileno())
    # safetensors makes its files private, whatever the umask is.
    mode = new.parent.stat().st_mode & 0o666
    if target.exists():
        old = target.stat()
        mode = stat.S_IMODE(old.st_mode)
        # Only root may give a file away; a member may still keep its group.
        for owner in ((-1, old.st_gid), (old.st_uid, -1)) if hasattr(os, "chown") else ():
            with _where_supported():
                os.chown(new, *owner)
    with _where_supported():
        new.chmod(mode)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which then replaces `path` or what it links to."""
    target = real_path(path)
    check_may_replace(target)
    with scratch_folder(target.parent) as scratch:
        new = scratch / target.name
        yield new
        prepare_to_replace(new, target)
        new.replace(target)
