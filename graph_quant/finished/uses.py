"""Who reads each of a graph's constants, and in which form."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import Target

from graph_quant.finished.places import Use, UseCounter, write
from graph_quant.graph.constants import attribute, constant_of, origin_of, owner_of
from graph_quant.graph.editing import find, graphs_of
from graph_quant.graph.layers import LayerNodes, Site, layer_at, site_of, stored_weight
from graph_quant.graph.nodes import (
    arguments,
    aten,
    calls,
    is_op,
    op_of,
)
from graph_quant.ops import ops, stock_ops
from graph_quant.passes._linears import FLOAT_PRODUCTS
from graph_quant.passes._merging import CONVOLUTIONS, LINEARS, layers_in
from graph_quant.passes._products import RULES
from graph_quant.passes.rewrite_recurrent import RECURRENT_OPS, RecurrentNode
from graph_quant.quant.state import Stored
from graph_quant.quant.weight import QuantizedWeight

WEIGHTED_OPS = (
    *LINEARS,
    *CONVOLUTIONS,
    ops.embedding.default,
    ops.experts.default,
    ops.recurrent.default,
)
WITH_ONE_WEIGHT = (*FLOAT_PRODUCTS, aten.embedding.default, stock_ops.experts)


def weight_sites(module: GraphModule) -> list[Site]:
    """Every float weight of the source model that the passes could quantize, in their order."""
    found: list[Site | None] = []
    for node in module.graph.nodes:
        if calls(node, *WITH_ONE_WEIGHT):
            found.append(site_of(node, arguments(node)["weight"]))
        elif calls(node, *RECURRENT_OPS):
            found += RecurrentNode(node).sites
    matrices = [(x, origin_of(x.weight_node)) for x in found if x and x.weight.dim() == 2]
    return [site for site, origin in matrices if origin.place and not origin.is_state]


def float_constants(module: GraphModule) -> dict[str, list[Node]]:
    """By attribute, the nodes of those that have a place in the state."""
    found = defaultdict(list)
    for node in module.graph.find_nodes(op="get_attr"):
        if constant_of(node) is not None and "." not in node.target:
            origin = origin_of(node)
            if origin.place and not origin.form:
                found[node.target].append(node)
    return found


def use_by(reader: Node, constant: Node) -> Use:
    place, tensor = origin_of(constant).place, constant_of(constant)
    assert place is not None
    assert tensor is not None
    is_layer = calls(reader, *WITH_ONE_WEIGHT, *RECURRENT_OPS, ops.float_convolution.default) or (
        is_op(reader) and op_of(reader).overloadpacket in RULES
    )
    name = layer_at(reader, constant) if is_layer and tensor.dim() > 1 else None
    return Use(place, name, tuple(tensor.shape))


class QuantizedUse(NamedTuple):
    use: Use
    weight: QuantizedWeight
    nodes: LayerNodes
    # Of a calibrated layer: the nodes of the scale and the zero point, for each of its calls.
    qparams: list[tuple[Node, Node]]

    def buffers_for(self, other: QuantizedWeight) -> Iterator[tuple[str, Tensor]]:
        """By name, what the graph would hold for another weight of this form."""
        for node, tensor in zip(self.nodes.packed, other.packed, strict=True):
            if node is not None:
                yield str(node.target), tensor
        if rotation := origin_of(self.nodes.codes).rotation:
            yield rotation, other.rotation
        for call, (scale, zero_point) in enumerate(self.qparams):
            yield str(scale.target), other.input_scale[call]
            yield str(zero_point.target), other.input_zero_point[call]


def _with_qparams(weight: QuantizedWeight, qparams: list[tuple[Node, Node]]) -> QuantizedWeight:
    if not qparams:
        return weight
    scale, zero_point = (
        torch.stack([attribute(owner_of(node), node.target) for node in nodes])
        for nodes in zip(*qparams, strict=True)
    )
    return dataclasses.replace(weight, input_scale=scale, input_zero_point=zero_point)


def quantized_uses(module: GraphModule) -> list[QuantizedUse]:
    found = []
    # By the name of their codes, which the calls of one layer share.
    qparams: dict[Target, list[tuple[Node, Node]]] = defaultdict(list)
    for node in find(module, *WEIGHTED_OPS):
        given = arguments(node)
        for layer in layers_in(node):
            weight, place = stored_weight(layer), origin_of(layer.codes).place
            if weight and place:
                use = Use(place, layer_at(layer.codes, layer.codes), weight.form.shape)
                found.append(QuantizedUse(use, weight, layer, qparams[layer.codes.target]))
                if weight.scheme.activations == "calibrated" and "scale" in given:
                    qparams[layer.codes.target].append((given["scale"], given["zero_point"]))
    return [one._replace(weight=_with_qparams(one.weight, one.qparams)) for one in found]


def _all_uses(
    module: GraphModule, with_unlisted: bool, turns: UseCounter
) -> Iterator[tuple[Use, Stored]]:
    for quantized in quantized_uses(module):
        yield turns(quantized.use), quantized.weight
    for nodes in float_constants(module).values():
        tensor = constant_of(nodes[0])
        if tensor is not None and (with_unlisted or origin_of(nodes[0]).listing != "unlisted"):
            uses = [turns(use_by(reader, node)) for node in nodes for reader in node.users]
            yield from ((use, tensor.detach()) for use in uses)


def source_entries(module: GraphModule, with_unlisted: bool = False) -> dict[str, Tensor]:
    """The graph's constants, under the source model's keys."""
    turns = UseCounter()
    uses = (_all_uses(part, with_unlisted, turns) for part in graphs_of(module))
    return write([use for part in uses for use in part])
