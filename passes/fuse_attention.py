"""Runs scaled dot-product attention on the native op, straight from the projections."""

import math
import platform
from typing import Any

import torch
from torch.fx import GraphModule, Node

from graph_quant.config import Config
from graph_quant.graph.editing import Builder, find, functional_pass, graph_pass, replace
from graph_quant.graph.nodes import (
    arguments,
    aten,
    calls,
    dtype_of,
    input_of,
    is_fixed,
    only_user,
    set_arguments,
    shape_of,
)
from graph_quant.ops import ops
from graph_quant.passes._patterns import (
    COPIES,
    as_heads,
    as_rows,
    rows_shape,
    swaps_heads_and_length,
    uncopied,
)
from graph_quant.passes._rowwise import QUANTIZING

_QUANTIZE_THEIR_INPUT = (*QUANTIZING, ops.dynamic_linear.default, ops.static_linear.default)


def _before_repeat(node: Node) -> Node:
    """Undoes the repetition of keys and values for grouped queries."""
    expanded = uncopied(input_of(node)) if calls(node, aten.reshape.default) else None
    if not calls(expanded, aten.expand.default):
        return node
    spread = input_of(expanded)
    if not calls(spread, aten.unsqueeze.default) or arguments(spread)["dim"] != 2:
        return node
    source = input_of(spread)
    before, during, after = shape_of(source), shape_of(expanded), shape_of(node)
    if not (before and during and after) or len(before) != 4 or len(during) != 5:
        return node
    only_repeats = during[:2] + during[3:] == before
    joins_heads = only_repeats and after == (before[0], during[1] * during[2], *before[2:])
    return source if joins_heads else node


def _in_place(builder: Builder, heads: Node) -> Node:
    """Returns keys or values in the layout that they have, since the kernel reads both."""
    heads = uncopied(heads)
    return as_rows(builder, heads) if swaps_heads_and_length(heads) else heads


def _unscaled(query: Node, scale: float) -> tuple[Node, float]:
    """Moves a power of two from the queries to the scale, which changes no bit."""
    if not calls(query, aten.mul.Tensor):
        return query, scale
    source, factor = arguments(query).values()
    is_exact = isinstance(factor, float) and math.frexp(factor)[0] == 0.5 and 2**-8 <= factor < 1
    if is_exact and dtype_of(source) == dtype_of(query) == torch.float32:
        return source, scale * factor
    return query, scale


def _fits(given: dict[str, Any], key: Node, value: Node) -> bool:
    q, k, v = map(shape_of, (given["query"], key, value))
    mask = given["attn_mask"]
    if not (q and k and v and len(q) == len(k) == len(v) == 4) or v[:3] != k[:3] or q[0] != k[0]:
        return False
    if not all(map(is_fixed, (q[1], q[3], k[1], v[3]))) or q[1] % k[1]:
        return False
    if not 0 < int(v[3]) <= int(q[3]):
        return False
    if mask is not None and (given["is_causal"] or (shape_of(mask) or (None,))[-1] != k[2]):
        return False
    is_plain = not given["dropout_p"] and not isinstance(given["scale"], Node)
    is_plain = is_plain and isinstance(given["is_causal"], bool)
    return is_plain and dtype_of(given["query"]) != torch.float64


def _rejoined(node: Node) -> Node | None:
    """Returns the result's only reader, if that reshapes it to (batch, length, heads * size)."""
    user = only_user(node)
    if user is None or not swaps_heads_and_length(user):
        return None
    user = only_user(user)
    while calls(user, *COPIES):
        user = only_user(user)
    joins = calls(user, aten.reshape.default, aten.flatten.using_ints)
    return user if joins and shape_of(user) == rows_shape(node) else None


def replace_attention(
    node: Node, given: dict[str, Any], cap: float = 0.0, sinks: Node | None = None
) -> None:
    """Replaces an attention if the op can take it. `given` has the arguments of ATen's op."""
    key, value = (_before_repeat(given[name]) for name in ("key", "value"))
    if (shape_of(key) or ())[:3] != (shape_of(value) or ())[:3]:
        key, value = given["key"], given["value"]
    if not _fits(given, key, value):
        return
    builder = Builder(node)
    _, heads, _, size = shape_of(given["query"]) or ()
    value_size = (shape_of(value) or ())[3]
    is_narrower = value_size != size
    if is_narrower:
        value = builder.call(aten.pad.default, uncopied(value), [0, int(size) - int(value_size)])
    query = as_rows(builder, given["query"])
    key, value = (_in_place(builder, x) for x in (key, value))
    scale = 1 / math.sqrt(size) if given["scale"] is None else float(given["scale"])
    query, scale = _unscaled(query, scale)
    tensors = {"query": query, "key": key, "value": value, "mask": given["attn_mask"]}
    settings = {"head_size": size, "scale": scale, "causal": given["is_causal"], "cap": cap}
    fused = builder.op(ops.attention.default, {**tensors, **settings, "sinks": sinks})
    if is_narrower:
        wide = as_heads(builder, fused, heads, size)
        replace(node, builder.call(aten.slice.Tensor, wide, 3, 0, int(value_size)))
    elif joined := _rejoined(node):
        replace(joined, fused)
    else:
        replace(node, as_heads(builder, fused, heads, size))


@functional_pass
def fuse_attention(module: GraphModule) -> None:
    """Replaces attention, and the reshaping of its heads, by the `attention` op.

    merge_heads(sdpa(split_heads(q), split_heads(k), split_heads(v)))  ->  attention(q, k, v)
    """
    for node in find(module, aten.scaled_dot_product_attention.default):
        replace_attention(node, arguments(node))


def _gains_from_integers(attention: Node) -> bool:
    """Whether 16 bits are faster than floats, and far finer than what becomes of the result."""
    # On Arm, int16 products take more instructions than float ones.
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return is_x86 and all(calls(user, *_QUANTIZE_THEIR_INPUT) for user in attention.users)


@graph_pass
def set_attention_precision(module: GraphModule, config: Config) -> None:
    """Lets fused attention multiply in the type that the config names."""
    for node in find(module, ops.attention.default):
        if config.attention == "bfloat16":
            set_arguments(node, bfloat16=True)
        elif config.attention == "int8" or (
            config.attention == "auto" and _gains_from_integers(node)
        ):
            set_arguments(node, integers=True)
