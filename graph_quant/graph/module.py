"""The GraphModule that capture builds."""

import copy
import functools
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import fx, nn

from graph_quant._support import compat
from graph_quant.graph.constants import origins
from graph_quant.graph.keywords import accept_keywords
from graph_quant.graph.nodes import Described, described, module_path, set_module_path
from graph_quant.graph.origins import Origin

# Set on a graph whose `state_dict` has the source model's keys.
HAS_KEYS = "graph_quant_has_keys"
# Set on the sides of a branch, whose keys the whole graph gives.
IS_SIDE = "graph_quant_is_side"


class CapturedModule(fx.GraphModule):
    """Pickles node by node. FX's own way traces the code again, which the guards would stop."""

    def __reduce__(self) -> Any:
        return restore, _parts(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CapturedModule":
        nodes, members, *rest = _parts(self)
        return restore(nodes, copy.deepcopy(members, memo), *rest)

    def __copy__(self) -> "CapturedModule":
        return copy_graph(self)

    def recompile(self) -> Any:
        """A call runs the graph with its ops bundled. Whatever traces or watches it sees them."""
        code = super().recompile()
        plain = type(self).forward
        made: list[Any] = []

        @functools.wraps(plain)
        def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if compat.is_watched():
                return plain(self, *args, **kwargs)
            if not made:
                # That module runs the passes, which import this one.
                from graph_quant.passes.for_running import running_graph

                made.append(as_function(running_graph(self)))
            return made[0](self, *args, **kwargs)

        type(self).forward = forward
        return code


def as_function(graph: fx.Graph) -> Any:
    """It takes the holder of the graph's attributes first."""
    code = graph.python_code("self")
    scope = dict(code.globals)
    exec(compile(code.src, "<graph_quant graph>", "exec"), scope)
    return scope["forward"]


def copy_graph(module: fx.GraphModule) -> CapturedModule:
    """A graph of its own over the same tensors, with what the passes know about it."""
    nodes, members, *rest = _parts(module)
    for name, member in members.items():
        if isinstance(member, Branch):
            members[name] = Branch(copy_graph(member.then), copy_graph(member.otherwise))
        elif isinstance(member, nn.Module):
            members[name] = _copy_containers(member)
    duplicate = restore(nodes, members, *rest)
    duplicate.meta = {key: copy.copy(value) for key, value in module.meta.items()}
    for new, old in zip(duplicate.graph.nodes, module.graph.nodes, strict=True):
        new.meta = dict(old.meta)
    return duplicate


def _copy_containers(member: nn.Module) -> nn.Module:
    """The passes prune FX's own containers, and share the layers in them."""
    if type(member) is not nn.Module:
        return member
    duplicate = nn.Module()
    for name, inner in compat.members(member).items():
        _add_member(duplicate, name, _copy_containers(inner) if type(inner) is nn.Module else inner)
    return duplicate


def _add_member(owner: nn.Module, name: str, member: Any) -> None:
    (owner.add_module if isinstance(member, nn.Module) else owner.register_buffer)(name, member)


class Branch(nn.Module):
    """`torch.cond`, with each side a graph that the passes can reach."""

    def __init__(self, then: CapturedModule, otherwise: CapturedModule) -> None:
        super().__init__()
        self.then, self.otherwise = then, otherwise
        for side in (then, otherwise):
            vars(side)[IS_SIDE] = True

    def forward(self, condition: Any, *operands: Any) -> Any:
        if compat.is_traced():
            return torch.cond(condition, self.then, self.otherwise, operands)
        return self.then(*operands) if condition else self.otherwise(*operands)


@dataclass(frozen=True)
class NodeName:
    name: str


@dataclass(frozen=True)
class OpName:
    path: str


def _describe(node: fx.Node) -> tuple[Any, ...]:
    target: Any = node.target
    if isinstance(target, compat.OpOverload):
        target = OpName(str(target))

    def by_name(used: fx.Node) -> Any:
        return NodeName(used.name)

    args, kwargs = fx.map_arg((node.args, node.kwargs), by_name)
    return node.op, target, args, kwargs, node.name, node.type


def _parts(module: fx.GraphModule) -> tuple[Any, ...]:
    """The arguments of `restore`."""
    attributes = {name: x for name, x in vars(module).items() if name.startswith("graph_quant_")}
    attributes.pop(HAS_KEYS, None)
    facts = {
        "origins": {name: origin.to_plain() for name, origin in origins(module).items()},
        "nodes": [
            (module_path(node), (value := described(node)) and tuple(value))
            for node in module.graph.nodes
        ],
        "has_keys": HAS_KEYS in vars(module),
        "guards_gradients": True,
    }
    return [*map(_describe, module.graph.nodes)], compat.members(module), attributes, facts


def restore(
    nodes: list[tuple[Any, ...]],
    members: dict[str, Any],
    attributes: dict[str, Any],
    facts: dict[str, Any] | None = None,
) -> CapturedModule:
    """Saved pickles name this function and the classes above, so none may move.

    Those of format 1 have no `facts`, and keep that format's keys.
    """
    module, by_name = CapturedModule(nn.Module(), fx.Graph()), {}
    for name, member in members.items():
        _add_member(module, name, member)
    vars(module).update(attributes)
    for op, target, args, kwargs, name, annotation in nodes:
        if isinstance(target, OpName):
            target = reduce(getattr, target.path.split("."), torch.ops)
        args, kwargs = fx.node.map_aggregate(
            (args, kwargs), lambda item: by_name[item.name] if isinstance(item, NodeName) else item
        )
        by_name[name] = module.graph.create_node(op, target, args, kwargs, name, annotation)
    if facts:
        origins(module).update({k: Origin.from_plain(x) for k, x in facts["origins"].items()})
        for node, (path, value) in zip(module.graph.nodes, facts["nodes"], strict=True):
            set_module_path(node, path)
            node.meta.update({"val": Described(*value)} if value else {})
    if not (facts and "guards_gradients" in facts):
        # The passes import this module.
        from graph_quant.passes.guard_gradients import guard_gradients

        guard_gradients(module)
    module.recompile()
    accept_keywords(module, (node.target for node in module.graph.find_nodes(op="placeholder")))
    # That module runs the passes, which import this one.
    from graph_quant.state import graph as state

    if facts is None:
        state.fix_schemes(module)
    elif facts["has_keys"]:
        state.use_source_keys(module)
    return module.eval()


def with_own_state(module: fx.GraphModule) -> CapturedModule:
    """A copy that can be called without moving the original's state on."""
    duplicate = copy_graph(module)
    for name, origin in origins(duplicate).items():
        if origin.is_state and hasattr(duplicate, name):
            setattr(duplicate, name, getattr(duplicate, name).clone())
    return duplicate
