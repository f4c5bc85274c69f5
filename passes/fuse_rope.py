"""Runs rotary position embedding on the native op."""

from torch.fx import GraphModule, Node
from torch.fx.node import Argument

from graph_quant.graph.editing import Builder, find, functional_pass, replace
from graph_quant.graph.effects import exposed_values
from graph_quant.graph.nodes import (
    arguments,
    aten,
    calls,
    dtype_of,
    is_fixed,
    order_at,
    rank_of,
    same_shape_and_dtype,
    shape_of,
)
from graph_quant.ops import ops
from graph_quant.passes._patterns import (
    ADD,
    KERNEL_FLOATS,
    Variable,
    as_heads,
    as_rows,
    match,
    unwidened,
)

_ROPE = Variable("x") * Variable("cos") + Variable("turned") * Variable("sin")


def _is_half(node: Argument, x: Node, which: int) -> bool:
    size = (shape_of(x) or (0,))[-1]
    if not calls(node, aten.slice.Tensor) or unwidened(node.args[0]) is not x:
        return False
    given = arguments(node)
    bounds = (given["start"], given["end"], given["step"])
    if given["dim"] not in (-1, 3) or any(isinstance(bound, Node) for bound in bounds):
        return False
    return range(size)[slice(*bounds)] == range(which * size // 2, (which + 1) * size // 2)


def _is_turned(node: Argument, x: Node) -> bool:
    """Whether a node is cat(-second half of x, first half of x)."""
    if not calls(node, aten.cat.default) or arguments(node)["dim"] not in (-1, 3):
        return False
    negated, *rest = arguments(node)["tensors"]
    is_pair = calls(negated, aten.neg.default) and len(rest) == 1
    return is_pair and _is_half(negated.args[0], x, 1) and _is_half(rest[0], x, 0)


def _without_heads(builder: Builder, table: Node) -> Node:
    """Returns a table of angles as (batch or 1, length or 1, size)."""
    rank = rank_of(table)
    if rank < 4:
        return table if rank == 3 else builder.call(aten.unsqueeze.default, table, 0)
    if calls(table, aten.unsqueeze.default) and arguments(table)["dim"] in (1, -3):
        return table.all_input_nodes[0]
    return builder.call(aten.select.int, table, 1, 0)


def _as_rope(node: Node) -> Node | None:
    found = match(_ROPE, node)
    shape = shape_of(node) or ()
    if not (found and len(shape) == 4 and is_fixed(shape[3]) and shape[3]):
        return None
    if calls(found["x"], aten.cat.default) and not calls(found["turned"], aten.cat.default):
        found = dict(zip(("turned", "sin", "x", "cos"), found.values(), strict=True))
    x, tables = found["x"], (found["cos"], found["sin"])
    table = shape_of(tables[0]) or ()
    if not (same_shape_and_dtype(x, node) and shape[3] % 2 == 0 and _is_turned(found["turned"], x)):
        return None
    fits = len(table) > 1 and table[-1] == shape[3] and shape_of(tables[1]) == table
    if not fits or any(dtype_of(y) not in KERNEL_FLOATS for y in (x, *tables)):
        return None
    builder = Builder(node)
    if table[-3:-2] in ((), (1,)) and is_fixed(shape[1]) and shape[1]:
        given = as_rows(builder, x), *(_without_heads(builder, y) for y in tables)
        return as_heads(builder, builder.call(ops.rope.default, *given), shape[1], shape[3])
    # The heads may also come after the positions.
    if len(table) == 4 and table[2] == 1 and is_fixed(shape[2]) and shape[2]:
        flat = (builder.call(aten.flatten.using_ints, y, 2) for y in (x, *tables))
        rows = builder.call(ops.rope.default, *flat)
        return builder.call(aten.unflatten.int, rows, 2, [shape[2], shape[3]])
    return None


@functional_pass
def fuse_rope(module: GraphModule) -> None:
    """Replaces spelled-out rotary position embedding by the `rope` op.

    x * cos + cat(-x[..., half:], x[..., :half]) * sin  ->  rope(x, cos, sin)
    """
    exposed = exposed_values(module.graph)
    for node in find(module, ADD):
        order = order_at(node) if node in exposed else None
        if (order or node not in exposed) and (fused := _as_rope(node)) is not None:
            replace(node, Builder(node).in_order(fused, order) if order else fused)
