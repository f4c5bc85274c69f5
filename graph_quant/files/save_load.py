"""Saves and loads quantized models. docs/format.md describes the files."""

import os
from pathlib import Path
from typing import IO, Any

from torch import nn

from graph_quant._support.errors import GraphQuantError, naming_lack_of_memory, naming_write_errors
from graph_quant.files import archives, programs, tensor_files
from graph_quant.files.onnx import files as onnx_files
from graph_quant.files.skeleton import fill_skeleton, tensors_of
from graph_quant.files.storage.ownership import check_file_is_replaceable
from graph_quant.files.streams import (
    File,
    check_file,
    is_path,
    name_of,
    opened,
    suffix_of,
    write_atomically,
)
from graph_quant_runtime.program import SavedProgram


@naming_lack_of_memory("save the model")
def save(module: Any, file: File, *, portable: bool = False) -> None:
    """Saves a quantized module as TorchScript, or in the format that the name's ending asks for.

    Those are a program for the runtime (.gq), an exported program (.pt2), ONNX (.onnx) and the
    tensors alone (.safetensors). An earlier result at that path is replaced in one step, so a
    failure leaves it whole. A file from elsewhere is refused.
    """
    check_file(file, "write")
    name, suffix = name_of(file), suffix_of(file)
    with naming_write_errors(name):
        if is_path(file):
            check_file_is_replaceable(Path(name))
        if suffix == ".onnx":
            onnx_files.save(module, file)
        elif suffix == ".gq" and portable:
            raise GraphQuantError("a .gq file runs on our kernels, so it has no portable form")
        elif suffix == ".gq":
            programs.save(module, file)
        elif suffix != ".safetensors":
            serialize = archives.serializer(module, as_program=suffix == ".pt2", portable=portable)
            write_atomically(file, serialize)
        elif portable:
            raise GraphQuantError("a .safetensors file holds no ops, so it has no portable form")
        else:
            tensor_files.write(file, *tensors_of(module))


def _holds_tensors(file: File, stream: IO[bytes]) -> bool:
    """Whether it is a safetensors file: by its suffix if that is ours, else by its first bytes."""
    name, suffix = name_of(file), suffix_of(file)
    start = stream.read(tensor_files.START_BYTES)
    stream.seek(0)
    if not start:
        raise GraphQuantError(f"{name} is empty; save the model again")
    if suffix == ".safetensors" and start.startswith(archives.ZIP_MAGIC):
        raise GraphQuantError(
            f"{name} is no safetensors file but a zip archive, which can hold code; if you know "
            "it to be a .pt or .pt2 file, give it that ending"
        )
    if suffix in (".pt", ".pt2") and tensor_files.has_safetensors_header(start):
        raise GraphQuantError(f"{name} is a safetensors file; give it the ending .safetensors")
    return suffix == ".safetensors" or tensor_files.has_safetensors_header(start)


def examine(file: File) -> archives.Contents:
    """Checks a file and reads its record, and runs none of its code."""
    if is_path(file) and os.path.isdir(name_of(file)):
        record, changed = tensor_files.examine_folder(Path(name_of(file)))
        program = programs.describe_folder_program(Path(name_of(file)))
        return archives.Contents(
            "Hugging Face folder", record, changed_files=changed, program=program
        )
    if suffix_of(file) == ".gq":
        return archives.Contents("program", programs.record_of(SavedProgram(Path(name_of(file)))))
    with opened(file) as stream:
        if suffix_of(file) == ".onnx":
            return archives.Contents("ONNX", onnx_files.read_record(stream))
        if _holds_tensors(file, stream):
            _, record = tensor_files.read(file, stream, keep=False)
            return archives.Contents("safetensors", record)
        return archives.examine_archive(stream, name_of(file))


@naming_lack_of_memory("load the model")
def load(file: File, *, model: nn.Module | None = None, trust_code: bool = False) -> Any:
    """Loads a saved model: a ScriptModule, or from a .pt2 file a GraphModule.

    Both kinds of file are code, and are screened before any of it runs. `trust_code=True` opens one
    that fails the screening.

    A .gq file holds no code, and gives a module that runs its program.

    A .safetensors file holds no code, and needs `model`: the float architecture, which may be on
    the meta device and stays unchanged. It gives the kind of module that was saved.
    """
    name = name_of(file)
    if suffix_of(file) == ".onnx":
        raise GraphQuantError(
            f"{name} is for ONNX Runtime; open it with onnxruntime.InferenceSession"
        )
    if suffix_of(file) == ".gq":
        if model is not None:
            raise GraphQuantError(f"{name} holds its own program; leave out model=")
        return programs.LoadedProgram(Path(name))
    with opened(file) as stream:
        if not _holds_tensors(file, stream):
            if model is not None:
                archives.examine_archive(stream, name)
                raise GraphQuantError(f"{name} holds its own code; leave out model=")
            return archives.load_archive(file, stream, trust_code=trust_code)
        contents = tensor_files.read(file, stream, keep=model is not None)
    if model is None:
        raise GraphQuantError(
            f"{name} holds tensors and no code; pass the float architecture as model=, "
            'which may be built under `with torch.device("meta"):`'
        )
    try:
        return fill_skeleton(model, *contents)
    except GraphQuantError as error:
        raise GraphQuantError(f"{name} does not load into this model: {error}") from error
