"""Who reads each of a graph's constants, and in which form."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import Target

from graph_quant.finished.places import Use, UseCounter
from graph_quant.graph.constants import constant_of, origin_of
from graph_quant.graph.editing import Builder, find, replace
from graph_quant.graph.layers import LayerNodes, Site, layer_at, site_of, stored_weight
from graph_quant.graph.nodes import arguments, aten, calls, is_op, module_path, set_module_path
from graph_quant.ops import ops
from graph_quant.passes._linears import FLOAT_PRODUCTS
from graph_quant.passes._merging import CONVOLUTIONS, LINEARS, layers_in, window_in
from graph_quant.passes._products import RULES
from graph_quant.passes._unfusing import Unfuser
from graph_quant.passes.rewrite_recurrent import RECURRENT_OPS, RecurrentNode
from graph_quant.quant.state import Stored
from graph_quant.quant.weight import QuantizedWeight

WEIGHTED_OPS = (*LINEARS, *CONVOLUTIONS, ops.embedding.default, ops.recurrent.default)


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
    target: Any = reader.target
    place: Any = origin_of(constant).place
    tensor: Any = constant_of(constant)
    is_layer = calls(reader, aten.embedding.default, *FLOAT_PRODUCTS, *RECURRENT_OPS) or (
        is_op(reader) and target.overloadpacket in RULES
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


def float_sites(module: GraphModule) -> list[Site]:
    """Every weight that the passes could quantize, in the order of the graph."""
    sites: list[Any] = []
    for node in module.graph.nodes:
        if calls(node, *FLOAT_PRODUCTS, aten.embedding.default):
            sites.append(site_of(node, arguments(node)["weight"]))
        elif calls(node, *RECURRENT_OPS):
            sites += RecurrentNode(node).sites
    found = ((x, origin_of(x.weight_node)) for x in sites if x and x.weight.dim() == 2)
    return [site for site, origin in found if origin.place and not origin.is_state]


class _Unquantizer(Unfuser):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self._weights = {nodes.codes.target: weight for _, weight, nodes in quantized_uses(module)}
        self.stand_ins: dict[str, QuantizedWeight] = {}
        self._names: dict[Target, str] = {}

    def float_weight(self, node: Node, layer: LayerNodes, width: int) -> Node:
        codes, builder = layer.codes, Builder(node)
        if codes.target not in self._names:
            weight = self._weights[codes.target]
            stand_in: Tensor = torch.empty(
                weight.form.shape, dtype=weight.form.dtype, device="meta"
            )
            origin = dataclasses.replace(origin_of(codes), form=None, rotation=None)
            self._names[codes.target] = str(builder.constant(stand_in, origin).target)
            self.stand_ins[self._names[codes.target]] = weight
        return builder.attribute(self._names[codes.target])

    def product(self, node: Node, x: Node, layer: LayerNodes) -> Node:
        if arguments(node).get("dtype") == torch.float64 and calls(x, aten.to.dtype):
            x = x.all_input_nodes[0]
        weight = self.float_weight(node, layer, 0)
        window = window_in(node)
        linear = Builder(node).call(FLOAT_PRODUCTS[bool(window)], x, weight, layer.bias, *window)
        set_module_path(linear, module_path(layer.codes))
        return linear

    def embedding(self, node: Node) -> None:
        table = self.float_weight(node, layers_in(node)[0], 0)
        replace(node, Builder(node).call(aten.embedding.default, table, arguments(node)["indices"]))


def unquantize(module: GraphModule) -> dict[str, QuantizedWeight]:
    """Makes every layer a float one. Returns the weights, by the meta tensors that replace them."""
    unquantizer = _Unquantizer(module)
    unquantizer.run()
    return unquantizer.stand_ins
