"""Grows key-value caches in place."""

from collections.abc import Collection
from typing import Any

from torch.fx import GraphModule, Node

from graph_quant.graph.editing import Builder, drop_dead_nodes, find, replace
from graph_quant.graph.effects import exposed_values, may_be_view
from graph_quant.graph.nodes import arguments, aten, calls, dtype_of, shape_of
from graph_quant.ops import ops
from graph_quant.passes._heads import COPIES, uncopied
from graph_quant.passes._patterns import KERNEL_FLOATS


def _views_of(node: Node) -> list[Node]:
    views = (user for user in node.users if user.op != "output" and may_be_view(user))
    return [node, *(x for view in views for x in _views_of(view))]


def grown_caches(module: GraphModule) -> dict[int, list[int]]:
    """For the place of each input that is appended to, the places of the result's views among
    the outputs."""
    inputs = module.graph.find_nodes(op="placeholder")
    outputs: Any = module.graph.output_node().args[0]
    grown = {}
    for node in find(module, ops.append.default):
        if node.args[0] in inputs:
            views = _views_of(node)
            grown[inputs.index(node.args[0])] = [i for i, x in enumerate(outputs) if x in views]
    return grown


def grow_caches(module: GraphModule, read_later: Collection[int]) -> None:
    """attention(q, cat([cache, k], 2), ...)  ->  attention(q, append(cache, k), ...)

    The result has other strides than `cat` gives. So it may go back to the model's caller, but
    not be among the outputs that are `read_later`, by code that was traced with those of `cat`.
    """
    outputs = module.graph.output_node().args[0]
    fixed, exposed = {outputs[index] for index in read_later}, exposed_values(module.graph)  # type: ignore[index]
    for node in find(module, aten.cat.default):
        given = arguments(node)
        parts = given["tensors"]
        if not (len(parts) == 2 and len(shape_of(parts[1]) or ()) == 4 and given["dim"] in (2, -2)):
            continue
        is_read = any(
            calls(user, ops.attention.default) and node in user.args[1:3] for user in node.users
        )
        is_grown_once = not any(calls(user, ops.append.default) for user in parts[0].users)
        is_cache = (parts[0].op == "placeholder" and is_grown_once) or shape_of(parts[0]) == (0,)
        fits = dtype_of(parts[0]) == dtype_of(parts[1]) in KERNEL_FLOATS
        if is_read and is_cache and fits and node in exposed and fixed.isdisjoint(_views_of(node)):
            # The op reads any strides.
            replace(node, Builder(node).call(ops.append.default, parts[0], uncopied(parts[1])))
    drop_dead_nodes(reversed(find(module, *COPIES)))
