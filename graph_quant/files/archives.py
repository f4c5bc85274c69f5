"""Writes, checks and loads TorchScript and .pt2 files, which are zip archives."""

import functools
import io
import sys
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any

import torch
from torch import fx, nn

from graph_quant._support.compat import torch_script
from graph_quant._support.errors import GraphQuantError, first_line, is_out_of_memory
from graph_quant._support.quiet import quietly
from graph_quant._support.tensors import storage_of
from graph_quant.files.exported import export_graph, module_of
from graph_quant.files.lowering import check_lowered, lowerable, to_torchscript, with_known_shapes
from graph_quant.files.screening import screen_archive
from graph_quant.files.streams import File, is_path, is_utf8, name_of, opened, suffix_of
from graph_quant.quantized_graph.script import finish_script, fix_schemes
from graph_quant.record import ARCHIVE_RECORD, Summary, attach_summary, has_summary, summary

ZIP_MAGIC = b"PK\x03\x04"
_PROGRAM = "exported program"
# Where torch's serializer puts a module's pickles.
_PICKLES = ".data/ts_code/0/"
# Among a zip entry's attributes.
_FOLDER = 0x10


def _write_script(module: torch.jit.ScriptModule, stream: IO[bytes]) -> None:
    """Writes a TorchScript archive, a tensor at a time.

    Torch's own writer holds two more copies of the file, and puts its source files' paths in it.
    """
    tensors = [x for x in (*module.parameters(), *module.buffers()) if x.layout == torch.strided]
    rest = io.BytesIO()
    storages = torch_script.serialize_code(module, [x.untyped_storage() for x in tensors], rest)
    with zipfile.ZipFile(rest) as archive:
        serialized = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    writer = torch_script.archive_writer(stream)
    for name, storage in storages.items():
        writer.write_record(f"data/{name}", storage, storage.nbytes())
    records = {f"extra/{ARCHIVE_RECORD}": summary(module).to_json().encode()}
    # Under a lower version, the loader would give some ops their older meanings.
    records[".data/version"] = f"{torch_script.newest_operator_version()}\n".encode()
    for name, data in serialized.items():
        if name.endswith(".storage"):
            # A tensor attribute or a constant in the code. Each pickle has its own folder.
            key = name.removeprefix(".data/")
            for pickle in ("data", "constants"):
                if key.encode() in serialized[f"{_PICKLES}{pickle}.pkl"]:
                    records[f"{pickle}/{key}"] = data
        elif name.startswith(("code/", _PICKLES)) and not name.endswith(".debug_pkl"):
            records[name.removeprefix(_PICKLES)] = data
    for name, data in records.items():
        writer.write_record(name, data, len(data))
    writer.write_end_of_file()


def _write_program(
    program: torch.export.ExportedProgram, record: Summary, stream: IO[bytes]
) -> None:
    """Writes a program without its stack traces, which name the folders of this machine."""
    graphs = (part.graph for part in program.graph_module.modules() if hasattr(part, "graph"))
    traces = {node: node.meta.pop("stack_trace", None) for graph in graphs for node in graph.nodes}
    try:
        with quietly():
            torch.export.save(program, stream, extra_files={ARCHIVE_RECORD: record.to_json()})
    finally:
        for node, trace in traces.items():
            if trace:
                node.meta["stack_trace"] = trace


def serializer(module: Any, *, as_program: bool, portable: bool) -> Callable[[IO[bytes]], None]:
    """Lowers and checks a module, and returns a function that writes its archive to a stream."""
    if isinstance(module, torch.export.ExportedProgram):
        if portable:
            raise GraphQuantError("pass portable=True with the quantized module, not its export")
        return functools.partial(_write_program, module, Summary())
    module = lowerable(module, portable=portable, for_torchscript=not as_program)
    if as_program:
        program = export_graph(with_known_shapes(module, "a .pt2 file"))
        check_lowered(module, module_of(program, summary(module)), _PROGRAM)
        return functools.partial(_write_program, program, summary(module))
    scripted = to_torchscript(module)
    if isinstance(module, fx.GraphModule):
        check_lowered(module, scripted, "TorchScript")
    return functools.partial(_write_script, scripted)


class _OtherKind(GraphQuantError):
    """The error for a file that is neither TorchScript nor an exported program."""


@dataclass
class Contents:
    kind: str
    # None for a file that `torch.jit.save` or `torch.export.save` wrote.
    summary: Summary | None
    # The CRC-32 of each entry of an archive.
    checksums: frozenset[int] = frozenset()
    # In a folder: the settings and tokenizer files that are no longer as we wrote them.
    changed_files: list[str] = field(default_factory=list)
    # In a folder: the kind of its program, or why the runtime refuses that.
    program: str | None = None


def examine_archive(stream: IO[bytes], name: str) -> Contents:
    """Checks the whole archive, since torch reads one without looking at its checksums."""
    start = stream.read(len(ZIP_MAGIC))
    if not start:
        raise GraphQuantError(f"{name} is empty; save the model again")
    if not ZIP_MAGIC.startswith(start):
        raise _OtherKind(f"{name} is not a graph-quant file: it is not even a zip archive")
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
        # Torch reads nothing from an entry that is marked as a folder, and no checksum covers that.
        if any(entry.external_attr & _FOLDER and entry.file_size for entry in archive.infolist()):
            raise truncated
        if damaged:
            raise GraphQuantError(
                f"{name} is damaged: the checksum of {damaged} is wrong; copy or save it again"
            )
        is_program = "archive_format" in entries
        if not is_program and "constants.pkl" not in entries:
            raise _OtherKind(
                f"{name} is not a graph-quant file: it is a torch.save checkpoint or another "
                "kind of archive; write one with graph_quant.save"
            )
        metadata = entries.get(f"extra/{ARCHIVE_RECORD}")
        return Contents(
            _PROGRAM if is_program else "TorchScript",
            Summary.from_json(archive.read(metadata)) if metadata else None,
            frozenset(entry.CRC for entry in archive.infolist()),
        )


def _check_loaded(module: Any, contents: Contents, name: str) -> None:
    """Checks the tensors as loaded, since torch and Python may read a damaged zip differently."""
    tensors = (*module.named_parameters(), *module.named_buffers())
    plain = {
        storage_of(x): (key, x) for key, x in tensors if x.layout == torch.strided and x.numel()
    }
    for key, tensor in plain.values():
        data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
        if zlib.crc32(data.numpy().data) not in contents.checksums:
            raise GraphQuantError(
                f"{name} is damaged: {key} is not as saved; copy or save it again"
            )


def _check_suffix(file: File, contents: Contents) -> None:
    suffix = suffix_of(file)
    if suffix == ".pt2" and contents.kind != _PROGRAM:
        raise GraphQuantError(f"{name_of(file)} holds TorchScript; give it the ending .pt")
    # `save` writes the user's own ExportedProgram under any name, with a record of no layers.
    is_own_export = contents.summary is not None and not contents.summary.layers
    if suffix == ".pt" and contents.kind == _PROGRAM and not is_own_export:
        raise GraphQuantError(f"{name_of(file)} holds an {_PROGRAM}; give it the ending .pt2")


def load_archive(file: File, stream: IO[bytes], *, trust_code: bool) -> nn.Module:
    name = name_of(file)
    contents = examine_archive(stream, name)
    _check_suffix(file, contents)
    if not trust_code:
        screen_archive(stream, name, is_program=contents.kind == _PROGRAM)
    stream.seek(0)
    module: Any
    try:
        if contents.kind == _PROGRAM:
            with quietly():
                module = module_of(torch.export.load(stream), contents.summary)
        else:
            # From a path, torch does not hold a second copy of the file.
            # On Windows, torch reads a name in the system's code page.
            can_open = name.isascii() if sys.platform == "win32" else is_utf8(name)
            module = torch_script.jit_load(name if is_path(file) and can_open else stream)
    except Exception as error:
        if isinstance(error, GraphQuantError) or is_out_of_memory(error):
            raise
        raise GraphQuantError(
            f"torch {torch.__version__} cannot load {name}, which is damaged or needs "
            f"something that is not installed: {first_line(error)}"
        ) from error
    _check_loaded(module, contents, name)
    if isinstance(module, torch.jit.ScriptModule):
        is_ours = has_summary(module)
        finish_script(module)
    else:
        is_ours = any(str(node.target).startswith("graph_quant.") for node in module.graph.nodes)
        if contents.summary:
            attach_summary(module, contents.summary)
        fix_schemes(module)
    if not (is_ours or contents.summary):
        raise GraphQuantError(
            f"{name} is not a graph-quant file: it holds a model that graph-quant did not "
            "quantize; load it with torch itself"
        )
    return module


def load_float_script(file: File, *, trust_code: bool) -> torch.jit.ScriptModule:
    name = name_of(file)
    advice = "a model in a file must be TorchScript, as torch.jit.save writes it"
    with opened(file) as stream:
        try:
            contents = examine_archive(stream, name)
        except _OtherKind:
            raise GraphQuantError(f"{name} holds no TorchScript; {advice}") from None
        if contents.summary:
            raise GraphQuantError(f"{name} is quantized already; start from the float model")
        if contents.kind == _PROGRAM:
            raise GraphQuantError(f"{name} is an exported program; open it with torch.export.load")
        if not trust_code:
            screen_archive(stream, name, is_program=False)
        stream.seek(0)
        try:
            return torch_script.jit_load(stream)
        except RuntimeError as error:
            raise GraphQuantError(f"torch cannot load {name}: {first_line(error)}") from error


def load_float_program(file: File, *, trust_code: bool) -> torch.export.ExportedProgram:
    name = name_of(file)
    with opened(file) as stream:
        if not trust_code:
            try:
                examine_archive(stream, name)
            except _OtherKind:
                raise GraphQuantError(
                    f"{name} is not a program as today's torch.export.save writes it; export it "
                    "again, or if you trust its author, pass --trust-code"
                ) from None
            screen_archive(stream, name, is_program=True)
        stream.seek(0)
        try:
            with quietly():
                return torch.export.load(stream)
        except Exception as error:
            raise GraphQuantError(
                f"{name} is not a program that torch.export.load can read: {first_line(error)}"
            ) from error
