"""Joins quantized linears that read the same input into one op, which takes all their weights."""

from collections.abc import Hashable
from typing import Any

from torch.fx import Node
from torch.fx.node import Argument

from graph_quant.graph.constants import constant_of
from graph_quant.graph.editing import Builder
from graph_quant.graph.layers import LayerNodes
from graph_quant.graph.nodes import arguments, calls
from graph_quant.ops import ops
from graph_quant.ops.geometry import Window

LINEARS = tuple(
    getattr(ops, name).default
    for name in ("linear", "linear_quantize", "dynamic_linear", "static_linear")
)
CONVOLUTIONS = (ops.convolution.default, ops.dynamic_convolution.default)
_LAYER = ("weight", "weight_scale", "weight_blocks", "bias")


def layers_in(linear: Node) -> list[LayerNodes]:
    """One for each weight of a quantized op."""
    given = arguments(linear)
    flat = [*(given.get(name) for name in _LAYER), *(given.get("more") or ())]
    return [LayerNodes._make(flat[first : first + 4]) for first in range(0, len(flat), 4)]


def window_in(product: Node) -> tuple[Any, ...]:
    """The arguments that make a Window. A linear has none."""
    given = arguments(product)
    return tuple(given[name] for name in Window._fields if "kernel" in given)


def out_features(linear: Node) -> int:
    _, scale, _ = layers_in(linear)[0].tensors()
    return len(scale)


def is_plain_linear(node: Argument) -> bool:
    """A quantized linear with nothing in its output stage yet."""
    if not calls(node, ops.linear.default):
        return False
    given = arguments(node)
    return given["activation"] == "none" and given["residual"] is None and not given["norm"]


def merge_key(node: Node) -> Hashable | None:
    """Equal for linears that can be joined; None for one that cannot."""
    if not is_plain_linear(node) or arguments(node)["more"]:
        return None
    given = arguments(node)
    codes, scale, blocks, bias = (constant_of(given[name]) for name in _LAYER)
    if codes is None or scale is None or blocks is None or (given["bias"] and bias is None):
        return None
    shared = (given[name] for name in ("codes", "scale", "zero_point", "group_size", "dtype"))
    return *shared, codes.dtype, codes.shape[1:], blocks.shape[1:]


def join(group: list[Node], builder: Builder, activation: str = "none") -> Node:
    more = [x and builder.moved(x) for linear in group[1:] for x in layers_in(linear)[0]]
    given = arguments(group[0]) | {"activation": activation, "more": more}
    return builder.op(ops.linear.default, given)
