"""Leaves the channels last from one convolution to the next, as the kernels have them."""

import operator
from typing import NamedTuple

from torch.fx import GraphModule, Node
from torch.fx.node import Argument

from graph_quant.graph.editing import Builder, drop_dead_nodes, find, functional_pass, replace
from graph_quant.graph.effects import STRIDE_READERS, exposed_values, may_be_view
from graph_quant.graph.nodes import (
    arguments,
    aten,
    calls,
    dtype_of,
    function_of,
    item_of,
    only_user,
    order_at,
    rank_of,
    same_shape_and_dtype,
    shape_of,
)
from graph_quant.ops import PRODUCTS, ops, stock_ops
from graph_quant.passes._linears import FLOAT_PRODUCTS
from graph_quant.passes._patterns import ADD, KERNEL_FLOATS, MUL, activation_name

_PRODUCTS = (*FLOAT_PRODUCTS, *PRODUCTS)
_STATISTICS = ("running_mean", "running_var", "weight", "bias", "eps")
# A value with its channels last, and the axis that they came from, counted from the end.
_ChannelsLast = tuple[Node | None, int]
_NOT_MOVED: _ChannelsLast = (None, 0)


class _Pooling(NamedTuple):
    kind: str
    kernel: list[int]
    stride: list[int]
    padding: list[int]
    ceil_mode: bool


_WHOLE_PICTURE = _Pooling("mean", [], [], [], ceil_mode=False)


def _pads_with_zeros(node: Node) -> bool:
    if not calls(node, aten.pad.default, aten.constant_pad_nd.default):
        return False
    given = arguments(node)
    return given.get("mode", "constant") == "constant" and given["value"] in (None, 0)


def _pair(sizes: int | list[int]) -> list[int]:
    return [sizes, sizes] if isinstance(sizes, int) else [sizes[0], sizes[-1]]


def _pooling_of(node: Node) -> _Pooling | None:
    """Reads a pooling of (batch, channels, height, width). A mean may drop the last two axes."""
    windowed = (aten.max_pool2d.default, aten.avg_pool2d.default)
    if not calls(node, *windowed, aten.adaptive_avg_pool2d.default, aten.mean.dim):
        return None
    x, given = node.args[0], arguments(node)
    is_picture = rank_of(x) == 4 and dtype_of(x) == dtype_of(node) in KERNEL_FLOATS
    if not is_picture or len(node.all_input_nodes) > 1:
        return None
    if calls(node, aten.mean.dim):
        return _WHOLE_PICTURE if {axis % 4 for axis in given["dim"] or ()} == {2, 3} else None
    if not calls(node, *windowed):
        return _WHOLE_PICTURE if _pair(given["output_size"]) == [1, 1] else None
    if given.get("divisor_override") or _pair(given.get("dilation", 1)) != [1, 1]:
        return None
    mean = "mean_with_padding" if given.get("count_include_pad") else "mean"
    kind = "max" if calls(node, aten.max_pool2d.default) else mean
    kernel = _pair(given["kernel_size"])
    stride, padding = _pair(given["stride"] or kernel), _pair(given["padding"])
    return _Pooling(kind, kernel, stride, padding, given["ceil_mode"])


def _moved(node: Argument) -> _ChannelsLast:
    """Returns the value whose last axis a node has moved, and where that axis went."""
    if calls(node, aten.contiguous.default):
        return _moved(node.args[0])
    if not calls(node, aten.movedim.int):
        return _NOT_MOVED
    x, source, destination = arguments(node).values()
    return (x, destination) if source == -1 and destination < -1 else _NOT_MOVED


def _sets_order(node: Node) -> bool:
    if calls(node, aten.permute.default):
        return all(map(_sets_order, node.users))
    return calls(node, aten.contiguous.default)


def _pin_exposed(module: GraphModule, seeds: set[Node], exposed: set[Node]) -> bool:
    """Keeps the strides that the caller sees, since others will change. Returns whether it can."""
    reached, readers = set(seeds), {}
    for node in module.graph.nodes:
        if calls(node, *_PRODUCTS) or not reached.intersection(node.all_input_nodes):
            continue
        reached.add(node)
        maker = node.all_input_nodes[0] if calls(node, operator.getitem) else node
        if node in exposed and rank_of(node) > 1 and not may_be_view(maker):
            seen_by = (
                x for x in node.users if x.op == "output" or (x in exposed and may_be_view(x))
            )
            if loose := [x for x in seen_by if not _sets_order(x)]:
                readers[node] = loose
    if any(order_at(node) is None for node in readers):
        return False
    for node, loose in readers.items():
        pinned = Builder(node.next).in_order(node, order_at(node))
        for reader in loose:
            reader.replace_input_with(node, pinned)
    return True


def _is_per_channel(other: Argument, node: Node, axis: int) -> bool:
    shape, whole = shape_of(other), shape_of(node)
    if not (shape and whole and -axis <= len(shape) <= len(whole)):
        return False
    if dtype_of(other) != dtype_of(node):
        return False
    return [*shape] == [whole[axis] if at == axis else 1 for at in range(-len(shape), 0)]


def _norm_arguments(node: Node, x: Argument) -> list[Argument] | None:
    """Returns the arguments of `channel_norm`, if the node scales or shifts each channel of `x`."""
    y, axis = _moved(x)
    is_read_once = isinstance(x, Node) and y and only_user(x) and only_user(y)
    if not (is_read_once and dtype_of(node) in KERNEL_FLOATS and same_shape_and_dtype(x, node)):
        return None
    if calls(node, MUL, ADD):
        other = node.args[1] if node.args[0] is x else node.args[0]
        if not _is_per_channel(other, node, axis):
            return None
        if calls(y, stock_ops.channel_norm) and calls(node, ADD) and y.args[4] is None:
            return [*y.args[:4], other, y.args[5]]
        parts = [other, None] if calls(node, MUL) else [None, other]
        return [y, None, None, *parts, 0.0] if calls(y, *_PRODUCTS) else None
    given = arguments(item_of(node, 0) or node)
    is_fixed = not given.get("training") and isinstance(given["eps"], float)
    fits = is_fixed and calls(y, *_PRODUCTS) and axis + rank_of(node) == 1
    return [y, *(given[name] for name in _STATISTICS)] if fits else None


def _with_channels_last(node: Node) -> _ChannelsLast:
    """Rebuilds a node on the channels-last form of its input, if it can be."""
    call, operands = Builder(node).call, node.args[:1]
    if calls(item_of(node, 0), aten._native_batch_norm_legit_no_training.default):
        operands = node.all_input_nodes[0].args[:1]
    elif calls(node, MUL, ADD) and arguments(node).get("alpha", 1) == 1:
        operands = node.args[:2]
    elif not (
        calls(node, aten.batch_norm.default) or activation_name(node) or _pads_with_zeros(node)
    ):
        return _NOT_MOVED
    for x in operands:
        y, axis = _moved(x)
        if y is None:
            continue
        if activation_name(node):
            return call(function_of(node), y, *node.args[1:], **node.kwargs), axis
        if _pads_with_zeros(node):
            sizes = arguments(node)["pad"]
            is_spatial = len(sizes) <= 2 * (-axis - 1)
            return (call(aten.pad.default, y, [0, 0, *sizes]), axis) if is_spatial else _NOT_MOVED
        if found := _norm_arguments(node, x):
            return call(stock_ops.channel_norm, *found), axis
        if calls(node, ADD) and all(same_shape_and_dtype(x, node) for x in operands):
            return call(ADD, *(_last(x, axis, Builder(node)) for x in operands)), axis
        if calls(node, MUL, ADD) and all(_moved(x)[1] == axis for x in operands):
            return call(function_of(node), *(_moved(x)[0] for x in operands)), axis
    return _NOT_MOVED


def _pooled(node: Node) -> Node | None:
    pooling = _pooling_of(node)
    y, axis = _moved(node.args[0]) if pooling else _NOT_MOVED
    if pooling is None or axis != -3:
        return None
    call = Builder(node).call
    pooled = call(ops.pool.default, y, *pooling)
    if rank_of(node) == 2:
        return call(aten.flatten.using_ints, pooled, 1)
    return call(aten.movedim.int, pooled, -1, axis)


def _last(x: Argument, axis: int, builder: Builder) -> Node:
    y, its_axis = _moved(x)
    return y if y and its_axis == axis else builder.call(aten.movedim.int, x, axis, -1)


@functional_pass
def keep_channels_last(module: GraphModule) -> None:
    """Moves norms, activations, sums and pooling to before each change of layout.

    relu(batch_norm(channels_first(y)))  ->  channels_first(relu(channel_norm(y)))

    Other ops get a view, and torch keeps its layout through them.
    """
    seeds = {x for x in find(module, aten.movedim.int) if calls(_moved(x)[0], *_PRODUCTS)}
    if not seeds or find(module, *STRIDE_READERS):
        return
    if not _pin_exposed(module, seeds, exposed_values(module.graph)):
        return
    exposed = exposed_values(module.graph)
    for node in list(module.graph.nodes):
        inputs = node.all_input_nodes
        if calls(node, aten.contiguous.default) and inputs[0] in seeds and node not in exposed:
            replace(node, inputs[0])
        elif calls(node, aten.movedim.int) and node.args[2] == -1 and node not in exposed:
            y, axis = _moved(inputs[0])
            if y and axis == node.args[1]:
                replace(node, y)
        elif (pooled := _pooled(node)) is not None:
            replace(node, pooled)
            drop_dead_nodes(inputs)
        else:
            y, axis = _with_channels_last(node)
            if y is not None:
                replace(node, Builder(node).call(aten.movedim.int, y, -1, axis))
                drop_dead_nodes(inputs)
