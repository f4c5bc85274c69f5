"""Makes a quantized graph a float one again, with stand-ins for its weights."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import Target

from graph_quant.finished.uses import WITH_ONE_WEIGHT, quantized_uses
from graph_quant.graph.constants import origin_of
from graph_quant.graph.editing import Builder, replace
from graph_quant.graph.layers import LayerNodes, Site, site_of
from graph_quant.graph.nodes import (
    arguments,
    aten,
    calls,
    module_path,
    set_module_path,
    shape_of,
)
from graph_quant.passes._linears import FLOAT_PRODUCTS
from graph_quant.passes._merging import layers_in, window_in
from graph_quant.passes._unfusing import Unfuser
from graph_quant.passes.rewrite_recurrent import RECURRENT_OPS, RecurrentNode
from graph_quant.quant.weight import QuantizedWeight


def float_sites(module: GraphModule) -> list[Site]:
    """Every weight that the passes could quantize, in the order of the graph."""
    sites: list[Any] = []
    for node in module.graph.nodes:
        if calls(node, *WITH_ONE_WEIGHT):
            sites.append(site_of(node, arguments(node)["weight"]))
        elif calls(node, *RECURRENT_OPS):
            sites += RecurrentNode(node).sites
    found = ((x, origin_of(x.weight_node)) for x in sites if x and x.weight.dim() == 2)
    return [site for site, origin in found if origin.place and not origin.is_state]


class _Unquantizer(Unfuser):
    def __init__(self, module: GraphModule, stays_in_float: Callable[[Node], bool]) -> None:
        super().__init__(module)
        self._stays_in_float = stays_in_float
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

    def float_convolution(self, node: Node) -> None:
        # Without the strides that export gave, it could not be fused again.
        weight = arguments(node)["weight"]
        if len(shape_of(weight) or ()) == 2 or not self._stays_in_float(weight):
            super().float_convolution(node)

    def embedding(self, node: Node) -> None:
        table = self.float_weight(node, layers_in(node)[0], 0)
        replace(node, Builder(node).call(aten.embedding.default, table, arguments(node)["indices"]))


def unquantize(
    module: GraphModule, stays_in_float: Callable[[Node], bool]
) -> dict[str, QuantizedWeight]:
    """Makes every layer a float one. Returns the weights, by the meta tensors that replace them."""
    unquantizer = _Unquantizer(module, stays_in_float)
    unquantizer.run()
    return unquantizer.stand_ins
