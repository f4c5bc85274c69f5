"""Quantizes the input of every product, with one `choose_qparams` node for each activation."""

from collections.abc import Hashable

import torch
from torch.fx import GraphModule, Node

from graph_quant.config import Config, Scheme, config_or_default
from graph_quant.graph.editing import Builder, graph_pass
from graph_quant.graph.effects import may_write
from graph_quant.graph.nodes import arguments, aten, calls, module_path, set_arguments
from graph_quant.graph.weights import WeightBuffers, table_of
from graph_quant.ops import ops
from graph_quant.ops.qparams import activation_block
from graph_quant.passes._linears import (
    Quantization,
    product_weights,
    qparams_constants,
    quantize_rows,
    read_rotation,
    read_round_trip,
)

# On a linear's node: the scale and zero point that a calibration gave its input, as numbers.
FIXED = "graph_quant.fixed"


def _round_trip(
    linear: Node,
    x: Node,
    group_size: int,
    rotation: str | None,
    dtype: torch.dtype,
    fixed: tuple[float, int] | None,
) -> Node:
    builder, block = Builder(linear), activation_block(group_size)
    if rotation:
        factors = builder.attribute(rotation)
        x = builder.call(ops.rotate.default, x, factors)
    elif dtype == torch.float64:
        # The kernels work in float32, and fusing must not change the bits.
        x = builder.call(aten.to.dtype, x, torch.float32)
    qparams = fixed and qparams_constants(builder, fixed, module_path(linear) or linear.name)
    codes, scale, zero_point = quantize_rows(builder, x, block, qparams)
    if not rotation:
        return builder.call(ops.dequantize.default, codes, scale, zero_point, block, dtype)
    values = builder.call(ops.dequantize.default, codes, scale, zero_point, block)
    return builder.call(ops.rotate.default, values, factors, True, dtype)


def _suits(existing: Quantization | None, scheme: Scheme, rotation: str | None) -> bool:
    if existing is None:
        return False
    its_rotation = existing.rotation.target if existing.rotation else None
    is_dynamic = scheme.activations != "calibrated"
    found = existing.group_size, existing.is_dynamic, its_rotation
    return found == (scheme.activation_group, is_dynamic, rotation)


@graph_pass
def insert_choose_qparams(module: GraphModule, config: Config | None = None) -> None:
    """Quantizes and dequantizes the input of each product that is to be quantized.

    linear(x, w)  ->  linear(dequantize(quantize(x, *choose_qparams(x))), w)

    Where the scheme rotates, x is rotated first and the dequantized values are rotated back.
    """
    table = table_of(product_weights(module, config_or_default(config)))
    entries = {weight.site.node: weight.entry for weight in table.weights}
    buffers = WeightBuffers(module)
    shared: dict[Hashable, Node] = {}
    for node in list(module.graph.nodes):
        if may_write(node):
            shared.clear()
        entry = entries.get(node)
        if entry is None:
            continue
        x = arguments(node)["input"]
        is_quantized = calls(read_rotation(x, inverse=True)[0], ops.dequantize.default)
        # An existing quantization stays, unless the weight is already rounded for another.
        if is_quantized and entry.values is None:
            continue
        scheme, rotation = buffers.planned(entry)
        if _suits(read_round_trip(x), scheme, rotation):
            continue
        key = (x, scheme.activation_group, rotation, entry.owner.form.dtype, node.meta.get(FIXED))
        if key not in shared:
            shared[key] = _round_trip(node, *key)
        set_arguments(node, input=shared[key])
