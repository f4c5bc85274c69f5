"""Replaces spelled-out GELU, SiLU and RMSNorm by the ops that the fusions look for."""

import math
from typing import Any

from torch.fx import GraphModule, Node

from graph_quant.graph.constants import constant_of
from graph_quant.graph.editing import Builder, find, functional_pass, replace
from graph_quant.graph.nodes import aten, calls, dtype_of, same_shape_and_dtype, shape_of

# A pattern is (op, operand patterns...), a number, a list, or a name that binds what it meets.
_MUL, _ADD, _POW = aten.mul.Tensor, aten.add.Tensor, aten.pow.Tensor_Scalar
_ROOT = math.sqrt(2 / math.pi)
_CUBES = [
    (_MUL, (_POW, "x", 3), 0.044715),
    (_MUL, (_MUL, (_MUL, "x", 0.044715), "x"), "x"),
]
_TANH_ARGUMENTS = [
    *((_MUL, (_ADD, "x", cube), _ROOT) for cube in _CUBES),
    (_MUL, (_MUL, "x", _ROOT), (_ADD, (_MUL, (_MUL, "x", 0.044715), "x"), 1)),
]
_ERF_ARGUMENTS = [(aten.div.Tensor, "x", math.sqrt(2)), (_MUL, "x", math.sqrt(0.5))]
_GELUS = [
    (form, approximate)
    for curve, approximate in [
        *(((aten.tanh.default, inner), "tanh") for inner in _TANH_ARGUMENTS),
        *(((aten.erf.default, inner), "none") for inner in _ERF_ARGUMENTS),
    ]
    for form in (
        (_MUL, (_MUL, "x", 0.5), (_ADD, curve, 1)),
        (_MUL, "x", (_MUL, (_ADD, curve, 1), 0.5)),
    )
]
_SILU = (_MUL, "x", (aten.sigmoid.default, "x"))
_RMS_NORMS = [
    (
        _MUL,
        (_MUL, "x", (aten.rsqrt.default, (_ADD, (aten.mean.dim, square, [-1], True), "eps"))),
        "weight",
    )
    for square in ((_POW, "x", 2), (_MUL, "x", "x"), (aten.square.default, "x"))
]


def _match(pattern: Any, value: Any, bound: dict[str, Any]) -> dict[str, Any] | None:
    if isinstance(pattern, str):
        return {**bound, pattern: value} if bound.get(pattern, value) is value else None
    if not isinstance(pattern, tuple):
        numbers = isinstance(pattern, float) and isinstance(value, float)
        return bound if value == pattern or (numbers and abs(value - pattern) < 1e-7) else None
    op, *operands = pattern
    if not calls(value, op) or value.kwargs or len(value.args) != len(operands):
        return None
    for order in (operands, operands[::-1]) if op in (_MUL, _ADD) else (operands,):
        found: dict[str, Any] | None = bound
        for operand, argument in zip(order, value.args, strict=True):
            found = None if found is None else _match(operand, argument, found)
        if found is not None:
            return found
    return None


def _as_single_op(node: Node) -> Node | None:
    def match(pattern: Any) -> dict[str, Any] | None:
        found = _match(pattern, node, {})
        return found if found and same_shape_and_dtype(found["x"], node) else None

    call = Builder(node).call
    for pattern, approximate in _GELUS:
        if found := match(pattern):
            return call(aten.gelu.default, found["x"], approximate=approximate)
    if found := match(_SILU):
        return call(aten.silu.default, found["x"])
    for formula in _RMS_NORMS:
        if (found := match(formula)) and isinstance(found["eps"], float):
            weight, shape = constant_of(found["weight"]), shape_of(node) or ()
            if weight is not None and weight.shape == shape[-1:] and weight.dtype == dtype_of(node):
                return call(
                    aten.rms_norm.default, found["x"], [shape[-1]], found["weight"], found["eps"]
                )
    return None


@functional_pass
def recognize_formulas(module: GraphModule) -> None:
    """0.5 * x * (1 + tanh(...))  ->  gelu(x);  w * x * rsqrt(mean(x**2) + eps)  ->  rms_norm"""
    for node in find(module, _MUL):
        if (single := _as_single_op(node)) is not None:
            replace(node, single)
