"""Runs scaled dot-product attention on the native op, straight from the projections."""

import math
from typing import Any

import torch
from torch.fx import GraphModule, Node

from graph_quant.graph.editing import Builder, find, functional_pass, graph_pass, replace
from graph_quant.graph.nodes import arguments, aten, calls, dtype_of, is_fixed, only_user, shape_of
from graph_quant.ops import ops
from graph_quant.passes._heads import COPIES, as_heads, as_rows, swaps_heads_and_length, uncopied


def _before_repeat(node: Node) -> Node:
    """Undoes the repetition of keys and values for grouped queries."""
    expanded = uncopied(node.args[0]) if calls(node, aten.reshape.default) else None
    if not calls(expanded, aten.expand.default):
        return node
    spread: Any = expanded.args[0]
    if not calls(spread, aten.unsqueeze.default) or arguments(spread)["dim"] != 2:
        return node
    source: Any = spread.args[0]
    before, during, after = shape_of(source), shape_of(expanded), shape_of(node)
    if not (before and during and after) or len(before) != 4 or len(during) != 5:
        return node
    repeats = during[:2] + during[3:] == before and after == (
        before[0],
        during[1] * during[2],
        *before[2:],
    )
    return source if repeats else node


def _in_place(builder: Builder, heads: Node) -> Node:
    """The kernel reads a cache as it lies."""
    heads = uncopied(heads)
    return as_rows(builder, heads) if swaps_heads_and_length(heads) else heads


def _unscaled(query: Node, scale: float) -> tuple[Node, float]:
    """A power of two moves from the queries to the scores without changing a bit."""
    if calls(query, aten.mul.Tensor):
        source, factor = query.args
        is_exact = (
            isinstance(factor, float) and math.frexp(factor)[0] == 0.5 and 2**-8 <= factor < 1
        )
        if is_exact and dtype_of(source) == dtype_of(query) == torch.float32:
            return source, scale * factor  # type: ignore[return-value, operator]
    return query, scale


def _fits(given: dict[str, Any], key: Node, value: Node) -> bool:
    q, k, mask = shape_of(given["query"]), shape_of(key), given["attn_mask"]
    if not (q and k) or len(q) != 4 or len(k) != 4 or shape_of(value) != k or q[0] != k[0]:
        return False
    if not all(map(is_fixed, (q[1], q[3], k[1]))) or q[1] % k[1] or not q[3]:
        return False
    if mask is not None and (given["is_causal"] or (shape_of(mask) or (None,))[-1] != k[2]):
        return False
    is_plain = not given["dropout_p"] and not isinstance(given["scale"], Node)
    is_plain = is_plain and isinstance(given["is_causal"], bool)
    return is_plain and dtype_of(given["query"]) != torch.float64


def _rejoined(node: Node) -> Node | None:
    """The node that turns the result back into (batch, length, heads * size), if it is alone."""
    shape, user = shape_of(node) or (), only_user(node)
    if user is None or not swaps_heads_and_length(user):
        return None
    user = only_user(user)
    while calls(user, *COPIES):
        user = only_user(user)
    joins = calls(user, aten.reshape.default, aten.flatten.using_ints)
    return user if joins and shape_of(user) == (shape[0], shape[2], shape[1] * shape[3]) else None


@functional_pass
def fuse_attention(module: GraphModule) -> None:
    """merge_heads(sdpa(split_heads(q), split_heads(k), split_heads(v)))  ->  attention(q, k, v)"""
    for node in find(module, aten.scaled_dot_product_attention.default):
        given = arguments(node)
        key, value = (_before_repeat(given[name]) for name in ("key", "value"))
        if shape_of(key) != shape_of(value):
            key, value = given["key"], given["value"]
        if not _fits(given, key, value):
            continue
        builder, (_, heads, _, size) = Builder(node), shape_of(given["query"]) or (0, 0, 0, 0)
        rows = [as_rows(builder, given["query"]), *(_in_place(builder, x) for x in (key, value))]
        scale = 1 / math.sqrt(size) if given["scale"] is None else float(given["scale"])
        rows[0], scale = _unscaled(rows[0], scale)
        fused = builder.call(
            ops.attention.default, *rows, given["attn_mask"], size, scale, given["is_causal"]
        )
        if joined := _rejoined(node):
            replace(joined, fused)
        else:
            replace(node, as_heads(builder, fused, heads, size))


@graph_pass
def narrow_attention(module: GraphModule) -> None:
    """Lets fused attention multiply in bfloat16."""
    for node in find(module, ops.attention.default):
        node.args, node.kwargs = tuple((arguments(node) | {"bfloat16": True}).values())[:-1], {}
