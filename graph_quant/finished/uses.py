"""Who reads each of a graph's constants, and in which form."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node

from graph_quant.finished.places import Use, UseCounter
from graph_quant.graph.constants import constant_of, origin_of
from graph_quant.graph.editing import find
from graph_quant.graph.layers import LayerNodes, layer_at, stored_weight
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
from graph_quant.passes.rewrite_recurrent import RECURRENT_OPS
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


def quantized_uses(module: GraphModule) -> Iterator[tuple[Use, QuantizedWeight, LayerNodes]]:
    """Each with the nodes of its tensors. A calibrated layer has the qparams of all its calls."""
    found, qparams = [], defaultdict(list)
    for node in find(module, *WEIGHTED_OPS):
        for layer in layers_in(node):
            weight, place = stored_weight(layer), origin_of(layer.codes).place
            if weight and place:
                use = Use(place, layer_at(layer.codes, layer.codes), weight.form.shape)
                found.append((use, weight, layer))
                given = arguments(node)
                if weight.scheme.activations == "calibrated" and "scale" in given:
                    fixed = [constant_of(given[name]) for name in ("scale", "zero_point")]
                    qparams[layer.codes.target].append(fixed)
    for use, weight, nodes in found:
        if calls_made := qparams.get(nodes.codes.target):
            scale, zero_point = (torch.stack(parts) for parts in zip(*calls_made, strict=True))
            weight = dataclasses.replace(weight, input_scale=scale, input_zero_point=zero_point)
        yield use, weight, nodes


def all_uses(
    module: GraphModule, with_unlisted: bool, turns: UseCounter
) -> Iterator[tuple[Use, Stored]]:
    for use, weight, _ in quantized_uses(module):
        yield turns(use), weight
    for nodes in float_constants(module).values():
        tensor = constant_of(nodes[0])
        if tensor is not None and (with_unlisted or origin_of(nodes[0]).listing != "unlisted"):
            uses = [turns(use_by(reader, node)) for node in nodes for reader in node.users]
            yield from ((use, tensor.detach()) for use in uses)
