"""Rewrites a quantized graph in stock ATen ops. Weights stay quantized; activations do not."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from graph_quant._support.errors import GraphQuantError
from graph_quant.graph.constants import origin_of
from graph_quant.graph.editing import Builder, graph_pass, replace, tidy
from graph_quant.graph.layers import LayerNodes
from graph_quant.graph.nodes import arguments, aten, is_op
from graph_quant.graph.origins import Origin
from graph_quant.ops import stock_ops
from graph_quant.passes._merging import layers_in, window_in
from graph_quant.passes._unfusing import Unfuser
from graph_quant.passes.guard_gradients import remove_gradient_guards
from graph_quant.quant.portable import portable_weight


class PortableRewriter(Unfuser):
    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self._stored: dict[Any, list[Any]] = {}

    def run(self) -> None:
        # Stock ops pass gradients on.
        remove_gradient_guards(self.module.graph)
        super().run()

    def parts(self, node: Node, layer: LayerNodes, width: int) -> list[Any]:
        builder, codes = Builder(node), layer.codes.target
        if codes not in self._stored:
            self._stored[codes] = [
                None
                if x is None
                else builder.constant(x, Origin(f"{codes}_portable_{part}")).target
                for part, x in portable_weight(*layer.tensors(), width)._asdict().items()
            ]
        return [*(name and builder.attribute(name) for name in self._stored[codes]), width]

    def rotation_of(self, node: Node, layer: LayerNodes) -> Node | None:
        name = origin_of(layer.codes).rotation
        return None if name is None else Builder(node).attribute(name)

    def _unrotated(self, node: Node, layer: LayerNodes, rows: Node) -> Node:
        rotation = self.rotation_of(node, layer)
        return Builder(node).call(stock_ops.unrotate_weight, rows, rotation) if rotation else rows

    def float_weight(self, node: Node, layer: LayerNodes, width: int) -> Node:
        rows = Builder(node).call(stock_ops.decode, *self.parts(node, layer, width))
        return self._unrotated(node, layer, rows)

    def product(self, node: Node, x: Node, layer: LayerNodes) -> Node:
        given, call = arguments(node), Builder(node).call
        rows = call(stock_ops.decode, *self.parts(node, layer, given["in_features"]))
        window = window_in(node)
        function = stock_ops.rotated_convolution if window else stock_ops.linear
        y = call(function, x, rows, layer.bias, *window, self.rotation_of(node, layer))
        return y if given.get("dtype") is None else call(aten.to.dtype, y, given["dtype"])

    def embedding(self, node: Node) -> None:
        given, call, layer = arguments(node), Builder(node).call, layers_in(node)[0]
        rows = call(stock_ops.lookup, given["indices"], *self.parts(node, layer, given["width"]))
        rows = self._unrotated(node, layer, rows)
        replace(node, call(aten.to.dtype, rows, given["dtype"] or torch.float32))

    def attention(self, node: Node) -> None:
        replace(node, Builder(node).call(stock_ops.attention, *[*arguments(node).values()][:7]))

    def norm(self, node: Node) -> None:
        replace(node, Builder(node).call(stock_ops.norm, *arguments(node).values()))

    def rms_norm(self, builder: Builder, given: dict[str, Any]) -> Node:
        return builder.call(stock_ops.norm, given["x"], given["weight"], None, given["eps"], False)

    def rope(self, node: Node) -> None:
        replace(node, Builder(node).call(stock_ops.rope, *arguments(node).values()))


@graph_pass
def make_portable(module: GraphModule) -> None:
    PortableRewriter(module).run()
    tidy(module)
    for node in filter(is_op, module.graph.nodes):
        if not str(node.target).startswith("aten."):
            raise GraphQuantError(
                f"{node.target} is not a stock op, so this model has no portable form; "
                "save it without portable=True"
            )
