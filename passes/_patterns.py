"""Helpers for recognizing things in a graph: formulas, casts, activations and attention heads.

A pattern is written as the formula itself, over variables that bind the nodes that they meet.
Casts between floats of 32 bits or fewer are looked through, as 16-bit models are full of them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch.fx import Node
from torch.fx.node import Argument, Target

from graph_quant.graph.editing import Builder
from graph_quant.graph.nodes import (
    arguments,
    aten,
    calls,
    dtype_of,
    input_of,
    is_op,
    op_of,
    shape_of,
)
from graph_quant.ops.output_stage import PLAIN_ACTIVATIONS, leaky_relu_name, slope_of

KERNEL_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_CASTS = (aten.to, aten.type_as, aten._to_copy)
COPIES = (aten.contiguous.default, aten.clone.default)
MUL, ADD = aten.mul.Tensor, aten.add.Tensor
# The `end` that export gives a slice which has none.
SLICE_END = 2**63 - 1
_ACTIVATION_NAMES: dict[Target, str] = {op: name for name, op in PLAIN_ACTIVATIONS.items()}


def is_float_cast(node: Argument) -> TypeGuard[Node]:
    if not (isinstance(node, Node) and is_op(node) and op_of(node).overloadpacket in _CASTS):
        return False
    if dtype_of(node) not in KERNEL_FLOATS:
        return False
    given = arguments(node)
    stays = str(given.get("device") or "cpu") == "cpu" and given.get("memory_format") is None
    return stays and dtype_of(node.args[0]) in KERNEL_FLOATS


def uncast(node: Argument) -> Argument:
    while is_float_cast(node):
        node = node.args[0]
    return node


def unwidened(node: Argument) -> Argument:
    """Returns the node before any casts to float32, which has the same values."""
    while is_float_cast(node) and dtype_of(node) == torch.float32:
        node = node.args[0]
    return node


class Pattern:
    def __add__(self, other: "Pattern | float") -> "Pattern":
        return op_pattern(ADD, self, other)

    def __mul__(self, other: "Pattern | float") -> "Pattern":
        return op_pattern(MUL, self, other)

    def __truediv__(self, other: float) -> "Pattern":
        return op_pattern(aten.div.Tensor, self, other)

    def __pow__(self, exponent: float) -> "Pattern":
        return op_pattern(aten.pow.Tensor_Scalar, self, exponent)


@dataclass(frozen=True)
class Variable(Pattern):
    name: str


@dataclass(frozen=True)
class _Op(Pattern):
    op: Target
    # Patterns, and constants that must be equal.
    operands: tuple[object, ...]


def op_pattern(op: Target, *operands: object) -> Pattern:
    return _Op(op, operands)


# The node or the number that each variable has met, by the variable's name.
Bindings = dict[str, Any]


def _is_constant(value: object, expected: object) -> bool:
    if isinstance(value, float) and isinstance(expected, float):
        return abs(value - expected) < 1e-7
    return value == expected


def _match_each(
    patterns: tuple[object, ...], values: Sequence[Argument], bound: Bindings
) -> Bindings | None:
    for pattern, value in zip(patterns, values, strict=True):
        extended = match(pattern, value, bound)
        if extended is None:
            return None
        bound = extended
    return bound


def match(pattern: object, value: Argument, bound: Bindings | None = None) -> Bindings | None:
    """Returns the variables' bindings, or None. Sums and products match in either order."""
    bound = bound or {}
    if isinstance(pattern, Variable):
        value = unwidened(value)
        is_consistent = bound.get(pattern.name, value) is value
        return {**bound, pattern.name: value} if is_consistent else None
    if not isinstance(pattern, _Op):
        return bound if _is_constant(value, pattern) else None
    node = uncast(value)
    if not calls(node, pattern.op) or node.kwargs or len(node.args) != len(pattern.operands):
        return None
    found = _match_each(pattern.operands, node.args, bound)
    if found is None and pattern.op in (MUL, ADD):
        return _match_each(pattern.operands[::-1], node.args, bound)
    return found


def activation_name(node: Argument) -> str | None:
    """Returns the kernels' name for the activation that a node computes, or None."""
    if calls(node, aten.gelu.default):
        return "gelu_tanh" if arguments(node)["approximate"] == "tanh" else "gelu"
    if calls(node, aten.hardtanh.default):
        given = arguments(node)
        return "relu6" if (given["min_val"], given["max_val"]) == (0, 6) else None
    if calls(node, aten.leaky_relu.default):
        slope = arguments(node)["negative_slope"]
        is_number = isinstance(slope, int | float) and math.isfinite(slope)
        return leaky_relu_name(slope) if is_number else None
    return _ACTIVATION_NAMES[node.target] if calls(node, *_ACTIVATION_NAMES) else None


def stock_activation(builder: Builder, x: Node, name: str) -> Node:
    if name in ("gelu", "gelu_tanh"):
        return builder.call(aten.gelu.default, x, approximate="none" if name == "gelu" else "tanh")
    if (slope := slope_of(name)) is not None:
        return builder.call(aten.leaky_relu.default, x, slope)
    return builder.call(PLAIN_ACTIVATIONS[name], x)


def swaps_heads_and_length(node: Argument) -> bool:
    if calls(node, aten.permute.default):
        return [axis % 4 for axis in arguments(node)["dims"]] == [0, 2, 1, 3]
    if calls(node, aten.transpose.int):
        return {arguments(node)["dim0"] % 4, arguments(node)["dim1"] % 4} == {1, 2}
    return False


def rows_shape(heads: Node) -> tuple[Any, ...]:
    batch, count, length, size = shape_of(heads) or ()
    return batch, length, count * size


def as_rows(builder: Builder, heads: Node) -> Node:
    """Reshapes (batch, heads, length, size) to (batch, length, heads * size)."""
    heads = uncopied(heads)
    if not swaps_heads_and_length(heads):
        split = builder.call(aten.transpose.int, heads, 1, 2)
        return builder.call(aten.flatten.using_ints, split, 2)
    split = input_of(heads)
    if calls(split, aten.unflatten.int):
        given = arguments(split)
        if given["dim"] == 2 and len(given["sizes"]) == 2:
            return input_of(split)
    if calls(split, aten.reshape.default) and shape_of(split.args[0]) == rows_shape(heads):
        return input_of(split)
    return builder.call(aten.flatten.using_ints, split, 2)


def as_heads(builder: Builder, rows: Node, heads: int, size: int) -> Node:
    split = builder.call(aten.unflatten.int, rows, 2, [heads, size])
    return builder.call(aten.transpose.int, split, 1, 2)


def uncopied(node: Node) -> Node:
    while calls(node, *COPIES):
        node = input_of(node)
    return node
