"""Gives a graph that the user exported the guards and the example that a captured one has."""

import torch
from torch import Tensor, fx

from graph_quant._support.compat import torch_export, torch_shapes
from graph_quant.capture import capture
from graph_quant.graph.module import CapturedModule
from graph_quant.passes.guard_gradients import guard_gradients


def with_guards(module: fx.GraphModule) -> fx.GraphModule:
    """Export keeps its guards outside the nodes, so such a graph is captured anew. A traced graph
    knows no shapes, and is returned as it is."""
    values = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    if isinstance(module, CapturedModule) or not any(isinstance(x, Tensor) for x in values):
        return module
    leaves = [
        torch.ones([*map(torch_shapes.example_size, value.shape)], dtype=value.dtype)
        if isinstance(value, Tensor)
        else value
        for value in values
    ]
    captured = capture(module, *torch_export.unflatten_inputs(module, leaves))
    guard_gradients(captured)
    captured.recompile()
    return captured
