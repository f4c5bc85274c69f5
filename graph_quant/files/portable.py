"""Rewrites a quantized graph or model in stock ATen ops. Its weights stay quantized."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from graph_quant._support.compat import torch_modules
from graph_quant._support.copying import copy_model
from graph_quant._support.errors import GraphQuantError
from graph_quant.eager.convolution import QuantizedConvolution
from graph_quant.eager.matrices import Matrix, Table
from graph_quant.eager.recurrent import Direction
from graph_quant.files.portable_weight import PortableWeight, Use, portable_weight, prepared_weight
from graph_quant.graph.constants import origin_of
from graph_quant.graph.editing import Builder, graph_pass, replace, tidy
from graph_quant.graph.nodes import arguments, aten, is_op, spec_of
from graph_quant.graph.origins import Origin
from graph_quant.graph.weights import LayerNodes, stored_rotation
from graph_quant.ops import stock_ops
from graph_quant.passes._linears import layers_in, window_in
from graph_quant.passes._unfusing import Unfuser
from graph_quant.passes.guard_gradients import remove_gradient_guards
from graph_quant.record import attach_summary, own_summary

_Made = TypeVar("_Made")


class PortableRewriter(Unfuser):
    """A rewriter that decodes each weight at its use, for files that run nothing as they load."""

    def __init__(self, module: GraphModule) -> None:
        super().__init__(module)
        self._made: dict[Hashable, Any] = {}

    def once(self, key: Hashable, make: Callable[[], _Made]) -> _Made:
        """Returns what `make` gave when this key first came up."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def run(self) -> None:
        # Stock ops pass gradients on.
        remove_gradient_guards(self.module.graph)
        super().run()
        for node in list(self.module.graph.nodes):
            if (spec := spec_of(node)) and (stock_form := spec.stock_form):
                replace(node, Builder(node).call(stock_form, *arguments(node).values()))

    def _portable(self, layer: LayerNodes, width: int) -> PortableWeight:
        key = "weight", layer.codes.target
        return self.once(key, lambda: portable_weight(*layer.tensors(), width))

    def parts(self, node: Node, layer: LayerNodes, width: int) -> list[Node | int | None]:
        """Returns the arguments of `stock_ops.decode`."""
        weight = self._portable(layer, width)

        def constant(part: str) -> Node | None:
            if (tensor := getattr(weight, part)) is None:
                return None
            origin = Origin(f"{layer.codes.target}_portable_{part}")
            return self.once(origin, lambda: Builder(node).constant(tensor, origin))

        return [constant("codes"), constant("scale"), constant("zero_point"), width]

    def rotation_of(self, node: Node, layer: LayerNodes) -> Node | None:
        name = origin_of(layer.codes).rotation
        return None if name is None else Builder(node).attribute(name)

    def hadamard_matrices(self, node: Node, layer: LayerNodes) -> list[Node] | None:
        """Returns the `matrices` of `stock_ops.rotate`. With None, each call makes its own."""
        return None

    def _unrotated(self, node: Node, layer: LayerNodes, rows: Node) -> Node:
        rotation = self.rotation_of(node, layer)
        if rotation is None:
            return rows
        matrices = self.hadamard_matrices(node, layer)
        return Builder(node).call(stock_ops.unrotate_weight, rows, rotation, matrices)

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
        given, call = arguments(node), Builder(node).call
        layer = layers_in(node)[0]
        rows = call(stock_ops.lookup, given["indices"], *self.parts(node, layer, given["width"]))
        rows = self._unrotated(node, layer, rows)
        replace(node, call(aten.to.dtype, rows, given["dtype"] or torch.float32))

    def attention(self, node: Node) -> None:
        given, call = arguments(node), Builder(node).call
        common = [given[name] for name in ("query", "key", "value", "mask", "head_size", "scale")]
        if given["cap"] or given["sinks"]:
            stock = call(stock_ops.spelled_out_attention, *common, given["cap"], given["sinks"])
        else:
            stock = call(stock_ops.attention, *common, given["causal"])
        replace(node, stock)

    def rms_norm(self, builder: Builder, given: dict[str, Any]) -> Node:
        return builder.call(stock_ops.norm, given["x"], given["weight"], None, given["eps"], False)


class _PreparingRewriter(PortableRewriter):
    """The rewriter for TorchScript, where each weight is a module that is prepared on loading."""

    def _prepared(self, node: Node, layer: LayerNodes, width: int, use: Use) -> Node:
        name = f"{layer.codes.target}_for_{use.name.lower()}".replace(".", "_")
        if not hasattr(self.module, name):
            # A lookup in a tied table reads the same tensors, so the file holds them once.
            weight = self._portable(layer, width)
            self.module.add_module(name, prepared_weight(weight, stored_rotation(layer.codes), use))
        return Builder(node).attribute(name)

    def float_weight(self, node: Node, layer: LayerNodes, width: int) -> Node:
        return Builder(node).method("dense", self._prepared(node, layer, width, Use.FLOATS))

    def product(self, node: Node, x: Node, layer: LayerNodes) -> Node:
        given, builder = arguments(node), Builder(node)
        width = given["in_features"]
        dtype = given.get("dtype")
        if window := window_in(node):
            rows = self.float_weight(node, layer, width)
            y = builder.call(stock_ops.rotated_convolution, x, rows, layer.bias, *window, None)
        else:
            weight = self._prepared(node, layer, width, Use.LINEARS)
            # The layers that one node has merged share their rotation.
            shared = self.once(node, lambda: builder.method("quantized", weight, x))
            y = builder.method("linear", weight, x, layer.bias, shared)
        return y if dtype is None else builder.call(aten.to.dtype, y, dtype)


@graph_pass
def make_portable(module: GraphModule, *, for_torchscript: bool) -> None:
    rewriter = _PreparingRewriter if for_torchscript else PortableRewriter
    rewriter(module).run()
    tidy(module)
    for node in filter(is_op, module.graph.nodes):
        if not str(node.target).startswith("aten."):
            raise GraphQuantError(
                f"{node.target} is not a stock op, so this model has no portable form; "
                "save it without portable=True"
            )
    # Each side of a branch too, since it is lowered alone.
    record = own_summary(module)
    record.portable = True
    attach_summary(module, record)


class PortableMatrix(Matrix):
    def __init__(self, table: Table, use: Use) -> None:
        super().__init__((table.out_features, table.in_features), table.like.dtype)
        stored = portable_weight(table.codes, table.scale, table.blocks, table.in_features)
        self.weight = prepared_weight(stored, table.rotation, use)

    def lookup(self, indices: Tensor) -> Tensor:
        rows: Tensor = self.weight.lookup(indices)
        return rows.to(self.like.dtype)

    def dense(self) -> Tensor:
        rows: Tensor = self.weight.dense()
        return rows

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        y: Tensor = self.weight.linear(x, bias)
        return y


def _use_by(owner: nn.Module) -> Use:
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag):
        return Use.LOOKUPS
    needs_floats = isinstance(owner, Direction | QuantizedConvolution | nn.RNNBase | nn.RNNCellBase)
    # A mixture keeps its weights in a dict.
    return Use.FLOATS if needs_floats or isinstance(owner, nn.ModuleDict) else Use.LINEARS


def portable_copy(model: nn.Module) -> nn.Module:
    model = copy_model(model)
    holders: dict[Table, list[tuple[nn.Module, str]]] = defaultdict(list)
    for owner in model.modules():
        for name, member in torch_modules.members(owner).items():
            if isinstance(member, Table):
                holders[member].append((owner, name))
    for table, owners in holders.items():
        matrix = PortableMatrix(table, max(_use_by(owner) for owner, _ in owners))
        for owner, name in owners:
            setattr(owner, name, matrix)
    return model
