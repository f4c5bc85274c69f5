"""Exports a quantized graph as an ExportedProgram with dynamic shapes."""

import inspect
from typing import Any

import torch
from torch import Tensor, fx

from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.quiet import quietly
from graph_quant.capture.call import map_tensors
from graph_quant.capture.export import dynamic_sizes
from graph_quant.capture.signature import example_inputs
from graph_quant.graph.editing import spell_out
from graph_quant.graph.keywords import safe_keywords
from graph_quant.graph.module import with_own_state
from graph_quant.record import own_summary


def _with_plain_outputs(module: fx.GraphModule) -> fx.GraphModule:
    """The model's output classes may not exist where the file is loaded."""
    plain = with_own_state(module)
    for node in list(plain.graph.nodes):
        if isinstance(node.target, type):
            is_tuple = issubclass(node.target, tuple)
            spell_out(node, tuple(node.kwargs.values()) if is_tuple else node.kwargs)
    plain.recompile()
    return plain


def export_graph(module: fx.GraphModule) -> torch.export.ExportedProgram:
    example = own_summary(module).example
    assert example is not None
    args, kwargs = example_inputs(example)
    # A format-1 record may have them in another order than the signature, which export would swap.
    order, kwargs = inspect.signature(module.forward).parameters, safe_keywords(kwargs)
    kwargs = {name: kwargs[name] for name in order if name in kwargs}
    sizes: Any = torch.export.ShapesCollection()

    def mark_dynamic(tensor: Tensor, name: str) -> None:
        sizes[tensor] = dynamic_sizes(tensor)

    map_tensors((args, kwargs), mark_dynamic, "")
    try:
        with quietly(), torch.no_grad():
            program = torch.export.export(
                _with_plain_outputs(module), args, kwargs, dynamic_shapes=sizes, strict=False
            )
    except Exception as error:
        raise GraphQuantError(
            f"torch.export fails on this model ({first_line(error)}); save it as TorchScript, "
            "under a name that does not end in .pt2"
        ) from error
    return program
