"""Respells attention whose heads are folded into the batch axis, as `bmm` needs, with four axes."""

from typing import cast

from torch.fx import Node
from torch.fx.node import Argument

from graph_quant._support.compat.torch_ops import OpOverload
from graph_quant.graph.editing import Builder, replace
from graph_quant.graph.nodes import (
    arguments,
    aten,
    calls,
    input_of,
    is_fixed,
    only_user,
    rank_of,
    shape_of,
)
from graph_quant.passes._patterns import ADD, MUL, is_float_cast

_PRODUCTS = (aten.bmm.default, aten.baddbmm.default)
_REPEATED = (ADD, aten.softmax.int)


def _regroups(node: Argument) -> bool:
    """Whether a node only joins or splits the batch and the heads."""
    if not calls(node, aten.reshape.default):
        return False
    before, after = shape_of(node.args[0]) or (), shape_of(node) or ()
    return {len(before), len(after)} == {3, 4} and before[-2:] == after[-2:]


def _path_to(weights: Argument) -> list[Node]:
    """Returns the nodes from the first product to the weights, or none if they are no such."""
    path: list[Node] = []
    while isinstance(weights, Node) and only_user(weights):
        path.insert(0, weights)
        if calls(weights, *_PRODUCTS):
            return path if any(calls(x, aten.softmax.int) for x in path) else []
        keeps_shape = shape_of(weights) == shape_of(weights.args[0] if weights.args else None)
        is_repeated = keeps_shape and (calls(weights, *_REPEATED) or is_float_cast(weights))
        if not (is_repeated or _regroups(weights)):
            break
        weights = weights.args[0]
    return []


class _Unfolder:
    """Makes the tensors of shape (batch, heads, ...) for those of shape (batch * heads, ...)."""

    def __init__(self, builder: Builder, groups: tuple[object, ...]) -> None:
        self._call, self._groups = builder.call, groups

    def __call__(self, x: Node) -> Node:
        if _regroups(x) and (shape_of(x.args[0]) or ())[:2] == self._groups:
            return input_of(x)
        if calls(x, aten.transpose.int) and {x.args[1], x.args[2]} in ({1, 2}, {-1, -2}):
            return self._call(aten.transpose.int, self(input_of(x)), 2, 3)
        if self._groups[0] == 1:
            # This names no other size, so a decoding step can repeat it at every position.
            return self._call(aten.unsqueeze.default, x, 0)
        return self._call(aten.unflatten.int, x, 0, [-1, self._groups[1]])

    def _scaled(self, x: Node, factor: float) -> Node:
        return x if factor == 1 else self._call(MUL, x, factor)

    def product(self, node: Node) -> Node:
        *_, left, right = node.all_input_nodes
        product = self._call(aten.matmul.default, self(left), self(right))
        if node.target is aten.bmm.default:
            return product
        given = arguments(node)
        bias = self._scaled(self(given["self"]), given["beta"])
        return self._call(ADD, self._scaled(product, given["alpha"]), bias)


def _can_unfold(path: list[Node], groups: tuple[object, ...]) -> bool:
    first = path[0]
    if len(first.all_input_nodes) != len(first.args):
        return False
    if first.target is aten.baddbmm.default:
        # With a beta of zero, its bias may hold anything.
        bias = shape_of(first.args[0]) or ()
        if not arguments(first)["beta"] or bias[:-2] != (shape_of(first) or ())[:1]:
            return False
    for node in path[1:]:
        has_heads = (shape_of(node) or ())[:-2] == groups
        if calls(node, ADD) and not has_heads:
            return False
        if calls(node, aten.softmax.int) and arguments(node)["dim"] not in (-1, rank_of(node) - 1):
            return False
    return True


def unfold_heads(output: Node) -> None:
    """Respells the attention that ends in that `bmm`, if it is one."""
    weights, folded_values = output.args
    if not (path := _path_to(weights)):
        return
    assert isinstance(folded_values, Node)
    # Values from a cache may have been folded before the graph begins.
    queries = path[0].args[-2]
    regrouped = next((x for x in (folded_values, queries) if _regroups(x)), None)
    if not isinstance(regrouped, Node):
        return
    batch, heads, _, _ = shape_of(input_of(regrouped)) or ()
    if not (is_fixed(heads) and _can_unfold(path, (batch, heads))):
        return
    builder = Builder(output)
    unfold = _Unfolder(builder, (batch, int(heads)))
    values, x = unfold(folded_values), unfold.product(path[0])
    for node in path[1:]:
        if calls(node, aten.softmax.int):
            x = builder.call(aten.softmax.int, x, -1, *node.args[2:], **node.kwargs)
        elif not _regroups(node):
            x = builder.call(cast(OpOverload, node.target), x, *node.args[1:], **node.kwargs)
    attended = builder.call(aten.matmul.default, x, values)
    reader = only_user(output)
    if reader and _regroups(reader) and shape_of(reader) == shape_of(attended):
        replace(reader, attended)
    else:
        replace(output, builder.call(aten.flatten.using_ints, attended, 0, 1))
