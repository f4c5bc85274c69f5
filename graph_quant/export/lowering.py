"""Lowers a quantized module to TorchScript or to an exported program."""

import copy
from typing import Any

import torch
from torch import Tensor, fx, nn

from graph_quant._support import compat
from graph_quant._support.copying import copy_model
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant.capture import capture
from graph_quant.eager.convolution import QuantizedConvolution
from graph_quant.eager.summary import current_summary
from graph_quant.engine.compiled import is_compiled
from graph_quant.export.program import export_graph
from graph_quant.export.script import ready, script_graph
from graph_quant.graph.module import CapturedModule
from graph_quant.portable.eager import portable_copy
from graph_quant.portable.graph import make_portable
from graph_quant.record import METADATA, attach_summary, has_summary, own_summary, summary


def _with_guards(module: nn.Module) -> nn.Module:
    """A graph that the user exported keeps its guards outside its nodes, so it is captured anew."""
    if isinstance(module, CapturedModule) or not isinstance(module, fx.GraphModule):
        return module
    values = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    if not any(isinstance(value, Tensor) for value in values):
        return module
    leaves = [
        torch.ones([*map(compat.example_size, value.shape)], dtype=value.dtype)
        if isinstance(value, Tensor)
        else value
        for value in values
    ]
    return capture(module, *compat.unflatten_inputs(module, leaves))


def prepared(module: Any, portable: bool) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise GraphQuantError(f"expected a quantized module, not {type(module).__name__}")
    module = _with_guards(module)
    if is_compiled(module):
        compat.uncompile(module := copy_model(module))
    if not portable or summary(module).portable:
        return module
    if isinstance(module, torch.jit.ScriptModule):
        raise GraphQuantError(
            "a module that is already TorchScript cannot be made portable; "
            "pass portable=True with the quantized module that it came from"
        )
    if isinstance(module, fx.GraphModule):
        record = own_summary(module)
        is_ours = isinstance(module, CapturedModule)
        module = make_portable(copy.copy(module) if is_ours else copy.deepcopy(module))
    else:
        module = portable_copy(_for_scripting(module))
        record = own_summary(module)
    record.portable = True
    attach_summary(module, record)
    return module


def _for_scripting(model: nn.Module) -> nn.Module:
    """A copy with one record of its layers as they are now, and no parameter to train."""
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedConvolution) and compat.overrides_convolution(layer):
            raise GraphQuantError(
                f"TorchScript would ignore the patched _conv_forward of {name or 'the model'}; "
                "save the model as .safetensors, and patch it again after loading"
            )
    if not has_summary(model) or summary(model).portable:
        return model
    record, duplicate = current_summary(model), copy_model(model)
    for part in duplicate.modules():
        vars(part).pop(METADATA, None)
    attach_summary(duplicate, record)
    return duplicate.requires_grad_(False)


def to_torchscript(module: nn.Module, *, portable: bool = False) -> torch.jit.ScriptModule:
    """Compiles a quantized module. With `portable`, the result needs only stock torch."""
    module = prepared(module, portable)
    if isinstance(module, torch.jit.ScriptModule):
        return module
    if isinstance(module, fx.GraphModule):
        return ready(script_graph(module))
    module = _for_scripting(module)
    try:
        return ready(compat.jit_script(module))
    except Exception as error:
        raise GraphQuantError(
            f"TorchScript cannot compile this model's Python code ({first_line(error)}); "
            "use graph_quant.quantize, which lowers from one example call"
        ) from error


def to_program(module: Any, *, portable: bool = False) -> torch.export.ExportedProgram:
    module = prepared(module, portable)
    if not isinstance(module, CapturedModule):
        raise GraphQuantError(
            "a .pt2 file needs the module that quantize or calibrate returned, or an "
            "ExportedProgram; for a model from quantize_dynamic, export it with torch.export first"
        )
    return export_graph(module)
