"""The GraphModule that capture builds."""

import copy
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import fx, nn

from graph_quant._support import compat


class CapturedModule(fx.GraphModule):
    """Pickles node by node. FX's own way traces the code again, which the guards would stop."""

    def __reduce__(self) -> Any:
        parts = {**dict(self.named_buffers(recurse=False)), **dict(self.named_children())}
        attributes = {
            name: value for name, value in vars(self).items() if name.startswith("graph_quant_")
        }
        return restore, ([_describe(node) for node in self.graph.nodes], parts, attributes)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CapturedModule":
        nodes, parts, attributes = self.__reduce__()[1]
        return restore(nodes, copy.deepcopy(parts, memo), attributes)

    def __copy__(self) -> "CapturedModule":
        """A graph of its own over the same tensors, with what the passes know about it."""
        nodes, parts, attributes = self.__reduce__()[1]
        for name, part in parts.items():
            if isinstance(part, Branch):
                parts[name] = Branch(copy.copy(part.then), copy.copy(part.otherwise))
        duplicate = restore(nodes, parts, attributes)
        duplicate.meta = copy.deepcopy(self.meta)
        for new, old in zip(duplicate.graph.nodes, self.graph.nodes, strict=True):
            new.meta = dict(old.meta)
        return duplicate


class Branch(nn.Module):
    """`torch.cond`, with each side a graph that the passes can reach."""

    def __init__(self, then: CapturedModule, otherwise: CapturedModule) -> None:
        super().__init__()
        self.then, self.otherwise = then, otherwise

    def forward(self, condition: Any, *operands: Any) -> Any:
        if torch.compiler.is_compiling():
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


def restore(
    nodes: list[tuple[Any, ...]], parts: dict[str, Any], attributes: dict[str, Any]
) -> CapturedModule:
    """Saved pickles name this function and the classes above, so none may move."""
    module, by_name = CapturedModule(nn.Module(), fx.Graph()), {}
    for name, part in parts.items():
        (module.add_module if isinstance(part, nn.Module) else module.register_buffer)(name, part)
    vars(module).update(attributes)
    for op, target, args, kwargs, name, annotation in nodes:
        if isinstance(target, OpName):
            target = reduce(getattr, target.path.split("."), torch.ops)
        args, kwargs = fx.node.map_aggregate(
            (args, kwargs), lambda item: by_name[item.name] if isinstance(item, NodeName) else item
        )
        by_name[name] = module.graph.create_node(op, target, args, kwargs, name, annotation)
    module.recompile()
    return module.eval()
