"""Moves between (batch, heads, length, size) and the rows that the kernels take."""

from torch.fx import Node
from torch.fx.node import Argument

from graph_quant.graph.editing import Builder
from graph_quant.graph.nodes import arguments, aten, calls, input_of, shape_of

COPIES = (aten.contiguous.default, aten.clone.default)


def swaps_heads_and_length(node: Argument) -> bool:
    if calls(node, aten.permute.default):
        return [axis % 4 for axis in arguments(node)["dims"]] == [0, 2, 1, 3]
    if calls(node, aten.transpose.int):
        return {arguments(node)["dim0"] % 4, arguments(node)["dim1"] % 4} == {1, 2}
    return False


def as_rows(builder: Builder, heads: Node) -> Node:
    """(batch, heads, length, size) to (batch, length, heads * size)."""
    heads = uncopied(heads)
    if not swaps_heads_and_length(heads):
        return builder.call(
            aten.flatten.using_ints, builder.call(aten.transpose.int, heads, 1, 2), 2
        )
    split, shape = heads.args[0], shape_of(heads) or ()
    if (
        calls(split, aten.unflatten.int)
        and split.args[1] == 2
        and len(arguments(split)["sizes"]) == 2
    ):
        return split.all_input_nodes[0]
    if calls(split, aten.reshape.default) and shape_of(split.args[0]) == (
        shape[0],
        shape[2],
        shape[1] * shape[3],
    ):
        return input_of(split)
    return builder.call(aten.flatten.using_ints, split, 2)


def as_heads(builder: Builder, rows: Node, heads: int, size: int) -> Node:
    return builder.call(
        aten.transpose.int, builder.call(aten.unflatten.int, rows, 2, [heads, size]), 1, 2
    )


def uncopied(node: Node) -> Node:
    while calls(node, *COPIES):
        node = input_of(node)
    return node
