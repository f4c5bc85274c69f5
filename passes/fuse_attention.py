"""Runs scaled dot-product attention on the native op, straight from the projections."""

import math
from typing import Any

import torch
from torch.fx import GraphModule, Node

from graph_quant.graph.editing import Builder, find, functional_pass, replace
from graph_quant.graph.nodes import arguments, aten, calls, dtype_of, only_user, shape_of
from graph_quant.ops import ops

_COPIES = (aten.contiguous.default, aten.clone.default)


def _swaps_heads_and_length(node: Any) -> bool:
    if calls(node, aten.permute.default):
        return [axis % 4 for axis in arguments(node)["dims"]] == [0, 2, 1, 3]
    if calls(node, aten.transpose.int):
        return {arguments(node)["dim0"] % 4, arguments(node)["dim1"] % 4} == {1, 2}
    return False


def _before_repeat(node: Node) -> Node:
    """Undoes the repetition of keys and values for grouped queries."""
    expanded: Any = node.args[0] if calls(node, aten.reshape.default) else None
    while calls(expanded, *_COPIES):
        expanded = expanded.args[0]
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


def _as_rows(builder: Builder, heads: Any) -> Node:
    """(batch, heads, length, size) to (batch, length, heads * size)."""
    while calls(heads, *_COPIES):
        heads = heads.args[0]
    if not _swaps_heads_and_length(heads):
        return builder.call(
            aten.flatten.using_ints, builder.call(aten.transpose.int, heads, 1, 2), 2
        )
    split, shape = heads.args[0], shape_of(heads) or ()
    if calls(split, aten.reshape.default) and shape_of(split.args[0]) == (
        shape[0],
        shape[2],
        shape[1] * shape[3],
    ):
        rows: Node = split.args[0]  # type: ignore[assignment]
        return rows
    return builder.call(aten.flatten.using_ints, split, 2)


def _fits(given: dict[str, Any], key: Node, value: Node) -> bool:
    q, k, mask = shape_of(given["query"]), shape_of(key), given["attn_mask"]
    if not (q and k) or len(q) != 4 or len(k) != 4 or shape_of(value) != k or q[0] != k[0]:
        return False
    if not all(isinstance(size, int) for size in (q[1], q[3], k[1])) or q[1] % k[1] or not q[3]:
        return False
    if mask is not None and (given["is_causal"] or (shape_of(mask) or (None,))[-1] != k[2]):
        return False
    is_plain = not given["dropout_p"] and not isinstance(given["scale"], Node)
    return is_plain and dtype_of(given["query"]) != torch.float64


def _rejoined(node: Node) -> Node | None:
    """The node that turns the result back into (batch, length, heads * size), if it is alone."""
    shape, user = shape_of(node) or (), only_user(node)
    if user is None or not _swaps_heads_and_length(user):
        return None
    user = only_user(user)
    while calls(user, *_COPIES):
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
        rows = [_as_rows(builder, x) for x in (given["query"], key, value)]
        scale = 1 / math.sqrt(size) if given["scale"] is None else float(given["scale"])
        fused = builder.call(
            ops.attention.default, *rows, given["attn_mask"], size, scale, given["is_causal"]
        )
        if joined := _rejoined(node):
            replace(joined, fused)
        else:
            split = builder.call(aten.unflatten.int, fused, 2, [heads, size])
            replace(node, builder.call(aten.transpose.int, split, 1, 2))
