"""Reading nodes: their arguments, and what capture knew of their values."""

import operator
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.fx import Node

from graph_quant._support import compat

aten: Any = torch.ops.aten


def calls(node: Any, *targets: Any) -> TypeGuard[Node]:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def is_op(node: Node) -> bool:
    return node.op == "call_function" and isinstance(node.target, compat.OpOverload)


def arguments(node: Node) -> dict[str, Any]:
    """An op's arguments by their schema names, defaults included."""
    return {
        parameter.name: node.args[index]
        if index < len(node.args)
        else node.kwargs.get(parameter.name, parameter.default_value)
        for index, parameter in enumerate(compat.schema(node.target).arguments)
    }


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def item_of(node: Any, index: int) -> Node | None:
    """The node whose result `node` is item `index` of."""
    if calls(node, operator.getitem) and node.args[1] == index and isinstance(node.args[0], Node):
        return node.args[0]
    return None


def fake_tensor(node: Any) -> Tensor | None:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return value if isinstance(value, Tensor) else None


def shape_of(node: Any) -> tuple[Any, ...] | None:
    """Ints and sympy expressions, so that comparing them assumes nothing. None if unknown."""
    value = fake_tensor(node)
    return None if value is None else tuple(compat.symbol_of(size) for size in value.shape)


def dtype_of(node: Any) -> torch.dtype | None:
    value = fake_tensor(node)
    return None if value is None else value.dtype


def same_shape_and_dtype(a: Any, b: Any) -> bool:
    return shape_of(a) is not None and (shape_of(a), dtype_of(a)) == (shape_of(b), dtype_of(b))


def module_path(node: Node) -> str | None:
    """The name of the source model's innermost module that ran this node."""
    stack = node.meta.get("nn_module_stack")
    return str(next(reversed(stack.values()))[0]) if stack else None
