"""Rewrites a quantized graph in stock ATen ops. Weights stay quantized; activations do not."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from graph_quant._support import compat
from graph_quant._support.errors import GraphQuantError
from graph_quant.graph.constants import constant_of, source_of
from graph_quant.graph.editing import Builder, graph_pass, replace, replace_items
from graph_quant.graph.effects import Memory
from graph_quant.graph.nodes import arguments, aten, is_op
from graph_quant.ops.linear import GATE
from graph_quant.ops.recurrent import GATE_COUNTS
from graph_quant.portable import stock_ops
from graph_quant.portable.weight import portable_weight

_ACTIVATIONS: dict[str, tuple[Any, dict[str, Any]]] = {
    "relu": (aten.relu_.default, {}),
    "gelu": (aten.gelu_.default, {}),
    "gelu_tanh": (aten.gelu_.default, {"approximate": "tanh"}),
    "silu": (aten.silu_.default, {}),
}


class _Rewriter:
    """Has a method for each op. Codes become the floats that they stood for."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._stored: dict[Any, list[Any]] = {}

    def _weight(self, node: Node, width: int) -> list[Any]:
        given, builder = arguments(node), Builder(node)
        codes = given["weight"]
        if codes.target not in self._stored:
            parts: Any = [constant_of(given[f"weight{part}"]) for part in ("", "_scale", "_blocks")]
            parts.append(width)
            stem = source_of(codes).removesuffix("codes")
            self._stored[codes.target] = [
                None
                if tensor is None
                else builder.constant(tensor, f"{stem}portable_{part}").target
                for part, tensor in portable_weight(*parts)._asdict().items()
            ]
        return [*(name and builder.attribute(name) for name in self._stored[codes.target]), width]

    def _product(self, node: Node) -> Node:
        given, builder = arguments(node), Builder(node)
        call = builder.call
        weight = call(stock_ops.decode, *self._weight(node, given["in_features"]))
        y = call(stock_ops.linear, node.args[0], weight, given["bias"])
        name, up = given["activation"].removesuffix(GATE), None
        if name != given["activation"]:
            y, up = builder.items(call(aten.chunk.default, y, 2, -1), 2)
        if name in _ACTIVATIONS:
            y = call(_ACTIVATIONS[name][0], y, **_ACTIVATIONS[name][1])
        if up is not None:
            y = call(aten.mul.Tensor, y, up)
        if given.get("residual") is not None:
            y = call(aten.add_.Tensor, y, given["residual"])
        return y if given.get("dtype") is None else call(aten.to.dtype, y, given["dtype"])

    def linear(self, node: Node) -> None:
        replace(node, self._product(node))

    dynamic_linear = static_linear = linear

    def linear_quantize(self, node: Node) -> None:
        replace_items(node, [self._product(node)] * 3)

    def choose_qparams(self, node: Node) -> None:
        replace_items(node, node.all_input_nodes[:1] * 2)

    def quantize(self, node: Node) -> None:
        x = node.all_input_nodes[0]
        # Codes keep the value that x had, whatever is written to it later.
        replace(node, x if self._memory.is_stable(x) else Builder(node).call(aten.clone.default, x))

    dequantize = quantize

    def norm_quantize(self, node: Node) -> None:
        x, weight, bias, eps, center, *_ = arguments(node).values()
        call = Builder(node).call
        shape = [call(aten.sym_size.int, x, -1)]
        if center:
            y = call(aten.layer_norm.default, x, shape, weight, bias, eps)
        else:
            y = call(aten.rms_norm.default, x, shape, weight, eps)
        replace_items(node, [y] * 4)

    def embedding(self, node: Node) -> None:
        given, call = arguments(node), Builder(node).call
        rows = call(stock_ops.lookup, given["indices"], *self._weight(node, given["width"]))
        replace(node, call(aten.to.dtype, rows, given["dtype"] or torch.float32))

    def attention(self, node: Node) -> None:
        replace(node, Builder(node).call(stock_ops.attention, *arguments(node).values()))

    def recurrent(self, node: Node) -> None:
        given, call = arguments(node), Builder(node).call
        size = len(constant_of(given["weight_scale"])) // GATE_COUNTS[given["mode"]]  # type: ignore[arg-type]
        weight = call(stock_ops.decode, *self._weight(node, size))
        rest = (weight, given["bias"], given["mode"], given["reverse"])
        replace(node, call(stock_ops.recurrent, *node.args[:4], *rest))


@graph_pass
def make_portable(module: GraphModule) -> None:
    rewriter = _Rewriter(Memory(module.graph))
    for node in list(module.graph.nodes):
        namespace, name = compat.overload_packet_name(node.target) if is_op(node) else ("aten", "")
        if namespace == "graph_quant" and hasattr(rewriter, name):
            getattr(rewriter, name)(node)
        elif namespace != "aten":
            raise GraphQuantError(
                f"{node.target} is not a stock op, so this model has no portable form; "
                "save it without portable=True"
            )
