"""Replaces spelled-out attention by the op that `fuse_attention` looks for."""

import functools
from typing import Any

from torch.fx import GraphModule, Node

from graph_quant.graph.editing import Builder, find, functional_pass, replace
from graph_quant.graph.effects import exposed_values
from graph_quant.graph.nodes import arguments, aten, calls, dtype_of, only_user, shape_of
from graph_quant.passes._patterns import ADD, KERNEL_FLOATS, MUL, is_float_cast


def _own_source(node: Any) -> Any:
    """Behind any casts, if nothing else reads it or them."""
    while isinstance(node, Node) and only_user(node):
        if not is_float_cast(node):
            return node
        node = node.args[0]
    return None


def _read_scores(node: Any) -> tuple[Node, float, list[Node]] | None:
    """The product, its scale, and what is added after scaling."""
    shape, scale = shape_of(node), 1.0
    biases: list[Any] = []
    while (node := _own_source(node)) and shape_of(node) == shape:
        if calls(node, aten.matmul.default):
            return node, scale, biases
        if not calls(node, ADD, MUL, aten.div.Tensor) or node.kwargs:
            break
        other = node.args[1]
        if node.target is ADD and scale == 1 and shape_of(other):
            biases.append(other)
        elif node.target is not ADD and isinstance(other, int | float) and other:
            scale *= other if node.target is MUL else 1 / other
        else:
            break
        node = node.args[0]
    return None


def _as_attention(output: Node) -> Node | None:
    weights, value = _own_source(output.args[0]), output.args[1]
    if not calls(weights, aten.softmax.int) or arguments(weights)["dim"] not in (-1, 3):
        return None
    if not (found := _read_scores(weights.args[0])):
        return None
    product, scale, biases = found
    query, turned = product.args
    q, k, v = (shape_of(x) or () for x in (query, turned, value))
    if not (len(q) == len(k) == 4 and q[:2] == k[:2] and v == (*k[:2], k[3], k[2])):
        return None
    dtypes = {dtype_of(x) for x in (query, value, *biases)}
    if (
        len(dtypes) > 1
        or dtype_of(query) not in KERNEL_FLOATS
        or any(len(shape_of(x) or ()) < 2 for x in biases)
    ):
        return None
    call = Builder(output).call
    is_transposed = calls(turned, aten.transpose.int) and {x % 4 for x in turned.args[1:]} == {2, 3}  # type: ignore[operator]
    key = turned.args[0] if is_transposed else call(aten.transpose.int, turned, 2, 3)  # type: ignore[union-attr]
    mask = functools.reduce(functools.partial(call, ADD), biases) if biases else None
    return call(aten.scaled_dot_product_attention.default, query, key, value, mask, scale=scale)


@functional_pass
def recognize_attention(module: GraphModule) -> None:
    """softmax(q @ k.T * scale + mask) @ v  ->  scaled_dot_product_attention(q, k, v, mask)"""
    exposed = exposed_values(module.graph)
    for node in find(module, aten.matmul.default):
        if node not in exposed and (single := _as_attention(node)) is not None:
            replace(node, single)
