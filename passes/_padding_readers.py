"""Which positions of a (batch, length, ...) value an op reads. Those are no padding.

Pooling by a mask, picking a token and attending from a decoder read only some. Any op that is not
known here may read them all.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import Argument

from graph_quant._support.compat.torch_ops import OpOverload
from graph_quant.graph.editing import Builder
from graph_quant.graph.guards import without_gradient
from graph_quant.graph.nodes import arguments, aten, calls, dtype_of, shape_of
from graph_quant.ops import ops

# An added score this low leaves a weight of zero. Older models mask with -10000.
_HIDDEN = -5000.0
# Takes a builder and the positions so far, a (batch, length) boolean. Gives the ones to add.
Read = Callable[[Builder, Node], Node]
# Whether a node's value is known without running the layers whose padding is left out.
IsIndependent = Callable[[Any], bool]


def keys_seen(builder: Builder, mask: Node) -> Node:
    """Those that any query may see. It broadcasts to (batch, length)."""
    is_boolean = dtype_of(mask) == torch.bool
    seen = mask if is_boolean else builder.call(aten.gt.Scalar, mask, _HIDDEN)
    for _ in range(len(shape_of(mask) or ()), 4):
        seen = builder.call(aten.unsqueeze.default, seen, 0)
    return builder.call(aten.amax.default, seen, [1, 2])


def _where_nonzero(factor: Node, is_inverted: bool, builder: Builder, _: Node) -> Node:
    flags = builder.call(aten.eq.Scalar if is_inverted else aten.ne.Scalar, factor, 0)
    return builder.call(aten.any.dim, flags, 2)


def _marked(op: OpOverload, place: tuple[Any, ...], builder: Builder, real: Node) -> Node:
    """The positions that `op` would write to."""
    return builder.call(op, builder.call(aten.zeros_like.default, real), *place)


def _in_slice(start: object, end: object, step: int, builder: Builder, real: Node) -> Node:
    part = builder.call(aten.slice.Tensor, real, 1, start, end, step)
    marks = builder.call(aten.ones_like.default, part)
    return _marked(aten.slice_scatter.default, (marks, 1, start, end, step), builder, real)


def _gathered(index: Node, builder: Builder, real: Node) -> Node:
    positions = builder.call(aten.flatten.using_ints, index, 1)
    return _marked(aten.scatter.value, (1, positions, True), builder, real)


def _indexed(indices: list[Node], builder: Builder, real: Node) -> Node:
    mark = builder.call(aten.new_ones.default, real, [])
    return _marked(aten.index_put.default, (indices, mark), builder, real)


def _is_a_mask(node: Argument, x: Node, is_independent: IsIndependent) -> bool:
    """Whether it has a value for each position of `x`."""
    if (shape := shape_of(node)) is None:
        # As `zero_padding` writes its own, in a graph whose new nodes get no shapes.
        has_positions = calls(node, aten.unsqueeze.default) and bool(node.args[1] == 2)
    else:
        has_positions = len(shape) == 3 and shape[1] == (shape_of(x) or (0, 0))[1]
    return has_positions and is_independent(node)


def read_through_a_product(node: Node, is_independent: IsIndependent) -> Read | None:
    """Of `x * mask`, which is zero wherever the mask is, whatever `x` holds."""
    if not calls(node, aten.mul.Tensor):
        return None
    masks = (x for x in node.args if _is_a_mask(x, node, is_independent))
    mask: Any = next(masks, None)
    return mask and functools.partial(_where_nonzero, mask, False)


def is_handed_over(reader: Node) -> bool:
    """The caller gets zeros at the padded positions."""
    return (
        reader.op == "output" or isinstance(reader.target, type) or calls(reader, without_gradient)
    )


def read_by(reader: Node, x: Node, is_independent: IsIndependent) -> Read | None:
    """None if it may read every position of `x`."""
    reads_only_x = all(other is x or is_independent(other) for other in reader.all_input_nodes)
    # An attention's keys and values are two nodes.
    if not (reads_only_x or calls(reader, ops.attention.default)):
        return None
    if calls(reader, aten.mul.Tensor):
        return read_through_a_product(reader, is_independent)
    if not calls(reader, *_READERS):
        return None
    given = arguments(reader)
    if calls(reader, ops.attention.default):
        is_masked = given["mask"] is not None and is_independent(given["mask"])
        if is_masked and given["query"] is not x:
            return lambda builder, _: keys_seen(builder, given["mask"])
    elif calls(reader, aten.masked_fill.Scalar):
        if _is_a_mask(given["mask"], x, is_independent):
            return functools.partial(_where_nonzero, given["mask"], True)
    elif calls(reader, aten.index.Tensor):
        indices = given["indices"]
        if len(indices) == 2 and all(dtype_of(index) == torch.int64 for index in indices):
            return functools.partial(_indexed, indices)
    elif given["dim"] not in (1, -2):
        return None
    elif calls(reader, aten.gather.default):
        return functools.partial(_gathered, given["index"])
    elif calls(reader, aten.slice.Tensor):
        return functools.partial(_in_slice, given["start"], given["end"], given["step"])
    elif isinstance(index := given["index"], int):
        return functools.partial(_in_slice, index, index + 1 or None, 1)
    return None


_READERS = (
    ops.attention.default,
    aten.masked_fill.Scalar,
    aten.index.Tensor,
    aten.gather.default,
    aten.slice.Tensor,
    aten.select.int,
)
