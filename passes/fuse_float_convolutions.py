"""Runs the small convolutions that stay in float on the native op, with their channels last."""

import math

from torch.fx import GraphModule, Node

from graph_quant.graph.constants import constant_of, origin_of
from graph_quant.graph.editing import Builder, find, functional_pass, replace
from graph_quant.graph.nodes import (
    arguments,
    aten,
    calls,
    dtype_of,
    is_fixed,
    order_at,
    rank_of,
    shape_of,
)
from graph_quant.ops import ops, stock_ops
from graph_quant.ops.geometry import MOST_EXTENT, Window
from graph_quant.passes._patterns import KERNEL_FLOATS

_CONVOLUTIONS = (
    *(aten.conv1d.default, aten.conv1d.padding, aten.conv2d.default, aten.conv2d.padding),
    aten.convolution.default,
)
# The op lays its weight out anew at each call. Past this size, torch's own kernels win.
_MOST_DENSE_WEIGHTS = 2**16
# With fewer outputs to a group, most lanes of a vector would stand idle.
_LEAST_GROUP_OUTPUTS = 4


def _suits(product: Node, weight: Node, window: Window) -> bool:
    shape = shape_of(weight) or ()
    rank = len(window.kernel)
    is_usual = rank in (1, 2) and rank_of(product) == rank + 2
    if not (is_usual and dtype_of(product) == dtype_of(weight) in KERNEL_FLOATS):
        return False
    if not all(is_fixed(size) and size for size in shape) or max(window.by_axis) > MOST_EXTENT:
        return False
    outputs, inputs = int(shape[0]) // window.groups, int(shape[1])
    if window.groups == 1:
        return math.prod(map(int, shape)) <= _MOST_DENSE_WEIGHTS
    is_narrow = _LEAST_GROUP_OUTPUTS <= outputs < 16 or (outputs >= 16 and inputs < 16)
    return is_narrow or outputs == inputs == 1


def _fused(builder: Builder, x: Node, weight: Node, bias: Node | None, window: Window) -> Node:
    """Convolves `x`, which has its channels first. The result has them last."""
    rows = builder.call(aten.movedim.int, x, -len(window.kernel) - 1, -1)
    return builder.call(ops.float_convolution.default, rows, weight, bias, *window[:5])


def _fuse_convolution(node: Node, *, spares_quantizable: bool = False) -> Node | None:
    given, builder = arguments(node), Builder(node)
    order = order_at(node)
    x, weight, bias = given["input"], given["weight"], given["bias"]
    kernel = (shape_of(weight) or ())[2:]
    has_fixed_window = set(node.all_input_nodes) <= {x, weight, bias} and all(map(is_fixed, kernel))
    if given.get("transposed") or not (has_fixed_window and order):
        return None
    window = Window.of([*map(int, kernel)], given | {"output_padding": 0}, transposed=False)
    if not _suits(node, weight, window):
        return None
    if spares_quantizable and not window.reason_to_stay_float([*map(int, shape_of(weight) or ())]):
        return None
    y = builder.call(aten.movedim.int, _fused(builder, x, weight, bias, window), -1, 1 - len(order))
    return y if order == [0, *range(2, len(order)), 1] else builder.in_order(y, order)


def _fuse_linear(node: Node) -> Node | None:
    """Fuses a linear that `normalize` made from a convolution, and that then stayed in float."""
    rows, weight, bias = arguments(node).values()
    place = None if constant_of(weight) is None else origin_of(weight).place
    if place is None or len(place.shape) <= 2:
        return None
    if calls(rows, stock_ops.patches):
        window = Window.from_axes(arguments(rows)["window"])
    elif math.prod(place.shape[2:]) == 1:
        window = Window.of(place.shape[2:], {}, transposed=False)
    else:
        return None
    if not _suits(node, weight, window):
        return None
    if calls(rows, stock_ops.patches):
        return _fused(Builder(node), rows.all_input_nodes[0], weight, bias, window)
    return Builder(node).call(ops.float_convolution.default, rows, weight, bias, *window[:5])


@functional_pass
def fuse_float_convolutions(module: GraphModule) -> None:
    """Replaces each small float convolution by `float_convolution`.

    conv2d(x, w, groups=channels)  ->  channels_first(float_convolution(channels_last(x), w))
    """
    for node in find(module, *_CONVOLUTIONS, aten.linear.default):
        fused = _fuse_linear(node) if calls(node, aten.linear.default) else _fuse_convolution(node)
        if fused is not None:
            replace(node, fused)


@functional_pass
def fuse_unquantizable_convolutions(module: GraphModule) -> None:
    """Does what `fuse_float_convolutions` does, but only where no config would quantize."""
    for node in find(module, *_CONVOLUTIONS):
        if (fused := _fuse_convolution(node, spares_quantizable=True)) is not None:
            replace(node, fused)
