"""A model as tensors alone, and back: the tensors fill a skeleton, its float architecture."""

import functools
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn

from graph_quant._support.compat import torch_modules
from graph_quant._support.copying import eval_copy, isolated
from graph_quant._support.errors import GraphQuantError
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
from graph_quant.passes.pipeline import prepare
from graph_quant.quant.state import StateReader
from graph_quant.quantized_graph.float_graph import keeps_float_graph
from graph_quant.quantized_graph.loading import rebuild
from graph_quant.quantized_graph.module import HAS_KEYS, finished
from graph_quant.quantized_graph.state_keys import source_entries
from graph_quant.record import Summary, attach_summary, has_summary, own_summary


def _tensor_slots(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yields each tensor's name, the dict that holds it, and its key there."""
    for prefix, module in model.named_modules():
        if isinstance(module, Matrix):
            continue
        for holder in torch_modules.tensor_holders(module):
            for key in [key for key, value in holder.items() if isinstance(value, Tensor)]:
                yield joined(prefix, key), holder, key


def tensors_of(module: nn.Module) -> tuple[dict[str, Tensor], Summary]:
    """Returns the state, with the unlisted tensors that a meta skeleton lacks, and the record."""
    is_lowered = isinstance(module, torch.jit.ScriptModule) or hasattr(module, "range_constraints")
    if not isinstance(module, nn.Module) or is_lowered or not has_summary(module):
        raise GraphQuantError(
            "a .safetensors file needs the module that quantize, calibrate or quantize_dynamic "
            f"returned, not a {type(module).__name__}"
        )
    record = current_summary(module)
    record.format_version = FORMAT_VERSION
    record.library_version = __version__
    graphs = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
    if record.example is None and any(HAS_KEYS in vars(part) for part in graphs):
        raise GraphQuantError(
            "a graph that was built pass by pass, or put inside another module, cannot be built "
            "again from its float architecture; save it as TorchScript, or save its state_dict"
        )
    tensors = dict(module.state_dict())
    if record.example is not None:
        assert isinstance(module, fx.GraphModule)
        return tensors | source_entries(module, with_unlisted=True), record
    parameters = {id(x) for x in module.parameters()}
    held = {name: holder[key] for name, holder, key in _tensor_slots(module)}
    extras = {name: x for name, x in held.items() if id(x) not in parameters}
    buffers = dict(module.named_buffers(remove_duplicate=False))
    record.attributes = [name for name in extras if name not in buffers]
    return extras | tensors, record


def _add_stored_tensors(model: nn.Module, tensors: dict[str, Tensor], record: Summary) -> None:
    """Adds the tensors that the saved model's calls stored, where a new model has none."""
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
    _add_stored_tensors(model, tensors, record)
    listed = model.state_dict().keys()
    for name, holder, key in _tensor_slots(model):
        if name not in listed and name in tensors and not isinstance(holder[key], nn.Parameter):
            is_derived = any(x.startswith(f"{name}_") for x in listed)
            if not (is_derived and f"{name}.codes" in tensors):
                holder[key] = tensors.pop(name)
    attach_summary(model, record)
    adopt_states(model)
    model.load_state_dict(tensors, assign=True)
    attach_summary(model, record)
    parameters: dict[Hashable, Tensor] = {}
    for name, holder, key in _tensor_slots(model):
        if holder[key].is_meta:
            raise GraphQuantError(f"it lacks {name}, which is still on the meta device")
        # Assigning gives each name of a tied parameter one of its own.
        if isinstance(holder[key], nn.Parameter):
            holder[key] = parameters.setdefault(identity(holder[key]), holder[key])
    ready(model)
    return connect_libraries(model)


def _zeros_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns zeros from calloc, whose pages take no memory until they are written."""
    data = torch.from_numpy(np.zeros(max(tensor.numel() * dtype.itemsize, 16), np.uint8))
    return data[: tensor.numel() * dtype.itemsize].view(dtype).view(tensor.shape)


def _fill_blanks(model: nn.Module, tensors: dict[str, Tensor], record: Summary) -> None:
    """Replaces each tensor with the stored one, or else with zeros of the stored dtype."""
    entries = StateReader(tensors)
    slots = [(name, holder, key, holder[key]) for name, holder, key in _tensor_slots(model)]
    stored = {name: entries.dtype_of(name) for name, *_ in slots}
    dtypes = {name: dtype for name, dtype in stored.items() if dtype and dtype.is_floating_point}
    casts = {
        old.dtype: dtypes[name]
        for name, _, _, old in slots
        if name in dtypes and isinstance(old, nn.Parameter)
    }
    has_state = record.capture and record.capture["has_state"]
    blanks: dict[Hashable, Tensor] = {}
    for name, holder, key, old in slots:
        if identity(old) not in blanks:
            if name in tensors and tensors[name].shape == old.shape:
                blank = tensors[name].clone() if has_state else tensors[name]
            else:
                blank = _zeros_like(old, dtypes.get(name) or casts.get(old.dtype, old.dtype))
            if isinstance(old, nn.Parameter):
                blank = nn.Parameter(blank, requires_grad=False)
            blanks[identity(old)] = blank
        holder[key] = blanks[identity(old)]
    for module in model.modules():
        torch_modules.refresh_flat_weights(module)


def _fill_graph(model: nn.Module, tensors: dict[str, Tensor], record: Summary) -> nn.Module:
    """Captures the graph again and loads it. No value of the skeleton's reaches the result."""
    model = isolated(model, functools.partial(inference_copy, model))
    _fill_blanks(model, tensors, record)
    graph = prepare(recapture(model, record), Config(**record.config or {}))
    built = own_summary(graph)
    built.config, built.source, built.labels = record.config, record.source, record.labels
    attach_summary(graph, built)
    finished(graph).load_state_dict(tensors, assign=True)
    if not keeps_float_graph(graph):
        # The state is all in float, so loading it has run no fusion.
        rebuild(graph, StateReader(tensors), assign=True).commit()
    reasons = {layer.name: layer.reason for layer in record.left_in_float}
    built = own_summary(graph)
    for layer in built.layers:
        if layer.reason:
            layer.reason = reasons.get(layer.name, layer.reason)
    attach_summary(graph, built)
    return graph


def fill_skeleton(model: nn.Module, tensors: dict[str, Tensor], record: Summary) -> nn.Module:
    if isinstance(model, torch.jit.ScriptModule) and record.example is not None:
        model = as_module(model)
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise GraphQuantError(f"model must be the float nn.Module, not {type(model).__name__}")
    fill = _fill_layers if record.example is None else _fill_graph
    with torch.device("cpu"):
        return fill(model, tensors, record)
