"""Replaces spelled-out GELU, SiLU and RMSNorm by the ops that the fusions look for."""

import math
from typing import Any

from torch.fx import GraphModule, Node

from graph_quant.graph.editing import Builder, functional_pass, replace
from graph_quant.graph.nodes import aten, calls, dtype_of, same_shape_and_dtype, shape_of
from graph_quant.ops import ops
from graph_quant.passes._patterns import ADD, KERNEL_FLOATS, MUL, match, uncast

_POW = aten.pow.Tensor_Scalar
_ROOT = math.sqrt(2 / math.pi)
_CUBES = [
    (MUL, (_POW, "x", 3), 0.044715),
    (MUL, (MUL, (MUL, "x", 0.044715), "x"), "x"),
]
_TANH_ARGUMENTS = [
    *((MUL, (ADD, "x", cube), _ROOT) for cube in _CUBES),
    (MUL, (MUL, "x", _ROOT), (ADD, (MUL, (MUL, "x", 0.044715), "x"), 1)),
]
_ERF_ARGUMENTS = [(aten.div.Tensor, "x", math.sqrt(2)), (MUL, "x", math.sqrt(0.5))]
_GELUS = [
    (form, approximate)
    for curve, approximate in [
        *(((aten.tanh.default, inner), "tanh") for inner in _TANH_ARGUMENTS),
        *(((aten.erf.default, inner), "none") for inner in _ERF_ARGUMENTS),
    ]
    for form in (
        (MUL, (MUL, "x", 0.5), (ADD, curve, 1)),
        (MUL, "x", (MUL, (ADD, curve, 1), 0.5)),
    )
]
_SILU = (MUL, "x", (aten.sigmoid.default, "x"))
_RMS_NORMS = [
    (
        MUL,
        (MUL, "x", (aten.rsqrt.default, (ADD, (aten.mean.dim, square, [-1], True), "eps"))),
        "weight",
    )
    for square in ((_POW, "x", 2), (MUL, "x", "x"), (aten.square.default, "x"))
]


def _as_single_op(node: Node) -> Node | None:
    def matched(pattern: Any) -> dict[str, Any] | None:
        found = match(pattern, node)
        return found if found and same_shape_and_dtype(found["x"], node) else None

    call = Builder(node).call
    for pattern, approximate in _GELUS:
        if found := matched(pattern):
            return call(aten.gelu.default, found["x"], approximate=approximate)
    if found := matched(_SILU):
        return call(aten.silu.default, found["x"])
    for formula in _RMS_NORMS:
        if (found := matched(formula)) and isinstance(found["eps"], float):
            x, weight, width = found["x"], found["weight"], (shape_of(node) or ())[-1:]
            if shape_of(weight) != width or not isinstance(width[0], int) or not width[0]:
                continue
            if dtype_of(weight) == dtype_of(x):
                return call(aten.rms_norm.default, x, [*width], weight, found["eps"])
            if dtype_of(weight) in KERNEL_FLOATS and dtype_of(x) in KERNEL_FLOATS:
                return call(ops.norm.default, x, weight, None, found["eps"], False)
    return None


@functional_pass
def recognize_formulas(module: GraphModule) -> None:
    """0.5 * x * (1 + tanh(...))  ->  gelu(x);  w * x * rsqrt(mean(x**2) + eps)  ->  rms_norm"""
    for node in [node for node in module.graph.nodes if calls(uncast(node), MUL)]:
        if (single := _as_single_op(node)) is not None:
            replace(node, single)
