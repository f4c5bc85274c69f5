"""Finds the parts of a graph where padding can be left out.

A position is padding if no query of a self-attention may see it, and no later op reads it. Around
that attention, ops that treat each position alone need not compute it.
"""

import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import torch
from torch import fx
from torch.fx import Node
from torch.fx.node import Argument

from graph_quant.graph.editing import Builder
from graph_quant.graph.effects import is_pure
from graph_quant.graph.nodes import arguments, aten, calls, dtype_of, is_op, op_of, shape_of
from graph_quant.ops import ops
from graph_quant.passes._merging import LINEARS
from graph_quant.passes._padding_readers import (
    Read,
    is_handed_over,
    keys_seen,
    read_by,
    read_through_a_product,
)
from graph_quant.passes._patterns import KERNEL_FLOATS, is_float_cast
from graph_quant.passes._steps import is_size

_OURS = (
    *LINEARS,
    *(getattr(ops, name).default for name in ("norm", "norm_quantize", "rope", "rotate")),
)
_ALONG_AN_AXIS = (
    aten.split_with_sizes.default,
    aten.split.Tensor,
    aten.chunk.default,
    aten.slice.Tensor,
    aten.cat.default,
)
_ROW_ARGUMENTS = ("x", "codes", "residual", "cos", "sin", "query", "key", "value")


def _row_inputs(node: Node) -> list[Node] | None:
    """The inputs that have positions, if the node treats each position alone."""
    if calls(node, operator.getitem):
        return node.all_input_nodes if _row_inputs(node.all_input_nodes[0]) else None
    if not (is_op(node) and is_pure(node)):
        return None
    given = arguments(node)
    target = op_of(node)
    if calls(node, *_OURS, ops.attention.default):
        names = (*_ROW_ARGUMENTS, *(("scale", "zero_point") if "codes" in given else ()))
        rows = [given[name] for name in names if given.get(name) is not None]
        # After a state is loaded, values between our ops have no shapes. A region's edges do.
        is_rows = shape_of(rows[0]) is None or len(shape_of(rows[0]) or ()) == 3
        return (
            rows if is_rows and given.get("group_size") != 0 and not given.get("window") else None
        )
    if calls(node, aten.layer_norm.default, aten.rms_norm.default):
        rows = [given["input"]] if len(given["normalized_shape"]) == 1 else []
    elif calls(node, aten.linear.default):
        rows = [given["input"]] if all(x.op == "get_attr" for x in node.all_input_nodes[1:]) else []
    elif calls(node, *_ALONG_AN_AXIS):
        rows = [x for x in node.all_input_nodes if shape_of(x)] if given["dim"] in (-1, 2) else []
        if given["dim"] == -1 and calls(node.args[0], *LINEARS):
            return node.all_input_nodes[:1]
    elif (
        torch.Tag.pointwise in target.tags
        or is_float_cast(node)
        or calls(node, aten.contiguous.default, ops.activate.default)
    ):
        rows = [x for x in node.all_input_nodes if len(shape_of(x) or ()) > 1]
    else:
        return None
    fits = all(len(shape_of(x) or ()) == 3 and dtype_of(x) in KERNEL_FLOATS for x in rows)
    is_known = all(shape_of(x) is not None or is_size(x) for x in node.all_input_nodes)
    return rows if rows and fits and is_known else None


@dataclass
class Region:
    # In the graph's order, each with its inputs that have positions.
    nodes: dict[Node, list[Node]]
    attentions: list[Node]
    # The positions that later ops read.
    reads: list[Read] = field(default_factory=list)

    @property
    def entries(self) -> list[Node]:
        return [
            *dict.fromkeys(x for rows in self.nodes.values() for x in rows if x not in self.nodes)
        ]

    def readers(self, node: Node) -> list[Node]:
        """Those outside."""
        return [user for user in node.users if user not in self.nodes]

    def real_positions(self, builder: Builder) -> Node:
        """A boolean (batch, length)."""
        call = builder.call
        masks = dict.fromkeys(arguments(node)["mask"] for node in self.attentions)
        real, *others = (keys_seen(builder, mask) for mask in masks)
        whole = self.whole_entry
        sizes = [call(aten.sym_size.int, whole, axis) for axis in (0, 1)]
        real = call(aten.expand.default, real, sizes)
        for more in (*others, *(read(builder, real) for read in self.reads)):
            real = call(aten.logical_or.default, real, more)
        return real

    @property
    def whole_entry(self) -> Node | None:
        """An input that has the batch and the length themselves, and is not broadcast."""
        size = (shape_of(self.attentions[0]) or ())[:2]
        return next((x for x in self.entries if (shape_of(x) or ())[:2] == size), None)


def _sources(node: Node, rowwise: dict[Node, list[Node]]) -> set[Node]:
    """The inputs of the linears that a query or a key comes from."""
    if calls(node, *LINEARS) and node in rowwise:
        return {rowwise[node][0]}
    return _sources(rowwise[node][0], rowwise) if node in rowwise else set()


def _is_masked_self_attention(node: Node, rowwise: dict[Node, list[Node]]) -> bool:
    query, *others = (_sources(x, rowwise) for x in rowwise[node])
    return arguments(node)["mask"] is not None and bool(query) and others == [query, query]


def _later_nodes(region: Region, graph: fx.Graph) -> set[Node]:
    """Those outside the region that depend on its values."""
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
        readers = [x for x in region.readers(node) if not calls(x, aten.sym_size.int)]
        inner = [x for x in readers if not is_handed_over(x)]
        if not inner and node not in read_later:
            continue
        if masked := read_through_a_product(node, is_independent):
            region.reads.append(masked)
            continue
        if node in read_later:
            return "code outside the fused ops may read its padded positions"
        for reader in inner:
            if (read := read_by(reader, node, is_independent)) is None:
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
    is_plain = all(len(shape_of(x) or ()) == 3 and dtype_of(x) in KERNEL_FLOATS for x in edges)
    lengths = {
        (shape_of(x) or (0, 0))[:2]
        for x in region.nodes
        if shape_of(x) and len(shape_of(x) or ()) == 3
    }
    is_plain = is_plain and len(lengths) == 1 and region.whole_entry is not None
    return None if is_plain else "its values change their shape on the way"


def padded_regions(graph: fx.Graph, read_later: Collection[Node] = ()) -> Iterator[Region | str]:
    """Each region, or why its padding must be computed. `read_later` has the outputs that go to
    more of the model's code, and not to its caller."""
    rowwise = {node: rows for node in graph.nodes if (rows := _row_inputs(node))}
    seeds = [x for x in rowwise if calls(x, ops.attention.default)]
    for node in [x for x in seeds if not _is_masked_self_attention(x, rowwise)]:
        seeds.remove(node)
        del rowwise[node]
    # What comes before the first of our ops, such as a sum of embeddings, costs little.
    members: dict[Node, list[Node]] = {}
    for node, rows in rowwise.items():
        if calls(node, *_OURS, ops.attention.default) or any(x in members for x in rows):
            members[node] = rows
    while seeds:
        found, waiting = {seeds[0]}, [seeds[0]]
        while waiting:
            node = waiting.pop()
            near = {*members[node], *(x for x in node.users if node in members.get(x, ()))}
            waiting += (fresh := (near & members.keys()) - found)
            found |= fresh
        region = Region(
            {x: members[x] for x in members if x in found}, [x for x in seeds if x in found]
        )
        seeds = [x for x in seeds if x not in found]
        later = _later_nodes(region, graph)
        yield _flaw(region, later) or _find_reads(region, later, read_later) or region
