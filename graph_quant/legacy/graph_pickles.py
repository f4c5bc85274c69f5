"""Works out the float graph of a pickled graph from before pickles held one."""

import dataclasses

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import Target

from graph_quant.graph.constants import origin_of
from graph_quant.graph.editing import Builder, find, graphs_of, replace, tidy
from graph_quant.graph.layers import LayerNodes
from graph_quant.graph.module import CapturedModule, copy_graph
from graph_quant.graph.nodes import arguments, aten, calls, module_path, set_module_path
from graph_quant.ops import ops
from graph_quant.passes._linears import FLOAT_PRODUCTS
from graph_quant.passes._merging import layers_in, window_in
from graph_quant.passes._unfusing import Unfuser


class _Unquantizer(Unfuser):
    """Each quantized weight becomes a float one on the meta device."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self._names: dict[Target, str] = {}

    def float_weight(self, node: Node, layer: LayerNodes, width: int) -> Node:
        codes, builder = layer.codes, Builder(node)
        if codes.target not in self._names:
            origin = origin_of(codes)
            assert origin.form is not None
            stand_in = torch.empty(origin.form.shape, dtype=origin.form.dtype, device="meta")
            origin = dataclasses.replace(origin, form=None, rotation=None)
            self._names[codes.target] = str(builder.constant(stand_in, origin).target)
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


def _has_foreign_readers(module: GraphModule) -> bool:
    """Whether a node of the user's own reads qparams, which a float graph does not have."""
    items = (item for node in find(module, ops.choose_qparams.default) for item in node.users)
    readers = (reader for item in items for reader in item.users)
    return any(not str(reader.target).startswith("graph_quant.") for reader in readers)


def recovered_float_graph(module: GraphModule) -> CapturedModule | None:
    if any(map(_has_foreign_readers, graphs_of(module))):
        return None
    duplicate = copy_graph(module)
    for graph in graphs_of(duplicate):
        _Unquantizer(graph).run()
        tidy(graph)
    return duplicate
