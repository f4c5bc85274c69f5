"""Computes now whatever depends on constants alone, such as a transposed or normed weight."""

import dataclasses
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import GraphModule, Node

from graph_quant.graph.constants import constant_of, derived_origin, origin_of
from graph_quant.graph.editing import Builder, graph_pass
from graph_quant.graph.effects import (
    changing_constants,
    exposed_values,
    is_functional,
    is_pure,
    reaching_writes,
)
from graph_quant.graph.nodes import (
    arguments,
    aten,
    calls,
    function_of,
    is_op,
    is_our_op,
    module_path,
)
from graph_quant.graph.origins import Origin, Place, layer_name

# A larger tensor that is made from nothing, or by repetition, is cheaper to make than to store.
_MOST_MADE_VALUES = 2**16
_REPEATERS = (aten.expand.default, aten.repeat.default, aten.broadcast_to.default)
# Symbolic tracing records these on a weight.
_TRACED_METHODS = ("t", "transpose", "permute", "contiguous", "view", "reshape", "chunk", "split")
_TRACED_FUNCTIONS = (torch.t, torch.transpose, torch.permute, torch.chunk, torch.split, torch.cat)


def _can_fold(node: Node) -> bool:
    if node.op == "call_method":
        return node.target in _TRACED_METHODS
    if calls(node, getattr):
        return node.args[1] in ("T", "mT")
    # Folding our own ops would turn int8 weights back into floats.
    if is_our_op(node):
        return False
    return is_pure(node) or calls(node, *_TRACED_FUNCTIONS)


def _evaluate(node: Node, values: dict[Node, Any]) -> object:
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    with torch.no_grad():
        if node.op == "call_method":
            return getattr(args[0], str(node.target))(*args[1:], **kwargs)
        return function_of(node)(*args, **kwargs)


def _origin(node: Node, value: Tensor, base: Node | None) -> Origin:
    if base is None:
        return Origin("constant")
    origin = derived_origin(base, value)
    layer = layer_name(origin.source)
    # A normed or pruned weight goes by the name that its layer reads it under.
    is_effective = origin.source not in (layer, f"{layer}.weight") and any(
        module_path(user) == layer and is_op(user) and arguments(user).get("weight") is node
        for user in node.users
    )
    place = Place((f"{layer}.weight",), tuple(value.shape))
    return dataclasses.replace(origin, place=place) if is_effective else origin


@graph_pass
def fold_constants(module: GraphModule) -> None:
    """Replaces each value that depends only on constants by a new constant.

    linear(x, chunk(weight)[0] * mask)  ->  linear(x, constant)
    """
    changing = changing_constants(module)
    exposed = exposed_values(module.graph)
    if not is_functional(module.graph):
        exposed.update(reaching_writes(module.graph))
    values: dict[Node, Any] = {}
    # The largest stored tensor behind each value, which names it.
    origins: dict[Node, tuple[int, Node]] = {}
    from_parameters: set[Node] = set()
    for node in module.graph.nodes:
        inputs = node.all_input_nodes
        if node in changing:
            continue
        if (tensor := constant_of(node)) is not None:
            values[node] = tensor.detach()
            origins[node] = tensor.numel(), node
            if origin_of(node).is_parameter:
                from_parameters.add(node)
        elif node.op != "get_attr" and all(x in values for x in inputs) and _can_fold(node):
            value = _evaluate(node, values)
            known = [origins[x] for x in inputs if x in origins]
            is_made = not known or calls(node, *_REPEATERS)
            is_large = isinstance(value, Tensor) and value.numel() > _MOST_MADE_VALUES
            if node not in exposed and not (is_made and is_large):
                values[node] = value
                if from_parameters.intersection(inputs):
                    from_parameters.add(node)
                if known:
                    origins[node] = max(known, key=operator.itemgetter(0))

    needed = [node for node in values if any(user not in values for user in node.users)]
    for node in needed:
        if node.op != "get_attr" and isinstance(values[node], Tensor):
            base = origins[node][1] if node in origins else None
            origin = _origin(node, values[node], base)
            origin = dataclasses.replace(origin, is_parameter=node in from_parameters)
            node.replace_all_uses_with(Builder(node).constant(values[node], origin))
    for node in reversed(values):
        if not node.users:
            module.graph.erase_node(node)
