"""Which nodes treat each position of a (batch, length, width) value alone."""

import operator
from typing import Any

import torch
from torch.fx import Node

from graph_quant.graph.effects import is_pure
from graph_quant.graph.nodes import (
    arguments,
    aten,
    calls,
    dtype_of,
    is_op,
    op_of,
    rank_of,
    shape_of,
    spec_of,
)
from graph_quant.ops import LINEARS, ops, ops_where
from graph_quant.passes._patterns import KERNEL_FLOATS, is_float_cast
from graph_quant.passes._translator import is_size

OUR_ROW_OPS = (*ops_where(lambda spec: spec.row_arguments), ops.attention.default)
QUANTIZING = (ops.rotate.default, ops.choose_qparams.default, ops.quantize.default)
_ALONG_AN_AXIS = (
    aten.split_with_sizes.default,
    aten.split.Tensor,
    aten.chunk.default,
    aten.slice.Tensor,
    aten.cat.default,
)


def batch_and_length(node: Node) -> tuple[Any, ...]:
    return (shape_of(node) or ())[:2]


def is_float_rows(node: Node) -> bool:
    return rank_of(node) == 3 and dtype_of(node) in KERNEL_FLOATS


def row_inputs(node: Node) -> list[Node] | None:
    """Returns the inputs that have positions, if the node treats each position alone.

    An attention counts too, with its queries, keys and values. Its callers must tell those apart.
    """
    if calls(node, operator.getitem):
        return node.all_input_nodes if row_inputs(node.all_input_nodes[0]) else None
    if not (is_op(node) and is_pure(node)):
        return None
    given = arguments(node)
    if (spec := spec_of(node)) and calls(node, *OUR_ROW_OPS):
        names = spec.row_arguments or ("query", "key", "value")
        rows = [given[name] for name in names if given[name] is not None]
        # After a state is loaded, values between our ops have no shapes. A region's edges do.
        is_rows = shape_of(rows[0]) is None or rank_of(rows[0]) == 3
        return rows if is_rows and not spec.why_rows_mix() else None
    if calls(node, aten.layer_norm.default, aten.rms_norm.default):
        rows = [given["input"]] if len(given["normalized_shape"]) == 1 else []
    elif calls(node, aten.linear.default):
        rows = [given["input"]] if all(x.op == "get_attr" for x in node.all_input_nodes[1:]) else []
    elif calls(node, *_ALONG_AN_AXIS):
        rows = [x for x in node.all_input_nodes if shape_of(x)] if given["dim"] in (-1, 2) else []
        if given["dim"] == -1 and calls(node.args[0], *LINEARS):
            return node.all_input_nodes[:1]
    elif (
        torch.Tag.pointwise in op_of(node).tags
        or is_float_cast(node)
        or calls(node, aten.contiguous.default)
    ):
        rows = [x for x in node.all_input_nodes if rank_of(x) > 1]
    else:
        return None
    is_known = all(shape_of(x) is not None or is_size(x) for x in node.all_input_nodes)
    return rows if rows and all(map(is_float_rows, rows)) and is_known else None
