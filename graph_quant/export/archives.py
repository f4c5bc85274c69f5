"""TorchScript and .pt2 files, which are zip archives."""

import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import torch

from graph_quant._support import compat
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.quiet import quietly
from graph_quant.export.lowering import to_program, to_torchscript
from graph_quant.export.script import skip_warm_up
from graph_quant.export.streams import File, is_path, name_of
from graph_quant.record import Summary, attach_summary, has_summary, summary
from graph_quant.state.graph import refuse_other_schemes

PROGRAM = "exported program"
_METADATA = "graph_quant.json"
_ZIP_MAGIC = b"PK\x03\x04"


def serializer(module: Any, as_program: bool, portable: bool) -> Callable[[Any], None]:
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


@dataclass
class Contents:
    kind: str
    # None for a file that `torch.jit.save` or `torch.export.save` wrote.
    summary: Summary | None


def examine_archive(stream: IO[bytes], name: str) -> Contents:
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
        return Contents(
            PROGRAM if is_program else "TorchScript",
            Summary.from_json(archive.read(metadata)) if metadata else None,
        )


def _load_program(stream: IO[bytes]) -> Any:
    with quietly():
        return torch.export.load(stream).module()


def load_archive(file: File, stream: IO[bytes]) -> Any:
    name = name_of(file)
    contents = examine_archive(stream, name)
    stream.seek(0)
    try:
        if contents.kind == PROGRAM:
            module = _load_program(stream)
        else:
            # From a path, torch does not hold a second copy of the file.
            module = compat.jit_load(name if is_path(file) else stream)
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
        refuse_other_schemes(module)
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
