"""Between the nodes of activation functions and the names that our ops give them."""

import math

from torch.fx import Node
from torch.fx.node import Argument

from graph_quant.graph.editing import Builder
from graph_quant.graph.nodes import arguments, aten, calls
from graph_quant.ops import stock_ops
from graph_quant.ops.activations import leaky_relu_name, slope_of

_WITHOUT_SETTINGS = {
    "relu": aten.relu.default,
    "silu": aten.silu.default,
    "quick_gelu": stock_ops.quick_gelu,
    "relu6": aten.relu6.default,
    "hardswish": aten.hardswish.default,
    "hardsigmoid": aten.hardsigmoid.default,
    "sigmoid": aten.sigmoid.default,
    "tanh": aten.tanh.default,
}
_NAMES = {op: name for name, op in _WITHOUT_SETTINGS.items()}


def activation_name(node: Argument) -> str | None:
    """None if the node is no activation that the kernels have."""
    if calls(node, aten.gelu.default):
        return "gelu_tanh" if arguments(node)["approximate"] == "tanh" else "gelu"
    if calls(node, aten.hardtanh.default):
        return "relu6" if [*arguments(node).values()][1:] == [0, 6] else None
    if calls(node, aten.leaky_relu.default):
        slope = arguments(node)["negative_slope"]
        is_number = isinstance(slope, int | float) and math.isfinite(slope)
        return leaky_relu_name(slope) if is_number else None
    return _NAMES[node.target] if calls(node, *_NAMES) else None


def stock_activation(builder: Builder, x: Node, name: str) -> Node:
    if name in ("gelu", "gelu_tanh"):
        return builder.call(aten.gelu.default, x, approximate="none" if name == "gelu" else "tanh")
    if (slope := slope_of(name)) is not None:
        return builder.call(aten.leaky_relu.default, x, slope)
    return builder.call(_WITHOUT_SETTINGS[name], x)
