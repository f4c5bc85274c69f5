"""Moves the norm, activation, gate and residual add after a product into its kernel."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import Argument

from graph_quant.formats.base import PANEL
from graph_quant.graph.editing import Builder, drop_dead_nodes, find, functional_pass, replace
from graph_quant.graph.nodes import (
    arguments,
    aten,
    calls,
    dtype_of,
    input_of,
    is_fixed,
    item_of,
    only_user,
    op_of,
    rank_of,
    same_shape_and_dtype,
    shape_of,
)
from graph_quant.ops import ops, ops_where, stock_ops
from graph_quant.ops.output_stage import GATE, LAST
from graph_quant.passes._linears import is_plain_linear, join, merge_key, out_features
from graph_quant.passes._patterns import activation_name

_SPLITS = (aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default)
_STAGED = ops_where(lambda spec: spec.takes_output_stage)


def _gatings(product: Node) -> Iterator[tuple[Node, Node, str]]:
    """Yields the gate, `up` and the activation's name, if the product is activation(gate) * up.

    Nothing else may read the three.
    """
    for activation, up in (product.args, product.args[::-1]):
        name = activation_name(activation)
        if name and isinstance(activation, Node) and isinstance(up, Node):
            gate = input_of(activation)
            if [*map(only_user, (gate, activation, up))] == [activation, product, product]:
                yield gate, up, name


def _can_join(gate: Node, up: Node) -> bool:
    key = merge_key(gate)
    return key is not None and key == merge_key(up) and out_features(gate) == out_features(up)


def _split_linear(gate: Node, up: Node) -> Node | None:
    """Returns the linear whose result's two halves are `gate` and `up`, if it can gate them."""
    halves = item_of(up, 1)
    if item_of(gate, 0) is not halves or not calls(halves, *_SPLITS):
        return None
    linear = input_of(halves)
    whole, half = shape_of(linear), shape_of(up)
    is_plain = is_plain_linear(linear) or calls(linear, ops.experts.default)
    if not (is_plain and whole and half) or arguments(linear)["activation"] != "none":
        return None
    is_alone = only_user(linear) is halves and len(halves.users) == 2
    is_last_axis = arguments(halves)["dim"] in (-1, len(whole) - 1)
    if not (is_alone and is_last_axis and is_fixed(half[-1]) and shape_of(gate) == half):
        return None
    is_one_weight = not arguments(linear).get("more")
    return linear if is_one_weight and whole[-1] == 2 * half[-1] and half[-1] % PANEL == 0 else None


def _gated(product: Node) -> Node | None:
    """Builds one op for a product of the form activation(gate) * up."""
    for gate, up, name in _gatings(product):
        if _can_join(gate, up):
            return join([gate, up], Builder(product), name + GATE)
        if linear := _split_linear(gate, up):
            given = arguments(linear) | {"activation": name + GATE}
            return Builder(product).op(op_of(linear), given)
    return None


def _absorb(linear: Node, user: Node, **changes: object) -> Node:
    """Rebuilds the linear at its user, where a residual is sure to exist."""
    fused = Builder(user).op(op_of(linear), arguments(linear) | changes)
    replace(user, fused)
    linear.graph.erase_node(linear)
    return fused


def _residual(linear: Node, user: Argument) -> Node | None:
    if not calls(user, aten.add.Tensor) or arguments(user)["alpha"] != 1:
        return None
    other = user.args[1] if user.args[0] is linear else user.args[0]
    fits = same_shape_and_dtype(other, linear) and dtype_of(linear) != torch.float64
    return other if fits and isinstance(other, Node) and other is not linear else None


def _norm_of_channels(node: Node) -> dict[str, Any] | None:
    """Returns a product's `norm` and `eps`, if the node is a BatchNorm over the last axis."""
    if calls(node, stock_ops.channel_norm):
        return {"norm": [*node.args[1:5]], "eps": node.args[5]}
    if not calls(node, aten.batch_norm.default) or rank_of(node) != 2:
        return None
    given = arguments(node)
    terms = [given[name] for name in ("running_mean", "running_var", "weight", "bias")]
    is_fixed_norm = not given["training"] and isinstance(given["eps"], float)
    fits = is_fixed_norm and dtype_of(node) == torch.float32
    return {"norm": terms, "eps": given["eps"]} if fits else None


def _next_stage(product: Node, user: Node) -> dict[str, Any] | None:
    """Returns the arguments with which a product also does its user's work, if it can."""
    given = arguments(product)
    has_activation = given["activation"] != "none"
    has_residual = given["residual"] is not None
    if user.args[:1] == (product,) and (norm := _norm_of_channels(user)):
        is_first = not (has_activation or has_residual or given["norm"] or given.get("more"))
        return norm if is_first else None
    if (activation := activation_name(user)) and not has_activation:
        return {"activation": activation + LAST if has_residual else activation}
    residual = None if has_residual else _residual(product, user)
    return None if residual is None else {"residual": residual}


@functional_pass
def fuse_output_stage(module: GraphModule) -> None:
    """Moves what follows each product into that product's op.

    gelu(linear(x)) + r  ->  linear(x, "gelu", r);  silu(gate(x)) * up(x)  ->  one linear
    """
    for product in find(module, aten.mul.Tensor):
        if gated := _gated(product):
            replace(product, gated)
    drop_dead_nodes(reversed(module.graph.nodes))
    for product in find(module, *_STAGED):
        while (user := only_user(product)) and (changes := _next_stage(product, user)):
            product = _absorb(product, user, **changes)
