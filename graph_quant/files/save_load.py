"""Saves and loads quantized models. docs/format.md describes the files."""

import dataclasses
import functools
import os
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from graph_quant._support.compat import torch_modules
from graph_quant._support.copying import eval_copy, isolated
from graph_quant._support.errors import GraphQuantError, naming_lack_of_memory, naming_write_errors
from graph_quant._support.tensors import identity
from graph_quant._support.version import FORMAT_VERSION, __version__
from graph_quant.capture import as_module, inference_copy, recapture
from graph_quant.config import Config
from graph_quant.eager.adoption import adopt_states
from graph_quant.eager.convert import ready
from graph_quant.eager.libraries import connect_libraries
from graph_quant.eager.matrices import Matrix
from graph_quant.eager.plan import joined
from graph_quant.eager.summary import current_summary
from graph_quant.files import archives, tensor_files
from graph_quant.files.onnx import files as onnx_files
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
from graph_quant.files.tensor_files import examine_folder
from graph_quant.graph.editing import graphs_of
from graph_quant.passes.pipeline import (
    prepare,
)
from graph_quant.quant.state import StateReader
from graph_quant.quantized_graph.float_graph import keeps_float_graph
from graph_quant.quantized_graph.module import HAS_KEYS, finished
from graph_quant.quantized_graph.rebuilding import Format2, Rebuilt
from graph_quant.quantized_graph.state_keys import source_entries
from graph_quant.record import Summary, attach_summary, has_summary, own_summary


def _held(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each tensor's name, the dict that holds it, and its key there."""
    for prefix, module in model.named_modules():
        if isinstance(module, Matrix):
            continue
        for holder in torch_modules.tensor_holders(module):
            for key in [key for key, value in holder.items() if isinstance(value, Tensor)]:
                yield joined(prefix, key), holder, key


def tensors_of(module: nn.Module) -> tuple[dict[str, Tensor], Summary]:
    """The state, and what a state leaves out but a skeleton on the meta device lacks too."""
    is_lowered = isinstance(module, torch.jit.ScriptModule) or hasattr(module, "range_constraints")
    if not isinstance(module, nn.Module) or is_lowered or not has_summary(module):
        raise GraphQuantError(
            "a .safetensors file needs the module that quantize, calibrate or quantize_dynamic "
            f"returned, not a {type(module).__name__}"
        )
    record = current_summary(module)
    record.format_version, record.library_version = FORMAT_VERSION, __version__
    graphs = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
    if record.example is None and any(vars(part).keys() & {HAS_KEYS} for part in graphs):
        raise GraphQuantError(
            "a graph that was built pass by pass, or put inside another module, cannot be built "
            "again from its float architecture; save it as TorchScript, or save its state_dict"
        )
    tensors = dict(module.state_dict())
    if record.example is not None:
        assert isinstance(module, fx.GraphModule)
        return tensors | source_entries(module, with_unlisted=True), record
    listed = {id(x) for x in module.parameters()}
    extras = {name: holder[key] for name, holder, key in _held(module)}
    buffers = dict(module.named_buffers(remove_duplicate=False))
    record.attributes = [k for k, x in extras.items() if id(x) not in listed and k not in buffers]
    return {k: x for k, x in extras.items() if id(x) not in listed} | tensors, record


def _make_room(model: nn.Module, tensors: dict[str, Tensor], record: Summary) -> None:
    """For the tensors that the model's calls have stored, where a new model has None or nothing."""
    modules = dict(model.named_modules())
    for name, tensor in tensors.items():
        path, _, key = name.rpartition(".")
        if (owner := modules.get(path)) is None:
            continue
        _, buffers, attributes = torch_modules.tensor_holders(owner)
        if key in buffers and buffers[key] is None:
            buffers[key] = tensor
        elif attributes.get(key) is None and (key in attributes or name in record.attributes):
            attributes[key] = tensor


def _fill_layers(model: nn.Module, tensors: dict[str, Tensor], record: Summary) -> nn.Module:
    model = isolated(model, functools.partial(eval_copy, model))
    _make_room(model, tensors, record)
    listed = model.state_dict().keys()
    for name, holder, key in _held(model):
        if name not in listed and name in tensors and not isinstance(holder[key], nn.Parameter):
            is_derived = any(x.startswith(f"{name}_") for x in listed)
            if not (is_derived and f"{name}.codes" in tensors):
                holder[key] = tensors.pop(name)
    attach_summary(model, record)
    adopt_states(model)
    model.load_state_dict(tensors, assign=True)
    attach_summary(model, record)
    parameters: dict[Hashable, Tensor] = {}
    for name, holder, key in _held(model):
        if holder[key].is_meta:
            raise GraphQuantError(f"it lacks {name}, which is still on the meta device")
        # Assigning gives each name of a tied parameter one of its own.
        if isinstance(holder[key], nn.Parameter):
            holder[key] = parameters.setdefault(identity(holder[key]), holder[key])
    ready(model)
    return connect_libraries(model)


def _zeros_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Pages that are never written take no memory."""
    data = torch.from_numpy(np.zeros(max(tensor.numel() * dtype.itemsize, 16), np.uint8))
    return data[: tensor.numel() * dtype.itemsize].view(dtype).view(tensor.shape)


def _stored_dtype(name: str, tensors: dict[str, Tensor]) -> torch.dtype | None:
    found = StateReader(tensors).dtype_of(name)
    return found if found and found.is_floating_point else None


def _fill_graph(model: nn.Module, tensors: dict[str, Tensor], record: Summary) -> nn.Module:
    """The model's code gives the graph again. No value of the skeleton's reaches the result."""
    model, blanks = isolated(model, functools.partial(inference_copy, model)), {}
    held = list(_held(model))
    stored = {name: _stored_dtype(name, tensors) for name, _, _ in held}
    casts = {
        holder[key].dtype: stored[name]
        for name, holder, key in held
        if stored[name] and isinstance(holder[key], nn.Parameter)
    }
    originals = [holder[key] for _, holder, key in held]
    for (name, holder, key), old in zip(held, originals, strict=True):
        if identity(old) not in blanks:
            blank = _zeros_like(old, stored[name] or casts.get(old.dtype) or old.dtype)
            if (given := tensors.get(name)) is not None and given.shape == old.shape:
                blank = given.clone() if record.capture and record.capture["has_state"] else given
            is_parameter = isinstance(old, nn.Parameter)
            blanks[identity(old)] = nn.Parameter(blank, False) if is_parameter else blank
        holder[key] = blanks[identity(old)]
    for module in model.modules():
        torch_modules.refresh_flat_weights(module)
    graph = prepare(recapture(model, record), Config(**record.config or {}))
    built = own_summary(graph)
    built.config, built.source, built.labels = record.config, record.source, record.labels
    attach_summary(graph, built)
    finished(graph).load_state_dict(tensors, assign=True)
    if not keeps_float_graph(graph):
        # The state is all in float, so loading it has run no fusion.
        Rebuilt(graph, [Format2(StateReader(tensors))] * len(graphs_of(graph)), True).commit()
    reasons = {layer.name: layer.reason for layer in record.left_in_float}
    built = own_summary(graph)
    built.layers = [
        dataclasses.replace(layer, reason=reasons.get(layer.name, layer.reason))
        if layer.reason
        else layer
        for layer in built.layers
    ]
    attach_summary(graph, built)
    return graph


def fill_skeleton(model: nn.Module, tensors: dict[str, Tensor], record: Summary) -> nn.Module:
    if isinstance(model, torch.jit.ScriptModule) and record.example is not None:
        model = as_module(model)
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise GraphQuantError(f"model must be the float nn.Module, not {type(model).__name__}")
    with torch.device("cpu"):
        return (_fill_layers if record.example is None else _fill_graph)(model, tensors, record)


@naming_lack_of_memory("save the model")
def save(module: Any, file: File, *, portable: bool = False) -> None:
    """Writes TorchScript; by the name's ending, an exported program (.pt2), ONNX (.onnx) or the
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
        elif suffix != ".safetensors":
            write_atomically(file, archives.serializer(module, suffix == ".pt2", portable))
        elif portable:
            raise GraphQuantError("a .safetensors file holds no ops, so it has no portable form")
        else:
            tensor_files.write(file, *tensors_of(module))


def _holds_tensors(file: File, stream: IO[bytes]) -> bool:
    """The suffix decides. Only without one of ours do the first bytes."""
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
    if suffix in (".pt", ".pt2") and tensor_files.is_start_of_one(start):
        raise GraphQuantError(f"{name} is a safetensors file; give it the ending .safetensors")
    return suffix == ".safetensors" or tensor_files.is_start_of_one(start)


def examine(file: File) -> archives.Contents:
    """Checks a file and reads its record, and runs none of its code."""
    if is_path(file) and os.path.isdir(name_of(file)):
        record, changed = examine_folder(Path(name_of(file)))
        return archives.Contents("Hugging Face folder", record, changed_files=changed)
    with opened(file) as stream:
        if suffix_of(file) == ".onnx":
            return archives.Contents("ONNX", onnx_files.read_record(stream))
        if _holds_tensors(file, stream):
            return archives.Contents("safetensors", tensor_files.read(file, stream, keep=False)[1])
        return archives.examine_archive(stream, name_of(file))


@naming_lack_of_memory("load the model")
def load(file: File, *, model: nn.Module | None = None, trust_code: bool = False) -> Any:
    """Returns a ScriptModule, or for a .pt2 file a GraphModule. Both kinds of file are code, and
    are screened before any of it runs. `trust_code=True` opens one that fails the screening.

    A .safetensors file holds no code, and needs `model`: the float architecture, which may be on
    the meta device and stays unchanged. It gives the kind of module that was saved.
    """
    name = name_of(file)
    if suffix_of(file) == ".onnx":
        raise GraphQuantError(
            f"{name} is for ONNX Runtime; open it with onnxruntime.InferenceSession"
        )
    with opened(file) as stream:
        if not _holds_tensors(file, stream):
            if model is not None:
                archives.examine_archive(stream, name)
                raise GraphQuantError(f"{name} holds its own code; leave out model=")
            return archives.load_archive(file, stream, trust_code)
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
