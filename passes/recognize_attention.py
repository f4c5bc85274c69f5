"""Finds attention that a model spells out as two products and a softmax."""

import functools
from typing import NamedTuple

from torch.fx import GraphModule, Node
from torch.fx.node import Argument

from graph_quant.graph.editing import Builder, find, functional_pass, replace
from graph_quant.graph.effects import exposed_values
from graph_quant.graph.nodes import (
    arguments,
    aten,
    calls,
    dtype_of,
    item_of,
    only_user,
    rank_of,
    shape_of,
)
from graph_quant.passes._folded_heads import unfold_heads
from graph_quant.passes._patterns import ADD, KERNEL_FLOATS, MUL, is_float_cast
from graph_quant.passes.fuse_attention import replace_attention

_LAST_AXIS = (-1, 3)


class _Scores(NamedTuple):
    """Attention scores: cap * tanh(product * scale / cap) + biases, where a cap of 0 is none."""

    product: Node
    scale: float
    cap: float
    biases: list[Node]


def _own_source(node: Argument) -> Node | None:
    """Returns the node behind any casts, if nothing else reads it or them."""
    while isinstance(node, Node) and only_user(node):
        if not is_float_cast(node):
            return node
        node = node.args[0]
    return None


def _read_scores(node: Argument) -> _Scores | None:
    shape, scale, cap = shape_of(node), 1.0, 0.0
    biases: list[Node] = []
    while (node := _own_source(node)) and shape_of(node) == shape:
        if calls(node, aten.matmul.default):
            return _Scores(node, scale, cap, biases)
        if calls(node, aten.tanh.default) and not cap and scale > 0:
            cap, node = scale, node.args[0]
            continue
        if not calls(node, ADD, MUL, aten.div.Tensor) or node.kwargs:
            break
        other = node.args[1]
        is_outermost = scale == 1 and not cap
        if node.target is ADD and is_outermost and isinstance(other, Node) and shape_of(other):
            biases.append(other)
        elif node.target is not ADD and isinstance(other, int | float) and other:
            scale *= other if node.target is MUL else 1 / other
        else:
            break
        node = node.args[0]
    return None


def _softmax_input(node: Argument) -> Argument:
    """Returns a softmax's scores, before any subtraction of each row's largest one."""
    if not calls(node, aten.softmax.int) or arguments(node)["dim"] not in _LAST_AXIS:
        return None
    shifted = _own_source(node.args[0])
    if not calls(shifted, aten.sub.Tensor) or shifted.kwargs:
        return node.args[0]
    scores, largest = shifted.args[0], item_of(shifted.args[1], 0)
    if not calls(largest, aten.max.dim) or largest.args[0] is not scores:
        return None
    given = arguments(largest)
    return scores if given["dim"] in _LAST_AXIS and given["keepdim"] else None


def _scores_and_sinks(weights: Argument) -> tuple[Argument, Node | None]:
    """Reads softmax(cat([scores, sinks]))[..., :-1], or softmax(scores)."""
    if not calls(weights, aten.slice.Tensor):
        return _softmax_input(weights), None
    given = arguments(weights)
    joined = _softmax_input(_own_source(given["self"]))
    drops_last = not given["start"] and (given["end"], given["step"]) == (-1, 1)
    if not (drops_last and given["dim"] in _LAST_AXIS and calls(joined, aten.cat.default)):
        return None, None
    parts, axis = arguments(joined).values()
    is_one_column = len(parts) == 2 and (shape_of(parts[1]) or ())[3:] == (1,)
    return tuple(parts) if is_one_column and axis in _LAST_AXIS else (None, None)


def _before_transposing(node: Argument) -> Node | None:
    """Returns a node's input, if the node swaps the last two of four axes."""
    if not calls(node, aten.transpose.int):
        return None
    x, first, second = arguments(node).values()
    return x if {first % 4, second % 4} == {2, 3} else None


def _recognize(output: Node) -> None:
    scores, sinks = _scores_and_sinks(_own_source(output.args[0]))
    if not (found := _read_scores(scores)):
        return
    query, turned = found.product.args
    value, biases = output.args[1], found.biases
    q, k, v = (shape_of(x) or () for x in (query, turned, value))
    if not (len(q) == len(k) == len(v) == 4 and q[:2] == k[:2] and v[:3] == (*k[:2], k[3])):
        return
    has_one_dtype = len({dtype_of(x) for x in (query, value, *biases)}) == 1
    if not has_one_dtype or dtype_of(query) not in KERNEL_FLOATS:
        return
    if any(rank_of(bias) < 2 for bias in biases):
        return
    call = Builder(output).call
    key = _before_transposing(turned) or call(aten.transpose.int, turned, 2, 3)
    mask = functools.reduce(functools.partial(call, ADD), biases) if biases else None
    if not found.cap and sinks is None:
        attention = aten.scaled_dot_product_attention.default
        return replace(output, call(attention, query, key, value, mask, scale=found.scale))
    # Only our op has a cap and sinks.
    given = {"query": query, "key": key, "value": value, "attn_mask": mask, "scale": found.scale}
    replace_attention(output, given | {"is_causal": False, "dropout_p": 0.0}, found.cap, sinks)


@functional_pass
def recognize_attention(module: GraphModule) -> None:
    """Replaces spelled-out attention by one op.

    softmax(q @ k.T * scale + mask) @ v  ->  scaled_dot_product_attention(q, k, v, mask)
    """
    exposed = exposed_values(module.graph)
    for node in find(module, aten.bmm.default):
        if node not in exposed:
            unfold_heads(node)
    for node in find(module, aten.matmul.default):
        if node not in exposed:
            _recognize(node)
