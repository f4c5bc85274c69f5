"""Decodes only the rows of a table that are read, where a model indexes the weight itself."""

import torch
from torch.fx import GraphModule, Node

from graph_quant.graph.editing import Builder, find, functional_pass, replace
from graph_quant.graph.nodes import arguments, aten, calls, dtype_of, input_of, op_of, rank_of
from graph_quant.ops import ops
from graph_quant.passes._patterns import KERNEL_FLOATS


def _picks_rows(node: Node) -> bool:
    given = arguments(node)
    if not calls(node, aten.index.Tensor):
        return bool(given["dim"] == 0)
    first, *others = given["indices"]
    # A mask of two axes would pick single values.
    return not others and dtype_of(first) not in (torch.bool, torch.uint8)


@functional_pass
def narrow_lookups(module: GraphModule) -> None:
    """Moves the indexing of a looked-up table to before the lookup.

    embedding(ids, table)[rows]  ->  embedding(ids[rows], table)
    """
    for node in find(module, aten.index.Tensor, aten.slice.Tensor, aten.index_select.default):
        rows = input_of(node)
        lookup = rows.args[0] if calls(rows, aten.to.dtype) else rows
        if not calls(lookup, ops.embedding.default) or not _picks_rows(node):
            continue
        given, builder = arguments(lookup), Builder(node)
        is_only_reader = len(rows.users) == len(lookup.users) == 1
        # A cast from a 16-bit dtype would have rounded twice.
        is_exact = rows is lookup or given["dtype"] in (None, torch.float32)
        is_of_rows = rank_of(given["indices"]) == 1
        if is_only_reader and is_exact and is_of_rows and dtype_of(node) in KERNEL_FLOATS:
            picked = builder.call(op_of(node), given["indices"], *node.args[1:], **node.kwargs)
            changes = {"indices": picked, "dtype": dtype_of(node)}
            replace(node, builder.op(op_of(lookup), given | changes))
