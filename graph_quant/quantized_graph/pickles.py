"""A captured graph as plain data, which names none of graph-quant's modules or classes.

FX's own pickle traces the code again, which the guards would stop.
"""

import operator
from collections.abc import Callable
from typing import Any, TypedDict

import torch
from torch import fx, nn
from torch.fx.node import Target

from graph_quant._support.compat import torch_modules, torch_ops
from graph_quant.graph.constants import origins
from graph_quant.graph.guards import GUARDS
from graph_quant.graph.module import (
    Branch,
    CapturedModule,
    Member,
    add_members,
    make_runnable,
    own_attributes,
)
from graph_quant.graph.nodes import Described, described, module_path, set_module_path
from graph_quant.graph.origins import Origin
from graph_quant.ops import stock_ops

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
