"""Spells our ops out again as float ones, for a graph that is to be stored some other way."""

import abc
from typing import Any

import torch
from torch.fx import GraphModule, Node

from graph_quant._support.calls import Function
from graph_quant.graph.editing import Builder, replace, replace_nested
from graph_quant.graph.effects import is_functional
from graph_quant.graph.nodes import arguments, aten, calls, only_user, rank_of, shape_of, spec_of
from graph_quant.graph.weights import LayerNodes
from graph_quant.ops import PRODUCTS, ops, stock_ops
from graph_quant.ops.geometry import Window
from graph_quant.ops.output_stage import GATE, LAST, function_name
from graph_quant.ops.recurrent import GATE_COUNTS
from graph_quant.passes._linears import layers_in, out_features, patches_of
from graph_quant.passes._patterns import stock_activation


def _shaped_like(node: Node, other: Node) -> Node:
    if "val" in other.meta:
        node.meta["val"] = other.meta["val"]
    return node


def _stand_for(values: Node, node: Node) -> None:
    """Replaces the codes and qparams that a node gives by the floats that they stood for."""
    for reader in (*node.users, node):
        reader.meta.pop("val", None)
    replace_nested(node, [values] * 4)


class Unfuser(abc.ABC):
    """A rewriter with a method named after each op. A subclass says what becomes of the weights."""

    def __init__(self, module: GraphModule) -> None:
        self.module = module
        self._is_functional = is_functional(module.graph)

    @abc.abstractmethod
    def float_weight(self, node: Node, layer: LayerNodes, width: int) -> Node: ...

    @abc.abstractmethod
    def product(self, node: Node, x: Node, layer: LayerNodes) -> Node: ...

    @abc.abstractmethod
    def embedding(self, node: Node) -> None: ...

    def run(self) -> None:
        for node in list(self.module.graph.nodes):
            if (spec := spec_of(node)) and hasattr(self, spec.name):
                getattr(self, spec.name)(node)
            elif calls(node, *PRODUCTS):
                self.linear(node)

    def _products(self, node: Node) -> list[Node]:
        given = arguments(node)
        x = given["codes"] if "codes" in given else given["x"]
        x = patches_of(Builder(node), x, given["window"]) if given.get("window") else x
        return [self.product(node, x, layer) for layer in layers_in(node)]

    def _output_stage(self, node: Node, parts: list[Node]) -> Node:
        given, builder = arguments(node), Builder(node)
        name = function_name(given["activation"])
        residual = given.get("residual")
        y, up = parts[0], None
        if given.get("norm"):
            y = _shaped_like(y, node)
            y = builder.call(stock_ops.channel_norm, y, *given["norm"], given["eps"])
        if given["activation"].endswith(GATE):
            if len(parts) == 1:
                parts = builder.items(builder.call(aten.chunk.default, y, 2, -1), 2)
            y, up = parts
        elif len(parts) > 1:
            y = builder.call(aten.cat.default, parts, -1)

        def then(op: Function, other: Node) -> Node:
            return builder.call(op, _shaped_like(y, node), other)

        if residual is not None and given["activation"].endswith(LAST):
            y, residual = then(aten.add.Tensor, residual), None
        if name != "none":
            y = stock_activation(builder, _shaped_like(y, node), name)
        if up is not None:
            y = then(aten.mul.Tensor, _shaped_like(up, node))
        return y if residual is None else then(aten.add.Tensor, residual)

    def linear(self, node: Node) -> None:
        """Unfuses a linear, or any other product that has no method of its own."""
        user = only_user(node)
        if calls(user, ops.recurrent.default):
            return
        is_merged = arguments(node).get("more") and arguments(node)["activation"] == "none"
        if not (is_merged and calls(user, aten.split_with_sizes.default)):
            return replace(node, self._output_stage(node, self._products(node)))
        parts = self._products(node)
        replace_nested(user, parts)
        for copy in [x for part in parts for x in part.users if calls(x, aten.contiguous.default)]:
            replace(copy, copy.all_input_nodes[0])
        node.graph.erase_node(node)

    def linear_quantize(self, node: Node) -> None:
        node.meta.pop("val", None)
        _stand_for(self._output_stage(node, self._products(node)), node)

    def experts(self, node: Node) -> None:
        given, layer = arguments(node), layers_in(node)[0]
        weight = self.float_weight(node, layer, given["in_features"])
        operands = given["x"], weight, layer.bias, given["count"], given["indices"]
        y = Builder(node).call(stock_ops.experts, *operands)
        replace(node, self._output_stage(node, [y]))

    def float_patches(self, builder: Builder, x: Node, window: list[int], *layer: Node) -> Node:
        """Multiplies the patches of `x` by a float matrix, and adds any bias."""
        return builder.call(aten.linear.default, patches_of(builder, x, window), *layer)

    def float_convolution(self, node: Node) -> None:
        given, builder = arguments(node), Builder(node)
        kernel, stride, padding, dilation = (given[name] for name in Window._fields[:4])
        x = builder.call(aten.movedim.int, given["x"], -1, -len(kernel) - 1)
        layer = given["weight"], given["bias"]
        if rank_of(given["weight"]) == 2:
            window = stock_ops.by_axis(kernel, stride, padding, dilation)
            y = self.float_patches(builder, x, window, *layer)
        else:
            before, after = padding[0::2], padding[1::2]
            if before != after:
                pairs = zip(before[::-1], after[::-1], strict=True)
                x = builder.call(aten.pad.default, x, [n for a, b in pairs for n in (0, b - a)])
            op = aten.conv1d.default if len(kernel) == 1 else aten.conv2d.default
            y = builder.call(op, x, *layer, stride, before, dilation, given["groups"])
            y = builder.call(aten.movedim.int, y, -len(kernel) - 1, -1)
            y = builder.call(aten.contiguous.default, y)
        replace(node, self._output_stage(node, [y]))

    def activate(self, node: Node) -> None:
        replace(node, stock_activation(Builder(node), *arguments(node).values()))

    def norm(self, node: Node) -> None:
        replace(node, self._spelled_out_norm(node))

    def choose_qparams(self, node: Node) -> None:
        _stand_for(node.all_input_nodes[0], node)

    def quantize(self, node: Node) -> None:
        x = node.all_input_nodes[0]
        node.meta.pop("val", None)
        # Codes keep the value that x had, whatever is written to it later.
        replace(node, x if self._is_functional else Builder(node).call(aten.clone.default, x))

    def rotate(self, node: Node) -> None:
        """Drops a rotation, since each weight applies its own."""
        x = node.all_input_nodes[0]
        if arguments(node)["inverse"]:
            x = Builder(node).call(aten.to.dtype, x, arguments(node)["dtype"] or torch.float32)
        node.meta.pop("val", None)
        replace(node, x)

    def _spelled_out_norm(self, node: Node) -> Node:
        given, call = arguments(node), Builder(node).call
        x, weight, bias = given["x"], given["weight"], given["bias"]
        if not given["center"]:
            return self.rms_norm(Builder(node), given)
        width = (shape_of(x) or (None,))[-1]
        shape = [width if isinstance(width, int) else call(aten.sym_size.int, x, -1)]
        return call(aten.layer_norm.default, x, shape, weight, bias, given["eps"])

    def norm_quantize(self, node: Node) -> None:
        _stand_for(_shaped_like(self._spelled_out_norm(node), arguments(node)["x"]), node)

    def rms_norm(self, builder: Builder, given: dict[str, Any]) -> Node:
        """Keeps our op, since ATen's wants its weight in the input's dtype."""
        return builder.op(ops.norm.default, given)

    def dequantize(self, node: Node) -> None:
        given = arguments(node)
        dtype = given["dtype"] or torch.float32
        replace(node, Builder(node).call(aten.to.dtype, given["codes"], dtype))

    def recurrent(self, node: Node) -> None:
        given = arguments(node)
        gates = given["gates"]
        (ih,), (hh,) = layers_in(gates), layers_in(node)
        size = out_features(node) // GATE_COUNTS[given["mode"]]
        weights = (
            self.float_weight(node, ih, arguments(gates)["in_features"]),
            self.float_weight(node, hh, size),
        )
        inputs = (arguments(gates)["x"], given["batch_sizes"], given["hidden"], given["cell"])
        rest = (ih.bias, hh.bias, given["mode"], given["reverse"])
        replace(node, Builder(node).call(stock_ops.direction, *inputs, *weights, *rest))
