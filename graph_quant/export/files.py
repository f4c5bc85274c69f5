"""Saves and loads quantized models. docs/format.md describes the files."""

import contextlib
import io
import os
import secrets
import stat
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch

from graph_quant._support import compat
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant.capture.export import quietly
from graph_quant.export.lowering import to_program, to_torchscript
from graph_quant.export.script import skip_warm_up
from graph_quant.record import Summary, attach_summary, has_summary, summary

File = str | os.PathLike[str] | IO[bytes]
_METADATA = "graph_quant.json"
_ZIP_MAGIC = b"PK\x03\x04"


def _is_path(file: Any) -> bool:
    return isinstance(file, str | os.PathLike)


def _name_of(file: File) -> str:
    name = file if _is_path(file) else getattr(file, "name", None)
    return os.fsdecode(name) if isinstance(name, str | os.PathLike) else "the file"


def _check_file(file: Any, method: str) -> None:
    if isinstance(file, io.TextIOBase) or not (_is_path(file) or hasattr(file, method)):
        raise GraphQuantError(f"expected a path or a binary file object, not {type(file).__name__}")


class _Sink(io.RawIOBase):
    """Holds back a write error, since torch's writer aborts the process on a second one."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self.error: BaseException | None = None

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        """Export only rewinds a stream that it has finished."""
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


def write_atomically(path: Path, serialize: Callable[[Any], object]) -> None:
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        # A device or a pipe must not be replaced; a folder fails here.
        with target.open("wb") as stream:
            return _write(stream, serialize)
    partial = target.with_name(f".{target.name[:40]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as stream:
            if target.exists():
                partial.chmod(stat.S_IMODE(target.stat().st_mode))
            _write(stream, serialize)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _serializer(module: Any, as_program: bool, portable: bool) -> Callable[[Any], None]:
    if isinstance(module, torch.export.ExportedProgram):
        if portable:
            raise GraphQuantError("pass portable=True with the quantized module, not its export")
        program, record = module, Summary()
    elif as_program:
        program, record = to_program(module, portable=portable), summary(module)
        record.portable |= portable
    else:
        scripted = to_torchscript(module, portable=portable)
        extra = {_METADATA: summary(scripted).to_json()}
        return lambda stream: compat.jit_save(scripted, stream, extra)

    def save_program(stream: Any) -> None:
        with quietly():
            torch.export.save(program, stream, extra_files={_METADATA: record.to_json()})

    return save_program


def save(module: Any, file: File, *, portable: bool = False) -> None:
    """Writes TorchScript, or an exported program if the name ends in .pt2.

    A path is replaced in one step, so a failure leaves an old file whole.
    """
    _check_file(file, "write")
    serialize = _serializer(module, _name_of(file).lower().endswith(".pt2"), portable)
    try:
        if isinstance(file, str | os.PathLike):
            write_atomically(Path(file), serialize)
        else:
            _write(file, serialize)
    except OSError as error:
        raise GraphQuantError(
            f"cannot write {_name_of(file)}: {error.strerror or error}"
        ) from error


@dataclass
class Contents:
    is_program: bool
    # None for a file that `torch.jit.save` or `torch.export.save` wrote.
    summary: Summary | None


@contextlib.contextmanager
def _opened(file: File) -> Iterator[IO[bytes]]:
    _check_file(file, "read")
    try:
        if isinstance(file, str | os.PathLike):
            with open(file, "rb") as stream:
                yield stream
        else:
            is_whole = hasattr(file, "seekable") and file.seekable() and file.tell() == 0
            yield file if is_whole else io.BytesIO(file.read())
    except OSError as error:
        raise GraphQuantError(f"cannot read {_name_of(file)}: {error.strerror or error}") from error


def _examine(stream: IO[bytes], name: str) -> Contents:
    """Checks the whole archive, since torch reads one without looking at its checksums."""
    start = stream.read(len(_ZIP_MAGIC))
    if not start:
        raise GraphQuantError(f"{name} is empty; save the model again")
    if not _ZIP_MAGIC.startswith(start):
        raise GraphQuantError(f"{name} is not a graph-quant file: it is not even a zip archive")
    truncated = GraphQuantError(f"{name} is truncated or damaged; copy or save it again")
    try:
        archive = zipfile.ZipFile(stream)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        raise truncated from None
    # A file that has lost its end may still hold a whole archive nested inside it.
    if all(entry.header_offset for entry in archive.infolist()):
        raise truncated
    with archive:
        entries = {entry.partition("/")[2]: entry for entry in archive.namelist()}
        try:
            damaged = archive.testzip()
        except (zlib.error, zipfile.BadZipFile, EOFError, RuntimeError, ValueError, OSError):
            damaged = "its contents"
        if damaged:
            raise GraphQuantError(
                f"{name} is damaged: the checksum of {damaged} is wrong; copy or save it again"
            )
        is_program = "archive_format" in entries
        if not is_program and "constants.pkl" not in entries:
            raise GraphQuantError(
                f"{name} is not a graph-quant file: it is a torch.save checkpoint or another "
                "kind of archive; write one with graph_quant.save"
            )
        metadata = entries.get(f"extra/{_METADATA}")
        return Contents(is_program, Summary.from_json(archive.read(metadata)) if metadata else None)


def examine(file: File) -> Contents:
    """Checks a file and reads its record, and runs none of its code."""
    with _opened(file) as stream:
        return _examine(stream, _name_of(file))


def _load_program(stream: IO[bytes]) -> Any:
    with quietly():
        return torch.export.load(stream).module()


def load(file: File) -> Any:
    """Returns a ScriptModule, or for a .pt2 file a GraphModule.

    A model file is code: load only files from a source that you trust.
    """
    name = _name_of(file)
    with _opened(file) as stream:
        contents = _examine(stream, name)
        stream.seek(0)
        try:
            if contents.is_program:
                module = _load_program(stream)
            else:
                # From a path, torch does not hold a second copy of the file.
                module = compat.jit_load(name if _is_path(file) else stream)
        except GraphQuantError:
            raise
        except Exception as error:
            raise GraphQuantError(
                f"torch {torch.__version__} cannot load {name}, which is damaged or needs "
                f"something that is not installed: {first_line(error)}"
            ) from error
    if isinstance(module, torch.jit.ScriptModule):
        is_ours = has_summary(module)
        skip_warm_up(module)
    else:
        is_ours = any(str(node.target).startswith("graph_quant.") for node in module.graph.nodes)
        if contents.summary:
            attach_summary(module, contents.summary)
    if not (is_ours or contents.summary):
        raise GraphQuantError(
            f"{name} is not a graph-quant file: it holds a model that graph-quant did not "
            "quantize; load it with torch itself"
        )
    return module
