"""Moves the quantization of an activation into the linear that makes it or reads it."""

import torch
from torch.fx import GraphModule, Node

from graph_quant.graph.constants import constant_of
from graph_quant.graph.editing import Builder, drop_dead_nodes, find, functional_pass, replace
from graph_quant.graph.nodes import arguments, aten, calls, dtype_of, input_of
from graph_quant.ops import ON_CODES, ops, stock_ops
from graph_quant.passes._linears import Quantization, read_quantization


def _fuse_into_producer(found: Quantization) -> None:
    """Makes a linear quantize its own result. Its input must come from another fused op."""
    linear = found.x
    if not calls(linear, ops.linear.default) or not found.reads_alone:
        return
    given = arguments(linear)
    if given["residual"] is not None or given["norm"] or given["dtype"] == torch.float64:
        return
    if read_quantization(given["codes"]):
        return
    builder = Builder(linear)
    given["out_rotation"] = found.rotation and builder.moved(found.rotation)
    fused = builder.op(ops.linear_quantize.default, given | {"out_group_size": found.group_size})
    found.replace_by(builder.items(fused, 3))
    drop_dead_nodes([linear])


def _float_input(found: Quantization, dtype: torch.dtype | None) -> Node | None:
    """Returns the activation in the linear's own dtype, which the fused ops also return."""
    x = found.x
    if dtype == torch.float64 and not found.rotation:
        return input_of(x) if calls(x, aten.to.dtype) and x.args[1] == torch.float32 else None
    # The kernels take any strides.
    if calls(x, aten.contiguous.default) and found.is_dynamic and found.reads_alone:
        x = input_of(x)
    return x if dtype_of(x) in (None, dtype or torch.float32) else None


def _fuse_into_reader(linear: Node, found: Quantization, x: Node) -> None:
    given = arguments(linear) | {"x": x, "rotation": found.rotation}
    if calls(linear, ops.convolution.default):
        replace(linear, Builder(linear).op(ops.dynamic_convolution.default, given))
    elif found.is_dynamic:
        if calls(x, stock_ops.patches) and given["group_size"] != 0:
            given["x"], given["window"] = x.args
        replace(linear, Builder(linear).op(ops.dynamic_linear.default, given))
    elif given["group_size"] == 0 and constant_of(found.scale) is not None:
        replace(linear, Builder(linear).op(ops.static_linear.default, given))


@functional_pass
def fuse_quantization(module: GraphModule) -> None:
    """Fuses each quantization into the product before it or after it.

    linear(quantize(x, *choose_qparams(x)))  ->  dynamic_linear(x)
    """
    for codes in find(module, ops.quantize.default):
        found = read_quantization(codes)
        if found and found.is_dynamic and found.group_size in (16, 32, 64, 128):
            _fuse_into_producer(found)

    for linear in find(module, *ON_CODES.values()):
        given = arguments(linear)
        found = read_quantization(given["codes"])
        qparams = given["scale"], given["zero_point"]
        if found is None or qparams != (found.scale, found.zero_point):
            continue
        if (x := _float_input(found, given["dtype"])) is not None:
            _fuse_into_reader(linear, found, x)
