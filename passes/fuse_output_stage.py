"""Moves the norm, activation, gate and residual add after a product into its kernel."""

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
    same_shape_and_dtype,
    shape_of,
)
from graph_quant.ops import ops, ops_where, stock_ops
from graph_quant.ops.output_stage import GATE, LAST
from graph_quant.passes._linears import is_plain_linear, join, merge_key, out_features
from graph_quant.passes._patterns import activation_name

_SPLITS = (aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default)
_STAGED = ops_where(lambda spec: spec.takes_output_stage)


def _gated_pair(product: Node) -> list[Node] | None:
    """[gate, up] if the product is activation(gate) * up and nothing else reads them."""
    for activation, up in (product.args, product.args[::-1]):
        if not (
            isinstance(activation, Node) and isinstance(up, Node) and activation_name(activation)
        ):
            continue
        gate = input_of(activation)
        readers = [only_user(node) for node in (gate, activation, up)]
        joinable = merge_key(gate) is not None and merge_key(gate) == merge_key(up)
        if readers == [activation, product, product] and joinable:
            return [gate, up] if out_features(gate) == out_features(up) else None
    return None


def _packed_pair(product: Node) -> tuple[Node, str] | None:
    """The linear and the activation, if the product is activation(first half) * second half."""
    for activation, up in (product.args, product.args[::-1]):
        name, halves = activation_name(activation), item_of(up, 1)
        if not (name and isinstance(activation, Node) and isinstance(up, Node) and halves):
            continue
        gate = activation.all_input_nodes[0]
        if item_of(gate, 0) is not halves or not calls(halves, *_SPLITS):
            continue
        linear, whole, half = halves.all_input_nodes[0], shape_of(halves.args[0]), shape_of(up)
        is_plain = is_plain_linear(linear) or calls(linear, ops.experts.default)
        if not (is_plain and whole and half) or arguments(linear)["activation"] != "none":
            continue
        readers = [only_user(node) for node in (linear, gate, activation, up)]
        is_alone = readers == [halves, activation, product, product] and len(halves.users) == 2
        is_last_axis = arguments(halves)["dim"] in (-1, len(whole) - 1)
        if not (is_alone and is_last_axis and is_fixed(half[-1]) and shape_of(gate) == half):
            continue
        is_one_weight = not arguments(linear).get("more")
        if is_one_weight and whole[-1] == 2 * half[-1] and half[-1] % PANEL == 0:
            return linear, name
    return None


def _fuse_gates(module: GraphModule) -> None:
    for product in find(module, aten.mul.Tensor):
        if pair := _gated_pair(product):
            activation = f"{activation_name(only_user(pair[0]))}{GATE}"
            replace(product, join(pair, Builder(product), activation))
        elif packed := _packed_pair(product):
            linear, name = packed
            given = arguments(linear) | {"activation": name + GATE}
            replace(product, Builder(product).op(op_of(linear), given))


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


def _next_stage(product: Node, user: Node) -> dict[str, Any] | None:
    """The arguments with which the product does what its user does, if it can."""
    given, activation = arguments(product), activation_name(user)
    has_activation, has_residual = given["activation"] != "none", given["residual"] is not None
    if calls(user, stock_ops.channel_norm) and user.args[0] is product:
        is_first = not (has_activation or has_residual or given["norm"] or given.get("more"))
        return {"norm": [*user.args[1:5]], "eps": user.args[5]} if is_first else None
    if activation and not has_activation:
        return {"activation": activation + LAST * has_residual}
    residual = None if has_residual else _residual(product, user)
    return None if residual is None else {"residual": residual}


@functional_pass
def fuse_output_stage(module: GraphModule) -> None:
    """gelu(linear(x)) + r  ->  linear(x, "gelu", r);  silu(gate(x)) * up(x)  ->  one linear"""
    _fuse_gates(module)
    drop_dead_nodes(reversed(module.graph.nodes))
    for product in find(module, *_STAGED):
        while (user := only_user(product)) and (changes := _next_stage(product, user)):
            product = _absorb(product, user, **changes)
