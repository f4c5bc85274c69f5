"""Matches a formula in a graph.

A pattern is (op, operand patterns...), a number, a list, or a name that binds what it meets.
Casts between floats of 32 bits or fewer are looked through, as 16-bit models are full of them.
"""

from typing import Any

import torch

from graph_quant.graph.nodes import arguments, aten, dtype_of, is_op

KERNEL_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
CASTS = (aten.to, aten.type_as, aten._to_copy)
ACTIVATIONS = (aten.relu.default, aten.gelu.default, aten.silu.default)
MUL, ADD = aten.mul.Tensor, aten.add.Tensor


def is_float_cast(node: Any) -> bool:
    if not (
        dtype_of(node) in KERNEL_FLOATS and is_op(node) and node.target.overloadpacket in CASTS
    ):
        return False
    given = arguments(node)
    stays = str(given.get("device") or "cpu") == "cpu" and given.get("memory_format") is None
    return stays and dtype_of(node.args[0]) in KERNEL_FLOATS


def uncast(node: Any) -> Any:
    while is_float_cast(node):
        node = node.args[0]
    return node


def unwidened(node: Any) -> Any:
    """The same values in their first dtype."""
    is_exact = is_float_cast(node) and dtype_of(node) == torch.float32
    return unwidened(node.args[0]) if is_exact else node


def match(pattern: Any, value: Any, bound: dict[str, Any] | None = None) -> dict[str, Any] | None:
    bound = bound or {}
    if isinstance(pattern, str):
        value = unwidened(value)
        return {**bound, pattern: value} if bound.get(pattern, value) is value else None
    if not isinstance(pattern, tuple):
        numbers = isinstance(pattern, float) and isinstance(value, float)
        return bound if value == pattern or (numbers and abs(value - pattern) < 1e-7) else None
    op, *operands = pattern
    value = uncast(value)
    if getattr(value, "target", None) is not op or value.kwargs or len(value.args) != len(operands):
        return None
    for order in (operands, operands[::-1]) if op in (MUL, ADD) else (operands,):
        found: dict[str, Any] | None = bound
        for operand, argument in zip(order, value.args, strict=True):
            found = None if found is None else match(operand, argument, found)
        if found is not None:
            return found
    return None
