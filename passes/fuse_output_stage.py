"""Moves the norm, activation, gate and residual add after a product into its kernel."""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from graph_quant.graph.editing import Builder, drop_dead_nodes, find, functional_pass, replace
from graph_quant.graph.nodes import arguments, aten, calls, only_user, same_shape_and_dtype
from graph_quant.ops import ops, stock_ops
from graph_quant.ops.output_stage import GATE, LAST
from graph_quant.passes._merging import join, merge_key, out_features


def _activation_name(node: Any) -> str | None:
    if calls(node, aten.gelu.default):
        return "gelu_tanh" if arguments(node)["approximate"] == "tanh" else "gelu"
    if calls(node, aten.relu.default, aten.silu.default):
        return "relu" if node.target is aten.relu.default else "silu"
    return None


def _gated_pair(product: Node) -> list[Node] | None:
    """[gate, up] if the product is activation(gate) * up and nothing else reads them."""
    for activation, up in (product.args, product.args[::-1]):
        if not (
            isinstance(activation, Node) and isinstance(up, Node) and _activation_name(activation)
        ):
            continue
        gate: Any = activation.args[0]
        readers = [only_user(node) for node in (gate, activation, up)]
        joinable = merge_key(gate) is not None and merge_key(gate) == merge_key(up)
        if readers == [activation, product, product] and joinable:
            return [gate, up] if out_features(gate) == out_features(up) else None
    return None


def _fuse_gates(module: GraphModule) -> None:
    for product in find(module, aten.mul.Tensor):
        if pair := _gated_pair(product):
            activation = f"{_activation_name(only_user(pair[0]))}{GATE}"
            replace(product, join(pair, Builder(product), activation))


def _absorb(linear: Node, user: Node, **changes: Any) -> Node:
    """Rebuilds the linear at its user, where a residual is sure to exist."""
    fused = Builder(user).op(linear.target, arguments(linear) | changes)
    replace(user, fused)
    linear.graph.erase_node(linear)
    return fused


def _residual(linear: Node, user: Any) -> Any:
    if not calls(user, aten.add.Tensor) or arguments(user)["alpha"] != 1:
        return None
    other = user.args[1] if user.args[0] is linear else user.args[0]
    fits = same_shape_and_dtype(other, linear) and arguments(linear)["dtype"] != torch.float64
    return other if fits and other is not linear else None


def _next_stage(product: Node, user: Node) -> dict[str, Any] | None:
    """The arguments with which the product does what its user does, if it can."""
    given, activation = arguments(product), _activation_name(user)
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
    for product in find(module, ops.linear.default, ops.convolution.default):
        while (user := only_user(product)) and (changes := _next_stage(product, user)):
            product = _absorb(product, user, **changes)
