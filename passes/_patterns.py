"""Matches a formula in a graph.

A pattern is written as the formula itself, over variables that bind the nodes that they meet.
Casts between floats of 32 bits or fewer are looked through, as 16-bit models are full of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from torch.fx import Node
from torch.fx.node import Argument, Target

from graph_quant.graph.nodes import arguments, aten, calls, dtype_of, is_op, op_of

KERNEL_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
CASTS = (aten.to, aten.type_as, aten._to_copy)
MUL, ADD = aten.mul.Tensor, aten.add.Tensor


def is_float_cast(node: Argument) -> TypeGuard[Node]:
    if not (isinstance(node, Node) and is_op(node) and op_of(node).overloadpacket in CASTS):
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
    """The same values in their first dtype."""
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


# By each variable's name, the node or the number that it met.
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
    """A sum or a product matches with its operands in either order."""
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
