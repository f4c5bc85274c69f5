"""Finds the parts of a graph where padding can be left out.

A position is padding if no query of a self-attention may see it, and no later op reads it. Around
that attention, ops that treat each position alone need not compute it.
"""

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.fx import Node
from torch.fx.node import Argument

from graph_quant._support.compat.torch_ops import OpOverload
from graph_quant.graph.editing import Builder
from graph_quant.graph.guards import without_gradient
from graph_quant.graph.nodes import arguments, aten, calls, dtype_of, rank_of, shape_of
from graph_quant.ops import LINEARS, ops
from graph_quant.passes._rowwise import OUR_ROW_OPS, batch_and_length, is_float_rows, row_inputs

_READERS = (
    ops.attention.default,
    aten.masked_fill.Scalar,
    aten.index.Tensor,
    aten.gather.default,
    aten.slice.Tensor,
    aten.select.int,
)
# An added score this low leaves a weight of zero. Older models mask with -10000.
_HIDDEN = -5000.0
# Builds the positions that a later op reads. Its node is the (batch, length) boolean so far.
_Read = Callable[[Builder, Node], Node]
# Whether a node's value is known without running the layers whose padding is left out.
_IsIndependent = Callable[[Any], bool]


def _keys_seen(builder: Builder, mask: Node) -> Node:
    """Returns the keys that any query may see, which broadcast to (batch, length)."""
    is_boolean = dtype_of(mask) == torch.bool
    seen = mask if is_boolean else builder.call(aten.gt.Scalar, mask, _HIDDEN)
    for _ in range(rank_of(mask), 4):
        seen = builder.call(aten.unsqueeze.default, seen, 0)
    return builder.call(aten.amax.default, seen, [1, 2])


def _compared_with_zero(factor: Node, comparison: OpOverload, builder: Builder, _: Node) -> Node:
    return builder.call(aten.any.dim, builder.call(comparison, factor, 0), 2)


def _marked(builder: Builder, like: Node, axis: int, indices: Node) -> Node:
    blank = builder.call(aten.zeros_like.default, like)
    return builder.call(aten.scatter.value, blank, axis, indices, True)


def _picked(op: OpOverload, where: tuple[Any, ...], builder: Builder, real: Node) -> Node:
    """Returns the positions that `op` reads, by running it on the positions' numbers."""
    call = builder.call
    flat = call(aten.flatten.using_ints, real)
    ones = call(aten.ones_like.default, flat, dtype=torch.int64)
    numbers = call(aten.sub.Tensor, call(aten.cumsum.default, ones, 0), ones)
    sizes = [call(aten.sym_size.int, real, axis) for axis in (0, 1)]
    picks = call(op, call(aten.reshape.default, numbers, sizes), *where)
    marks = _marked(builder, flat, 0, call(aten.flatten.using_ints, picks))
    return call(aten.reshape.default, marks, sizes)


def _gathered(index: Node, builder: Builder, real: Node) -> Node:
    return _marked(builder, real, 1, builder.call(aten.flatten.using_ints, index, 1))


def _is_a_mask(node: Argument, x: Node, is_independent: _IsIndependent) -> bool:
    """Whether a node is independent, and has a value for each position of `x`."""
    if (shape := shape_of(node)) is None:
        # As `zero_padding` writes its own, in a graph whose new nodes get no shapes.
        has_positions = calls(node, aten.unsqueeze.default) and bool(node.args[1] == 2)
    else:
        has_positions = len(shape) == 3 and shape[1] == (shape_of(x) or (0, 0))[1]
    return has_positions and is_independent(node)


def _read_through_a_product(node: Node, is_independent: _IsIndependent) -> _Read | None:
    """Returns the positions that `x * mask` reads, which are those where the mask is not zero."""
    if not calls(node, aten.mul.Tensor):
        return None
    masks = (x for x in node.args if _is_a_mask(x, node, is_independent))
    mask: Any = next(masks, None)
    return mask and functools.partial(_compared_with_zero, mask, aten.ne.Scalar)


def _is_handed_over(reader: Node) -> bool:
    """Whether a reader gives its input to the caller, who gets zeros at the padded positions."""
    return (
        reader.op == "output" or isinstance(reader.target, type) or calls(reader, without_gradient)
    )


def _read_by(reader: Node, x: Node, is_independent: _IsIndependent) -> _Read | None:
    """Returns the positions of `x` that a later op reads, or None if it may read them all.

    Pooling by a mask, picking a token and attending from a decoder read only some.
    """
    reads_only_x = all(other is x or is_independent(other) for other in reader.all_input_nodes)
    # An attention's keys and values are two nodes.
    if not (reads_only_x or calls(reader, ops.attention.default)):
        return None
    if calls(reader, aten.mul.Tensor):
        return _read_through_a_product(reader, is_independent)
    if not calls(reader, *_READERS):
        return None
    given = arguments(reader)
    if calls(reader, ops.attention.default):
        is_masked = given["mask"] is not None and is_independent(given["mask"])
        if is_masked and given["query"] is not x:
            return lambda builder, _: _keys_seen(builder, given["mask"])
    elif calls(reader, aten.masked_fill.Scalar):
        if _is_a_mask(given["mask"], x, is_independent):
            return functools.partial(_compared_with_zero, given["mask"], aten.eq.Scalar)
    elif calls(reader, aten.index.Tensor):
        indices = given["indices"]
        if len(indices) == 2 and all(dtype_of(index) == torch.int64 for index in indices):
            return functools.partial(_picked, aten.index.Tensor, (indices,))
    elif given["dim"] not in (1, -2):
        return None
    elif calls(reader, aten.gather.default):
        return functools.partial(_gathered, given["index"])
    elif calls(reader, aten.slice.Tensor):
        where = 1, given["start"], given["end"], given["step"]
        return functools.partial(_picked, aten.slice.Tensor, where)
    elif isinstance(index := given["index"], int):
        return functools.partial(_picked, aten.select.int, (1, index))
    return None


@dataclass
class Region:
    """Connected nodes around self-attentions, each of which treats its positions alone."""

    # In the graph's order, each with its inputs that have positions.
    nodes: dict[Node, list[Node]]
    attentions: list[Node]
    # The positions that later ops read.
    reads: list[_Read] = field(default_factory=list)

    @property
    def entries(self) -> list[Node]:
        inputs = (x for rows in self.nodes.values() for x in rows)
        return [*dict.fromkeys(x for x in inputs if x not in self.nodes)]

    def readers(self, node: Node) -> list[Node]:
        """Returns the node's users outside the region."""
        return [user for user in node.users if user not in self.nodes]

    def value_readers(self, node: Node) -> list[Node]:
        """Returns the users outside the region that read more than the node's size."""
        return [x for x in self.readers(node) if not calls(x, aten.sym_size.int)]

    def real_positions(self, builder: Builder) -> Node:
        """Builds a (batch, length) boolean of the positions that are not padding."""
        call = builder.call
        masks = dict.fromkeys(arguments(node)["mask"] for node in self.attentions)
        real, *others = (_keys_seen(builder, mask) for mask in masks)
        whole = self.whole_entry
        sizes = [call(aten.sym_size.int, whole, axis) for axis in (0, 1)]
        real = call(aten.expand.default, real, sizes)
        for more in (*others, *(read(builder, real) for read in self.reads)):
            real = call(aten.logical_or.default, real, more)
        return real

    @property
    def whole_entry(self) -> Node | None:
        """An input that has the batch and the length themselves, and is not broadcast."""
        size = batch_and_length(self.attentions[0])
        return next((x for x in self.entries if batch_and_length(x) == size), None)


def _sources(node: Node, rowwise: dict[Node, list[Node]]) -> set[Node]:
    """Returns the inputs of the linears that a query or a key comes from."""
    if calls(node, *LINEARS) and node in rowwise:
        return {rowwise[node][0]}
    return _sources(rowwise[node][0], rowwise) if node in rowwise else set()


def _is_masked_self_attention(node: Node, rowwise: dict[Node, list[Node]]) -> bool:
    query, *others = (_sources(x, rowwise) for x in rowwise[node])
    return arguments(node)["mask"] is not None and bool(query) and others == [query, query]


def _later_nodes(region: Region, graph: fx.Graph) -> set[Node]:
    """Returns the nodes outside the region that depend on its values."""
    later: set[Node] = set()
    for node in graph.nodes:
        is_outside = node not in region.nodes and not calls(node, aten.sym_size.int)
        if is_outside and any(x in later or x in region.nodes for x in node.all_input_nodes):
            later.add(node)
    return later


def _find_reads(region: Region, later: set[Node], read_later: Collection[Node]) -> str | None:
    """Fills `region.reads`. Returns why all its positions are needed, if they are."""

    def is_independent(node: Argument) -> bool:
        return node not in region.nodes and node not in later

    for node in region.nodes:
        inner = [x for x in region.value_readers(node) if not _is_handed_over(x)]
        if not inner and node not in read_later:
            continue
        if masked := _read_through_a_product(node, is_independent):
            region.reads.append(masked)
            continue
        if node in read_later:
            return "code outside the fused ops may read its padded positions"
        for reader in inner:
            if (read := _read_by(reader, node, is_independent)) is None:
                return f"a later op, {reader.target}, may read its padded positions"
            region.reads.append(read)
    return None


def _flaw(region: Region, later: set[Node]) -> str | None:
    if any(later.intersection(node.all_input_nodes) for node in region.nodes):
        return "an op between its layers mixes positions"
    masks = [arguments(node)["mask"] for node in region.attentions]
    if any(mask in region.nodes for mask in masks):
        return "its mask is computed from its values"
    edges = [*region.entries, *(x for x in region.nodes if region.readers(x))]
    lengths = {batch_and_length(x) for x in region.nodes if rank_of(x) == 3}
    has_one_length = len(lengths) == 1 and region.whole_entry is not None
    is_plain = all(map(is_float_rows, edges)) and has_one_length
    return None if is_plain else "its values change their shape on the way"


def _connected(seed: Node, members: dict[Node, list[Node]]) -> set[Node]:
    found, waiting = {seed}, [seed]
    while waiting:
        node = waiting.pop()
        near = {*members[node], *(x for x in node.users if node in members.get(x, ()))}
        fresh = (near & members.keys()) - found
        waiting += fresh
        found |= fresh
    return found


def padded_regions(graph: fx.Graph, read_later: Collection[Node] = ()) -> Iterator[Region | str]:
    """Yields each region, or why its padding must be computed.

    `read_later` has the outputs that go to more of the model's code, and not to its caller.
    """
    rowwise = {node: rows for node in graph.nodes if (rows := row_inputs(node))}
    seeds = [x for x in rowwise if calls(x, ops.attention.default)]
    for node in [x for x in seeds if not _is_masked_self_attention(x, rowwise)]:
        seeds.remove(node)
        del rowwise[node]
    # What comes before the first of our ops, such as a sum of embeddings, costs little.
    members: dict[Node, list[Node]] = {}
    for node, rows in rowwise.items():
        if calls(node, *OUR_ROW_OPS) or any(x in members for x in rows):
            members[node] = rows
    while seeds:
        found = _connected(seeds[0], members)
        nodes = {x: rows for x, rows in members.items() if x in found}
        region = Region(nodes, attentions=[x for x in seeds if x in found])
        seeds = [x for x in seeds if x not in found]
        later = _later_nodes(region, graph)
        yield _flaw(region, later) or _find_reads(region, later, read_later) or region
