"""A captured graph as plain data, which names none of graph-quant's modules or classes.

FX's own pickle traces the code again, which the guards would stop.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, TypedDict

import torch
from torch import fx, nn
from torch.fx import GraphModule, Node
from torch.fx.node import Target

from graph_quant._support.compat import torch_modules, torch_ops
from graph_quant.graph.constants import origin_of, origins
from graph_quant.graph.editing import Builder, find, graphs_of, replace, tidy
from graph_quant.graph.guards import GUARDS
from graph_quant.graph.module import (
    Branch,
    CapturedModule,
    Member,
    add_members,
    copy_graph,
    make_runnable,
    own_attributes,
)
from graph_quant.graph.nodes import (
    Described,
    arguments,
    aten,
    calls,
    described,
    module_path,
    set_module_path,
)
from graph_quant.graph.origins import Origin
from graph_quant.graph.weights import LayerNodes
from graph_quant.ops import ops, stock_ops
from graph_quant.passes._linears import FLOAT_PRODUCTS, layers_in, window_in
from graph_quant.passes._unfusing import Unfuser

# A target of ours is stored as its group and its name there, so these names must stay.
_FINDERS: dict[str, Callable[[str], Target]] = {
    "op": lambda name: operator.attrgetter(name)(torch.ops),
    "guard": {guard.__name__: guard for guard in GUARDS}.__getitem__,
    "stock_op": vars(stock_ops).__getitem__,
}


class PlainNode(TypedDict):
    op: str
    target: Target | tuple[str, str]
    # No graph holds a frozenset, so one with a name in it stands for that node.
    arguments: Any
    name: str
    annotation: object
    module_path: str | None
    # The fields of a `Described`.
    value: tuple[Any, ...] | None


class PlainGraph(TypedDict):
    nodes: list[PlainNode]
    # A branch is the pair of its sides.
    members: "dict[str, Member | tuple[PlainGraph, PlainGraph]]"
    attributes: dict[str, object]
    origins: dict[str, dict[str, Any]]


def _plain_target(target: Target) -> Target | tuple[str, str]:
    if isinstance(target, torch_ops.OpOverload):
        return "op", str(target)
    if isinstance(target, str):
        return target
    if target in GUARDS:
        return "guard", target.__name__
    is_stock_op = getattr(target, "__module__", None) == stock_ops.__name__
    return ("stock_op", target.__name__) if is_stock_op else target


def _plain_node(node: fx.Node) -> PlainNode:
    value = described(node)
    return PlainNode(
        op=node.op,
        target=_plain_target(node.target),
        arguments=fx.node.map_aggregate((node.args, node.kwargs), _plain_argument),
        name=node.name,
        annotation=node.type,
        module_path=module_path(node),
        value=None if value is None else tuple(value),
    )


def _plain_argument(argument: object) -> Any:
    return frozenset([argument.name]) if isinstance(argument, fx.Node) else argument


def to_plain(module: fx.GraphModule) -> PlainGraph:
    return PlainGraph(
        nodes=[_plain_node(node) for node in module.graph.nodes],
        members={
            name: (to_plain(x.then), to_plain(x.otherwise)) if isinstance(x, Branch) else x
            for name, x in torch_modules.members(module).items()
        },
        attributes=own_attributes(module),
        origins={name: origin.to_plain() for name, origin in origins(module).items()},
    )


def _add_nodes(graph: fx.Graph, plain_nodes: list[PlainNode]) -> None:
    nodes: dict[frozenset[str], fx.Node] = {}
    for plain in plain_nodes:
        target = plain["target"]
        if isinstance(target, tuple):
            group, name = target
            target = _FINDERS[group](name)
        args, kwargs = fx.node.map_aggregate(
            plain["arguments"], lambda x: nodes[x] if isinstance(x, frozenset) else x
        )
        node = graph.create_node(
            plain["op"], target, args, kwargs, plain["name"], plain["annotation"]
        )
        set_module_path(node, plain["module_path"])
        if plain["value"]:
            node.meta["val"] = Described(*plain["value"])
        nodes[frozenset([plain["name"]])] = node


def from_plain(plain: PlainGraph) -> CapturedModule:
    module = CapturedModule(nn.Module(), fx.Graph())
    members = {
        name: Branch(*map(from_plain, x)) if isinstance(x, tuple) else x
        for name, x in plain["members"].items()
    }
    add_members(module, members)
    vars(module).update(plain["attributes"])
    origins(module).update({name: Origin.from_plain(x) for name, x in plain["origins"].items()})
    _add_nodes(module.graph, plain["nodes"])
    return make_runnable(module)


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
