"""Drops ops that do nothing, joins chains of views, and computes repeated values once."""

from collections.abc import Hashable
from typing import Any

from torch import fx
from torch.fx import GraphModule, Node

from graph_quant.graph.constants import constant_of, origin_of
from graph_quant.graph.editing import functional_pass, replace
from graph_quant.graph.effects import exposed_values, is_pure
from graph_quant.graph.nodes import (
    arguments,
    aten,
    calls,
    input_of,
    is_op,
    op_of,
    same_shape_and_dtype,
    shape_of,
)
from graph_quant.ops import ops_where
from graph_quant.passes._patterns import SLICE_END

_DROPOUTS = (aten.dropout, aten.dropout_, aten.feature_dropout, aten.alpha_dropout)
_CASTS = (aten.to, aten.type_as, aten._to_copy, aten.clone)
# These return their input whenever shape and dtype are unchanged.
_RESHAPERS = (aten.reshape, aten.expand, aten.flatten, aten.alias, aten.detach, aten.view_as)
_NEUTRAL = {aten.add.Tensor: 0, aten.sub.Tensor: 0, aten.mul.Tensor: 1, aten.div.Tensor: 1}
_CONTIGUOUS_PRODUCTS = ops_where(lambda spec: spec.takes_output_stage)


def _swapped_axes(node: Node) -> set[int] | None:
    shape = shape_of(node)
    if not calls(node, aten.transpose.int) or not shape:
        return None
    return {arguments(node)[name] % len(shape) for name in ("dim0", "dim1")}


def _keeps_values(node: Node, given: dict[str, Any], *, is_exposed: bool) -> bool:
    """Whether the op does nothing where it keeps the shape and the dtype."""
    target = op_of(node)
    if target is aten.slice.Tensor:
        # Equal symbolic sizes do not prove it: `x[:2]` and `x` differ only below size 2.
        return not given["start"] and given["end"] in (None, SLICE_END) and given["step"] == 1
    if target.overloadpacket in _RESHAPERS:
        return True
    # The caller could tell a new tensor from an old one, and under autocast a last cast matters.
    if is_exposed:
        return False
    if target.overloadpacket in (aten.pad, aten.constant_pad_nd):
        return all(type(size) is int and size == 0 for size in given["pad"])
    if target.overloadpacket in _CASTS and given.get("memory_format") is None:
        return True
    is_number = target in _NEUTRAL and not isinstance(given["other"], Node)
    return is_number and given["other"] == _NEUTRAL[target]


def _equivalent_input(node: Node, exposed: set[Node]) -> Node | None:
    """Returns an earlier node with the same value, if there is one."""
    given = arguments(node)
    source = node.args[0] if node.args else None
    if not isinstance(source, Node):
        return None
    if op_of(node).overloadpacket in _DROPOUTS:
        return None if given["train"] else source
    if calls(node, aten.contiguous.default) and calls(source, *_CONTIGUOUS_PRODUCTS):
        return source if len(node.args) + len(node.kwargs) == 1 else None
    if (axes := _swapped_axes(node)) and axes == _swapped_axes(source):
        return input_of(source)
    keeps_values = _keeps_values(node, given, is_exposed=node in exposed)
    return source if keeps_values and same_shape_and_dtype(node, source) else None


def _key(node: Node) -> Hashable:
    # By repr, since 1, 1.0 and True are equal but give different dtypes.
    return node.target, repr(fx.map_arg((node.args, node.kwargs), lambda source: (source.name,)))


def _names_a_layer(node: Node) -> bool:
    return constant_of(node) is not None and origin_of(node).form is not None


@functional_pass
def simplify(module: GraphModule) -> None:
    """Drops ops that do nothing, and merges those that compute the same value.

    view(transpose(transpose(dropout(x))), x.shape)  ->  x
    """
    exposed = exposed_values(module.graph)
    seen: dict[Hashable, Node] = {}
    for node in module.graph.nodes:
        if calls(node, aten.reshape.default) and calls(node.args[0], node.target):
            node.update_arg(0, node.args[0].args[0])
        if is_op(node) and (earlier := _equivalent_input(node, exposed)) is not None:
            replace(node, earlier)
        elif is_pure(node) and node not in exposed and not _names_a_layer(node):
            first = seen.setdefault(_key(node), node)
            if first is not node:
                replace(node, first)
