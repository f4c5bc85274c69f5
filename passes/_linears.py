"""Finds and reads a graph's products, float or quantized, and the quantization of their inputs."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import Argument

from graph_quant._support.tensors import identity
from graph_quant.config import Config
from graph_quant.graph.constants import constant_of, origin_of, source_of
from graph_quant.graph.editing import Builder, drop_dead_nodes, find, replace
from graph_quant.graph.effects import changing_constants
from graph_quant.graph.nodes import arguments, aten, calls, item_of
from graph_quant.graph.origins import Origin
from graph_quant.graph.weights import LayerNodes, NodeWeight, site_of
from graph_quant.ops import ops, stock_ops
from graph_quant.ops.geometry import Window
from graph_quant.quant.table import ROUTER, find_routers, mark_heads
from graph_quant.record import Layer

_LAYER = ("weight", "weight_scale", "weight_blocks", "bias")
# What `normalize` leaves. Both begin with an input, a matrix and a bias.
FLOAT_PRODUCTS = (aten.linear.default, stock_ops.convolution)
_UINT8 = {"quant_min": 0, "quant_max": 255}
_PLAIN_QPARAMS = {**_UINT8, "symmetric": False, "eps": 0.0, "scale_dtype": None}


def layers_in(linear: Node) -> list[LayerNodes]:
    """Returns the nodes of each weight of a quantized op."""
    given = arguments(linear)
    flat = [*(given.get(name) for name in _LAYER), *(given.get("more") or ())]
    return [LayerNodes._make(flat[first : first + 4]) for first in range(0, len(flat), 4)]


def window_in(product: Node) -> tuple[Any, ...]:
    """Returns a convolution's `Window` arguments, and () for a linear."""
    given = arguments(product)
    return tuple(given[name] for name in Window._fields if "kernel" in given)


def out_features(linear: Node) -> int:
    _, scale, _ = layers_in(linear)[0].tensors()
    return len(scale)


def is_plain_linear(node: Argument) -> bool:
    """Whether a node is a quantized linear with nothing in its output stage yet."""
    if not calls(node, ops.linear.default):
        return False
    given = arguments(node)
    return given["activation"] == "none" and given["residual"] is None and not given["norm"]


def merge_key(node: Node) -> Hashable | None:
    """Returns a key that is equal for linears that can be joined, or None if this one cannot."""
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


def product_weights(module: GraphModule, config: Config) -> list[NodeWeight]:
    """Returns the weights of the float linears and convolutions."""
    found = (site_of(node, arguments(node)["weight"]) for node in find(module, *FLOAT_PRODUCTS))
    sites = [site for site in found if site and site.weight.dim() == 2]
    changing = changing_constants(module)
    weights = [
        NodeWeight.at(x, "convolution" if x.form.taps else "linear", config, changing)
        for x in sites
    ]
    lookups = map(arguments, find(module, aten.embedding.default, ops.embedding.default))
    tables = (constant_of(given["weight"]) for given in lookups)
    mark_heads(weights, {identity(table) for table in tables if table is not None})
    mixtures = map(arguments, find(module, stock_ops.experts, ops.experts.default))
    counts = {source_of(given["weight"]): given["count"] for given in mixtures}
    routers = find_routers({weight.source: weight.tensor() for weight in weights}, counts)
    for weight in weights:
        if weight.source in routers:
            weight.obstacle = ROUTER
    return weights


def float_records(node: Node, kind: str, reason: str) -> list[Layer]:
    """Returns a line of the summary for each matrix parameter that a node reads."""
    sites = filter(None, (site_of(node, x) for x in node.all_input_nodes))
    matrices = (site for site in sites if site.weight.dim() == 2)
    return [x.in_float(kind, reason) for x in matrices if origin_of(x.weight_node).is_parameter]


@dataclass
class Quantization:
    """The nodes that quantize one activation to uint8."""

    x: Node
    codes: Node
    scale: Node
    zero_point: Node
    group_size: int
    is_dynamic: bool
    # The constant by which x is rotated before it is quantized.
    rotation: Node | None = None

    @property
    def readers(self) -> list[Node]:
        """The nodes between x and the codes, from the codes backwards."""
        between = [self.codes, self.scale.all_input_nodes[0]]
        return [*between, self.codes.all_input_nodes[0]] if self.rotation else between

    @property
    def reads_alone(self) -> bool:
        """Whether nothing else reads x."""
        sources = [self.x, self.codes.all_input_nodes[0]]
        return all(user in self.readers for source in sources for user in source.users)

    def replace_by(self, items: list[Node]) -> None:
        """Replaces the codes, the scale and the zero point, and drops what computed them."""
        between = self.readers[1:]
        for old, new in zip((self.codes, self.scale, self.zero_point), items, strict=True):
            replace(old, new)
        drop_dead_nodes(between)


def read_rotation(node: Argument, *, inverse: bool = False) -> tuple[Argument, Node | None]:
    """Returns a rotation's input and factors. For any other node, returns it and None."""
    if calls(node, ops.rotate.default):
        given = arguments(node)
        is_plain = inverse or given["dtype"] in (None, torch.float32)
        if given["inverse"] == inverse and is_plain and constant_of(given["rotation"]) is not None:
            return given["x"], given["rotation"]
    return node, None


def read_quantization(codes: Argument) -> Quantization | None:
    if not calls(codes, ops.quantize.default):
        return None
    given = arguments(codes)
    x, scale, zero_point, block = (given[k] for k in ("x", "scale", "zero_point", "block_size"))
    if any(given[name] != x for name, x in _UINT8.items()) or given["dtype"] or len(block) > 1:
        return None
    chooser = item_of(scale, 0)
    is_dynamic = (
        calls(chooser, ops.choose_qparams.default)
        and chooser is item_of(zero_point, 1)
        and arguments(chooser) == {"x": x, "block_size": block, **_PLAIN_QPARAMS}
    )
    source, rotation = read_rotation(x) if is_dynamic else (x, None)
    assert isinstance(source, Node)
    group_size = block[0] if block else 0
    return Quantization(source, codes, scale, zero_point, group_size, is_dynamic, rotation)


def read_round_trip(x: Argument) -> Quantization | None:
    """Returns the quantization that `x` undoes, as `insert_choose_qparams` leaves it."""
    x, rotation = read_rotation(x, inverse=True)
    found = read_quantization(x.args[0]) if calls(x, ops.dequantize.default) else None
    undoes = found and (rotation and rotation.target) == (found.rotation and found.rotation.target)
    return found if undoes else None


def qparams_constants(builder: Builder, qparams: tuple[float, int], layer: str) -> list[Node]:
    scale = torch.tensor(qparams[0], dtype=torch.float32)
    zero_point = torch.tensor(qparams[1], dtype=torch.int32)
    return [
        builder.constant(scale, Origin(f"{layer}.input_scale")),
        builder.constant(zero_point, Origin(f"{layer}.input_zero_point")),
    ]


def quantize_rows(
    builder: Builder, x: Node, block: list[int], qparams: Sequence[Node] | None = None
) -> list[Node]:
    """Returns nodes for the codes, and for the qparams, which are chosen unless given."""
    qparams = qparams or builder.items(builder.call(ops.choose_qparams.default, x, block), 2)
    return [builder.call(ops.quantize.default, x, *qparams, block), *qparams]


def patches_of(builder: Builder, x: Node, window: list[int]) -> Node:
    rank = len(window) // 5
    if [*window] == [1, 1, 0, 0, 1] * rank:
        return builder.call(aten.movedim.int, x, -rank - 1, -1)
    return builder.call(stock_ops.patches, x, window)
