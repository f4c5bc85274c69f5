"""Moves the quantization of an activation into the linear that makes it or reads it."""

import torch
from torch.fx import GraphModule, Node

from graph_quant.graph.constants import constant_of
from graph_quant.graph.editing import Builder, drop_dead_nodes, find, functional_pass, replace
from graph_quant.graph.nodes import arguments, aten, calls, dtype_of, input_of
from graph_quant.ops import ops, stock_ops
from graph_quant.passes._linears import Quantization, read_quantization


def _fuse_into_producer(found: Quantization) -> None:
    """The float activation is never stored. The producer's own input must be codes already."""
    linear, between = found.x, found.readers[1:]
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
    old = (found.codes, found.scale, found.zero_point)
    for node, item in zip(old, builder.items(fused, 3), strict=True):
        replace(node, item)
    drop_dead_nodes([*between, linear])


def _float_input(found: Quantization, dtype: torch.dtype | None) -> Node | None:
    """The activation in the linear's own dtype, which the fused ops also return."""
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
    """linear(quantize(x, *choose_qparams(x)))  ->  dynamic_linear(x)"""
    for codes in find(module, ops.quantize.default):
        found = read_quantization(codes)
        if found and found.is_dynamic and found.group_size in (16, 32, 64, 128):
            _fuse_into_producer(found)

    for linear in find(module, ops.linear.default, ops.convolution.default):
        given = arguments(linear)
        found = read_quantization(given["codes"])
        if found is None or (given["scale"], given["zero_point"]) != (
            found.scale,
            found.zero_point,
        ):
            continue
        if (x := _float_input(found, given["dtype"])) is not None:
            _fuse_into_reader(linear, found, x)
