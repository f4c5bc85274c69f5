"""Opens up the ops that `quantize_dynamic`'s layers call, so that the fusions can see inside."""

from collections.abc import Hashable

import torch
from torch.fx import GraphModule, Node

from graph_quant.graph.constants import constant_of
from graph_quant.graph.editing import Builder, find, functional_pass, replace
from graph_quant.graph.nodes import arguments, dtype_of, op_of
from graph_quant.ops import ON_CODES, ops
from graph_quant.ops.linear import PER_TOKEN
from graph_quant.ops.qparams import activation_block
from graph_quant.passes._linears import patches_of, quantize_rows
from graph_quant.passes._patterns import KERNEL_FLOATS


def _quantized(
    builder: Builder, x: Node, rotation: Node | None, group_size: int
) -> dict[str, Node]:
    x = x if rotation is None else builder.call(ops.rotate.default, x, rotation)
    nodes = quantize_rows(builder, x, activation_block(group_size))
    return dict(zip(("codes", "scale", "zero_point"), nodes, strict=True))


@functional_pass
def expand_dynamic_linears(module: GraphModule) -> None:
    """Splits each whole quantized layer into a quantization and a product.

    dynamic_linear(x, w)  ->  linear(quantize(x, *choose_qparams(x)), w)
    """
    shared: dict[Hashable, dict[str, Node]] = {}
    for node in find(module, *ON_CODES):
        given, builder = arguments(node), Builder(node)
        x, rotation = given["x"], given["rotation"]
        if dtype_of(x) not in KERNEL_FLOATS or (rotation and constant_of(rotation) is None):
            continue
        if window := given.get("window"):
            x = patches_of(builder, x, window)
        key = x, rotation, given.get("group_size", PER_TOKEN)
        if key not in shared:
            shared[key] = _quantized(builder, *key)
        given["dtype"] = None if dtype_of(x) == torch.float32 else dtype_of(x)
        replace(node, builder.op(ON_CODES[op_of(node)], given | shared[key]))
