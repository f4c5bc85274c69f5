"""The GraphModule that capture builds, and copies of it."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor, fx, nn

from graph_quant._support.compat import torch_modules, torch_ops
from graph_quant.graph.constants import origins
from graph_quant.graph.keywords import accept_keywords

# Set on the sides of a branch, whose keys the whole graph gives.
IS_SIDE = "graph_quant_is_side"

Member = nn.Module | Tensor | None


class CapturedModule(fx.GraphModule):
    """A GraphModule whose copies keep what the passes know, which FX's own would drop."""

    def __deepcopy__(self, memo: dict[int, object]) -> "CapturedModule":
        return _with_members(self, copy.deepcopy(torch_modules.members(self), memo))

    def __copy__(self) -> "CapturedModule":
        return copy_graph(self)


class Branch(nn.Module):
    """A `torch.cond` whose sides are graphs that the passes can reach."""

    def __init__(self, then: CapturedModule, otherwise: CapturedModule) -> None:
        super().__init__()
        self.then, self.otherwise = then, otherwise
        for side in (then, otherwise):
            vars(side)[IS_SIDE] = True

    def forward(self, condition: Tensor | bool, *operands: object) -> object:
        if torch_ops.is_traced():
            return torch.cond(condition, self.then, self.otherwise, operands)
        return self.then(*operands) if condition else self.otherwise(*operands)


def own_attributes(module: nn.Module) -> dict[str, object]:
    """Returns the attributes that graph-quant has put on the module, such as its summary."""
    return {name: x for name, x in vars(module).items() if name.startswith("graph_quant_")}


def add_members(owner: nn.Module, members: Mapping[str, Member]) -> None:
    for name, member in members.items():
        if isinstance(member, nn.Module):
            owner.add_module(name, member)
        else:
            owner.register_buffer(name, member)


def make_runnable(module: CapturedModule) -> CapturedModule:
    """Generates the code of a module whose graph has just been filled."""
    module.recompile()
    accept_keywords(module, (node.target for node in module.graph.find_nodes(op="placeholder")))
    return module.eval()


def _with_members(module: fx.GraphModule, members: Mapping[str, Member]) -> CapturedModule:
    # Each GraphModule has a class of its own, below the one that it was built as.
    kind = type(module).__bases__[0] if isinstance(module, CapturedModule) else CapturedModule
    duplicate = kind(nn.Module(), fx.Graph())
    add_members(duplicate, members)
    vars(duplicate).update(own_attributes(module))
    duplicate.meta = {key: copy.copy(value) for key, value in module.meta.items()}
    copies: dict[fx.Node, fx.Node] = {}
    for node in module.graph.nodes:
        copies[node] = duplicate.graph.node_copy(node, copies.__getitem__)
    return make_runnable(duplicate)


def _copy_member(member: Member) -> Member:
    """Copies a branch or one of FX's containers, which passes change. Layers are shared."""
    if isinstance(member, Branch):
        return Branch(copy_graph(member.then), copy_graph(member.otherwise))
    if type(member) is not nn.Module:
        return member
    container = nn.Module()
    add_members(container, _copied_members(member))
    return container


def _copied_members(module: nn.Module) -> dict[str, Member]:
    return {name: _copy_member(member) for name, member in torch_modules.members(module).items()}


def copy_graph(module: fx.GraphModule) -> CapturedModule:
    """Returns a copy of the graph over the same tensors, with what the passes know about it."""
    return _with_members(module, _copied_members(module))


def with_own_state(module: fx.GraphModule) -> CapturedModule:
    """Returns a copy that can be called without changing the original's state."""
    duplicate = copy_graph(module)
    for name, origin in origins(duplicate).items():
        if origin.is_state and hasattr(duplicate, name):
            setattr(duplicate, name, getattr(duplicate, name).clone())
    return duplicate
