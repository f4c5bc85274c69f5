"""Reading nodes: their arguments, and what capture knew of their values."""

import inspect
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import Argument

from graph_quant._support.calls import Function
from graph_quant._support.compat import torch_ops, torch_shapes
from graph_quant._support.tensors import axis_order, is_dense
from graph_quant.graph.observed import Observed, Size
from graph_quant.ops.spec import SPECS, OpSpec

aten: Any = torch.ops.aten


def calls(node: Argument, *targets: object) -> TypeGuard[Node]:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def is_op(node: Node) -> bool:
    return node.op == "call_function" and isinstance(node.target, torch_ops.OpOverload)


def is_our_op(node: Node) -> bool:
    return is_op(node) and str(node.target).startswith("graph_quant.")


def op_of(node: Node) -> torch_ops.OpOverload:
    assert isinstance(node.target, torch_ops.OpOverload), node
    return node.target


def function_of(node: Node) -> Function:
    assert not isinstance(node.target, str), node
    return node.target


def input_of(node: Node) -> Node:
    """Returns the first argument of an op that always takes a tensor there."""
    source = node.args[0]
    assert isinstance(source, Node), node
    return source


def arguments(node: Node) -> dict[str, Any]:
    """Returns an op's or a function's arguments by name, defaults included."""
    if inspect.isfunction(node.target):
        bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        return dict(bound.arguments)
    return torch_ops.named_arguments(op_of(node), node.args, node.kwargs)


def spec_of(node: Node) -> OpSpec | None:
    """Returns a call of one of our ops as its spec, whose attributes are the node's arguments."""
    if not is_our_op(node):
        return None
    _, name = torch_ops.overload_packet_name(op_of(node))
    return SPECS[name](**arguments(node))


def only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def item_of(node: Argument, index: int) -> Node | None:
    """Returns `source` if the node is `source[index]`."""
    if calls(node, operator.getitem) and node.args[1] == index and isinstance(node.args[0], Node):
        return node.args[0]
    return None


class Described(NamedTuple):
    """The shape, dtype and memory order that a finished graph keeps in place of a fake tensor."""

    sizes: tuple[int | str, ...]
    dtype: torch.dtype
    order: list[int] | None = None


def _value(node: Argument) -> Tensor | Described | Observed | None:
    if not isinstance(node, Node):
        return None
    value = node.meta.get("val")
    if value is None and node.op == "get_attr":
        value = getattr(node.graph.owning_module, str(node.target), None)
    return value if isinstance(value, Tensor | Described | Observed) else None


def described(node: Node) -> Described | None:
    value = _value(node)
    if not isinstance(value, Tensor):
        return value if isinstance(value, Described) else None
    symbols = map(torch_shapes.symbol_of, value.shape)
    sizes = tuple(x if isinstance(x, int) else str(x) for x in symbols)
    return Described(sizes, value.dtype, order_at(node))


def shape_of(node: Argument) -> tuple[Any, ...] | None:
    """Returns a value's sizes, or None if they are unknown.

    They are ints and sympy expressions, so that comparing them assumes nothing; or observed sizes,
    which record each assumption as a guard.
    """
    value = _value(node)
    if isinstance(value, Observed):
        return value.shape
    if isinstance(value, Described):
        # Slow to import, and a saved model needs none of it.
        import sympy

        return tuple(x if isinstance(x, int) else sympy.Symbol(x) for x in value.sizes)
    return None if value is None else tuple(torch_shapes.symbol_of(size) for size in value.shape)


def is_fixed(size: object) -> bool:
    """Whether a pass may take the size as a number. An observed size is fixed from then on."""
    return isinstance(size, int) or (isinstance(size, Size) and int(size) == size)


def dtype_of(node: Argument) -> torch.dtype | None:
    value = _value(node)
    return None if value is None else value.dtype


def same_shape_and_dtype(a: Argument, b: Argument) -> bool:
    return shape_of(a) is not None and (shape_of(a), dtype_of(a)) == (shape_of(b), dtype_of(b))


def module_path(node: Node) -> str | None:
    """Returns the name of the source model's innermost module that ran this node."""
    stack = node.meta.get("nn_module_stack")
    return str(next(reversed(stack.values()))[0]) if stack else None


def set_module_path(node: Node, path: str | None) -> None:
    if path is not None:
        node.meta["nn_module_stack"] = {path: (path, "")}


def order_at(node: Argument) -> list[int] | None:
    """Returns the memory order of a dense value's axes, if it is known."""
    value = _value(node)
    if isinstance(value, Observed | Described):
        return value.order
    if not isinstance(value, Tensor) or value.layout != torch.strided:
        return None
    shape = [*map(torch_shapes.example_size, value.shape)]
    strides = [*map(torch_shapes.example_size, value.stride())]
    if None in (*shape, *strides):
        return None
    stand_in = torch.empty_strided(shape, strides, device="meta")
    return axis_order(stand_in) if is_dense(stand_in) else None


def is_contiguous(node: Node) -> bool:
    order = order_at(node)
    return order is not None and order == sorted(order)


def retarget(node: Node, target: Function) -> Node:
    """Replaces a node by one with another target. FX indexes by target, so cannot set one."""
    with node.graph.inserting_before(node):
        new = node.graph.call_function(target, node.args, node.kwargs)
    new.meta = node.meta
    node.replace_all_uses_with(new)
    node.graph.erase_node(node)
    return new


def signature(value: object) -> Hashable:
    """Returns a key that is equal for fake values which no op can tell apart."""
    if isinstance(value, Tensor):
        sizes = (*value.shape, *value.stride()) if value.layout == torch.strided else (id(value),)
        return value.dtype, value.device, *map(torch_shapes.symbol_of, sizes)
    if isinstance(value, torch_shapes.SYMBOLIC):
        return torch_shapes.symbol_of(value)
    return repr(value)


def rank_of(node: Argument) -> int:
    """Returns a value's number of axes, or 0 if its shape is unknown."""
    return len(shape_of(node) or ())


def set_arguments(node: Node, **changes: Argument) -> None:
    node.args = tuple((arguments(node) | changes).values())
    node.kwargs = {}
