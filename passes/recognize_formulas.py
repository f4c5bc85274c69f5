"""Replaces spelled-out activation functions and RMSNorm by the ops that the fusions look for."""

import math
from collections.abc import Iterator

from torch.fx import GraphModule, Node

from graph_quant.graph.editing import Builder, functional_pass, replace
from graph_quant.graph.nodes import aten, calls, dtype_of, is_fixed, same_shape_and_dtype, shape_of
from graph_quant.ops import ops, stock_ops
from graph_quant.passes._patterns import (
    KERNEL_FLOATS,
    MUL,
    Bindings,
    Pattern,
    Variable,
    match,
    op_pattern,
    uncast,
)

_X, _WEIGHT, _EPS = Variable("x"), Variable("weight"), Variable("eps")


def _gelu_formulas() -> Iterator[tuple[Pattern, str]]:
    """Yields each spelling of GELU, with the `approximate` argument of the op that it equals."""
    slope, cubic = math.sqrt(2 / math.pi), 0.044715
    tanh_arguments = (
        (_X + _X**3 * cubic) * slope,
        (_X + _X * cubic * _X * _X) * slope,
        _X * slope * (_X * cubic * _X + 1),
    )
    erf_arguments = (_X / math.sqrt(2), _X * math.sqrt(0.5))
    curves = [(op_pattern(aten.tanh.default, inner), "tanh") for inner in tanh_arguments]
    curves += [(op_pattern(aten.erf.default, inner), "none") for inner in erf_arguments]
    for curve, approximate in curves:
        yield _X * 0.5 * (curve + 1), approximate
        yield _X * ((curve + 1) * 0.5), approximate


def _rms_norm_formulas() -> Iterator[Pattern]:
    for square in (_X**2, _X * _X, op_pattern(aten.square.default, _X)):
        mean_square = op_pattern(aten.mean.dim, square, [-1], True)
        total = mean_square + _EPS
        for factor in (op_pattern(aten.rsqrt.default, total), total**-0.5):
            yield _X * factor * _WEIGHT
            yield _X * factor


_GELUS = list(_gelu_formulas())
_SILU = _X * op_pattern(aten.sigmoid.default, _X)
_QUICK_GELU = _X * op_pattern(aten.sigmoid.default, _X * 1.702)
_RMS_NORMS = list(_rms_norm_formulas())


def _matched(formula: Pattern, node: Node) -> Bindings | None:
    found = match(formula, node)
    return found if found and same_shape_and_dtype(found["x"], node) else None


def _as_rms_norm(node: Node, found: Bindings) -> Node | None:
    x, weight, eps = found["x"], found.get("weight"), found["eps"]
    last_axis = (shape_of(node) or ())[-1:]
    fits = last_axis and (weight is None or shape_of(weight) == last_axis)
    if not (isinstance(eps, float) and fits):
        return None
    width = last_axis[0]
    if not is_fixed(width) or width == 0:
        return None
    if weight is None or dtype_of(weight) == dtype_of(x):
        return Builder(node).call(aten.rms_norm.default, x, [width], weight, eps)
    # ATen's op wants its weight in the input's dtype.
    if dtype_of(weight) in KERNEL_FLOATS and dtype_of(x) in KERNEL_FLOATS:
        return Builder(node).call(ops.norm.default, x, weight, None, eps, False)
    return None


def _as_single_op(node: Node) -> Node | None:
    for formula, approximate in _GELUS:
        if found := _matched(formula, node):
            return Builder(node).call(aten.gelu.default, found["x"], approximate=approximate)
    if found := _matched(_SILU, node):
        return Builder(node).call(aten.silu.default, found["x"])
    if found := _matched(_QUICK_GELU, node):
        return Builder(node).call(stock_ops.quick_gelu, found["x"])
    for formula in _RMS_NORMS:
        if (found := _matched(formula, node)) and (norm := _as_rms_norm(node, found)):
            return norm
    return None


@functional_pass
def recognize_formulas(module: GraphModule) -> None:
    """Replaces each spelled-out activation or RMSNorm by one op.

    0.5 * x * (1 + tanh(...))  ->  gelu(x);  w * x * rsqrt(mean(x**2) + eps)  ->  rms_norm
    """
    # From the end, so that a formula comes before any shorter one inside it.
    for node in [node for node in reversed(module.graph.nodes) if calls(uncast(node), MUL)]:
        if node.users and (single := _as_single_op(node)) is not None:
            replace(node, single)
