"""Paths and file objects: opening them, and writing to them."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from graph_quant._support.errors import GraphQuantError
from graph_quant.files.storage.files import replacing

File = str | os.PathLike[str] | IO[bytes]


def is_path(file: object) -> bool:
    return isinstance(file, str | os.PathLike)


def name_of(file: File) -> str:
    name = file if is_path(file) else getattr(file, "name", None)
    return os.fsdecode(name) if isinstance(name, str | os.PathLike) else "the file"


def suffix_of(file: File) -> str:
    """Returns the name's suffix in lower case. Unlike in pathlib, `.pt2` alone has one."""
    _, dot, ending = os.path.basename(name_of(file)).lower().rpartition(".")
    return dot and dot + ending


def check_file(file: object, method: str) -> None:
    if isinstance(file, io.TextIOBase) or not (is_path(file) or hasattr(file, method)):
        raise GraphQuantError(f"expected a path or a binary file object, not {type(file).__name__}")


class _Sink(io.RawIOBase):
    """A stream that defers a write error, since torch's writer aborts the process on a second."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.error: BaseException | None = None

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        """Does nothing, since export only rewinds a stream that it has finished."""
        return 0

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while self.error is None and len(rest):
                written = self._stream.write(rest)
                rest = rest[len(rest) if written is None else written :]
        except BaseException as error:
            self.error = error
        return size


def _write(stream: IO[bytes], serialize: Callable[[Any], object]) -> None:
    sink = _Sink(stream)
    serialize(sink)
    if sink.error:
        raise sink.error


def is_replaceable(file: File) -> bool:
    """Whether it is the path of a regular or missing file, and not a device or a pipe."""
    name = name_of(file)
    return is_path(file) and (os.path.isfile(name) or not os.path.exists(name))


def write_atomically(file: File, serialize: Callable[[Any], object]) -> None:
    if not isinstance(file, str | os.PathLike):
        return _write(file, serialize)
    destination = replacing(Path(file)) if is_replaceable(file) else contextlib.nullcontext(file)
    with destination as path, open(path, "wb") as stream:
        _write(stream, serialize)


@contextlib.contextmanager
def opened(file: File) -> Iterator[IO[bytes]]:
    """Yields a seekable stream whose position 0 is the start of the contents."""
    check_file(file, "read")
    try:
        if isinstance(file, str | os.PathLike):
            with open(file, "rb") as stream:
                yield stream
        else:
            is_whole = hasattr(file, "seekable") and file.seekable() and file.tell() == 0
            yield file if is_whole else io.BytesIO(file.read())
    except OSError as error:
        raise GraphQuantError(f"cannot read {name_of(file)}: {error.strerror or error}") from error


def is_utf8(name: str) -> bool:
    """Whether the name is valid UTF-8, which libraries that open a file themselves need."""
    return name == name.encode(errors="replace").decode()
