"""Replaces one file in one step."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from graph_quant.files.storage.scratch import scratch_folder

# What a mount answers to a call that it does not have, or to an owner that it cannot map.
_UNSUPPORTED = {
    errno.EACCES,
    errno.EINVAL,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.EPERM,
}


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


def check_not_read_only(path: Path) -> None:
    """Root may write to anything, and so must be held to the file's own bits."""
    if path.exists() and not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(
            errno.EACCES, f"{path.name} is read-only; make it writable or name another"
        )


def prepare_to_replace(new: Path, target: Path) -> None:
    """Puts `new` on the disk, with the owner and mode of the file that it is to replace."""
    check_not_read_only(target)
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
    """Gives a path to write to, which then replaces `path` or what it links to."""
    target = real_path(path)
    check_not_read_only(target)
    with scratch_folder(target.parent) as scratch:
        new = scratch / target.name
        yield new
        prepare_to_replace(new, target)
        new.replace(target)
