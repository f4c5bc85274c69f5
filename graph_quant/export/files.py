"""Saves and loads quantized models. docs/format.md describes the files."""

import os
from pathlib import Path
from typing import Any

from torch import nn

from graph_quant._support.errors import GraphQuantError, naming_lack_of_memory
from graph_quant.export import archives, tensor_files
from graph_quant.export.skeletons import fill_skeleton, tensors_of
from graph_quant.export.streams import File, check_file, is_path, name_of, opened, write_atomically
from graph_quant.onnx import files as onnx_files


@naming_lack_of_memory("save the model")
def save(module: Any, file: File, *, portable: bool = False) -> None:
    """Writes TorchScript; by the name's ending, an exported program (.pt2), ONNX (.onnx) or the
    tensors alone (.safetensors). A path is replaced in one step, so a failure leaves an old
    file whole.
    """
    check_file(file, "write")
    name = name_of(file)
    try:
        if name.lower().endswith(".onnx"):
            onnx_files.save(module, file)
        elif not name.lower().endswith(".safetensors"):
            as_program = name.lower().endswith(".pt2")
            write_atomically(file, archives.serializer(module, as_program, portable))
        elif portable:
            raise GraphQuantError("a .safetensors file holds no ops, so it has no portable form")
        else:
            tensor_files.write(file, *tensors_of(module))
    except OSError as error:
        raise GraphQuantError(f"cannot write {name}: {error.strerror or error}") from error


def examine(file: File) -> archives.Contents:
    """Checks a file and reads its record, and runs none of its code."""
    if is_path(file) and os.path.isdir(name_of(file)):
        record = tensor_files.record_in_folder(Path(name_of(file)))
        return archives.Contents("Hugging Face folder", record)
    with opened(file) as stream:
        if name_of(file).lower().endswith(".onnx"):
            return archives.Contents("ONNX", onnx_files.read_record(stream))
        if tensor_files.is_tensor_file(stream, name_of(file)):
            return archives.Contents("safetensors", tensor_files.read(file, stream, keep=False)[1])
        return archives.examine_archive(stream, name_of(file))


@naming_lack_of_memory("load the model")
def load(file: File, *, model: nn.Module | None = None) -> Any:
    """Returns a ScriptModule, or for a .pt2 file a GraphModule. Both kinds of file are code: load
    only those from a source that you trust.

    A .safetensors file holds no code, and needs `model`: the float architecture, which may be on
    the meta device and stays unchanged. It gives the kind of module that was saved.
    """
    name = name_of(file)
    if name.lower().endswith(".onnx"):
        raise GraphQuantError(
            f"{name} is for ONNX Runtime; open it with onnxruntime.InferenceSession"
        )
    with opened(file) as stream:
        if not tensor_files.is_tensor_file(stream, name):
            if model is not None:
                archives.examine_archive(stream, name)
                raise GraphQuantError(f"{name} holds its own code; leave out model=")
            return archives.load_archive(file, stream)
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
