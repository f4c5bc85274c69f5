"""Gives padded positions zeros, and then spares computing them."""

from collections.abc import Collection
from typing import Any

import torch
from torch import fx
from torch.fx import GraphModule, Node

from graph_quant.graph.editing import Builder, drop_dead_nodes, replace, sort_nodes
from graph_quant.graph.effects import is_functional
from graph_quant.graph.nodes import (
    Described,
    arguments,
    aten,
    calls,
    described,
    function_of,
    is_op,
    set_arguments,
)
from graph_quant.ops import ops
from graph_quant.passes._padded_regions import Region, padded_regions

_NO_ATTENTION = "it has no fused self-attention with a mask and without a cache"
_ANY_SIZE = 512
# A key of `meta`, for zeros that none of their readers can see.
_IS_UNSEEN = "graph_quant.is_unseen"
_SEE_NO_PADDING = (ops.attention.default, aten.select.int, aten.slice.Tensor, aten.index.Tensor)


def _regions(graph: fx.Graph, read_later: Collection[Node] = ()) -> list[Region | str]:
    return [*padded_regions(graph, read_later)] if is_functional(graph) else []


def zero_padding(module: GraphModule, read_later: Collection[Node] = ()) -> list[str]:
    """Zeroes the padded positions of each region, and returns why any padding is computed.

    y = encoder(x, mask)  ->  y.masked_fill(padded, 0)

    This alone sets what the graph gives, in every form that it is saved in.
    """
    graph = module.graph
    regions = _regions(graph, read_later)
    for region in (x for x in regions if isinstance(x, Region)):
        builder = Builder(graph.output_node())
        is_padding = builder.call(aten.logical_not.default, region.real_positions(builder))
        padded = builder.call(aten.unsqueeze.default, is_padding, 2)
        for node in region.nodes:
            if readers := region.value_readers(node):
                zeroed = builder.call(aten.masked_fill.Scalar, node, padded, 0)
                zeroed.meta["val"] = node.meta["val"]
                zeroed.meta[_IS_UNSEEN] = all(calls(x, *_SEE_NO_PADDING) for x in readers)
                for reader in readers:
                    reader.replace_input_with(node, zeroed)
    sort_nodes(graph)
    module.recompile()
    return [x for x in regions if isinstance(x, str)] if regions else [_NO_ATTENTION]


def _describe_new_nodes(graph: fx.Graph) -> None:
    """Gives each op that lacks them its dtype and its rank, so that it can be a native step.

    A finished graph has no fake tensors to infer with, so each op runs on an empty stand-in.
    """
    examples: dict[Node, Any] = {}
    for node in graph.nodes:
        if value := described(node):
            sizes = [size if isinstance(size, int) else _ANY_SIZE for size in value.sizes]
            examples[node] = torch.empty(sizes, dtype=value.dtype, device="meta")
        elif (
            is_op(node)
            and node.all_input_nodes
            and all(x in examples for x in node.all_input_nodes)
        ):
            args, kwargs = fx.map_arg((node.args, node.kwargs), examples.__getitem__)
            try:
                examples[node] = result = function_of(node)(*args, **kwargs)
            except (RuntimeError, IndexError):
                # The stand-ins' sizes need not fit each other. The op then stays in torch.
                continue
            if isinstance(result, torch.Tensor) and node.meta.get("val") is None:
                unknown = tuple(f"{node.name}_size_{axis}" for axis in range(result.dim()))
                node.meta["val"] = Described(unknown, result.dtype)


def _is_zeroed(reader: Node) -> bool:
    return calls(reader, aten.masked_fill.Scalar, aten.sym_size.int)


def pack_padding(graph: fx.Graph) -> None:
    """Runs the regions that `zero_padding` has closed off on their real rows alone.

    encoder(x, mask)  ->  unpack_rows(encoder(pack_rows(x, real), mask), real)
    """
    for region in (x for x in _regions(graph) if isinstance(x, Region)):
        exits = {node: readers for node in region.nodes if (readers := region.readers(node))}
        if not all(_is_zeroed(x) for readers in exits.values() for x in readers):
            continue
        builder = Builder(graph.output_node(), infers=False)
        whole = region.whole_entry
        assert whole is not None
        real = region.real_positions(builder)
        packed = {x: builder.call(ops.pack_rows.default, x, real) for x in region.entries}
        for node, rows in region.nodes.items():
            for x in packed.keys() & rows:
                node.replace_input_with(x, packed[x])
        for node in region.attentions:
            set_arguments(node, real=real)
        for node, readers in exits.items():
            unpacked = builder.call(ops.unpack_rows.default, node, real)
            unpacked.meta["val"] = node.meta.get("val")
            for reader in readers:
                if reader.meta.get(_IS_UNSEEN):
                    replace(reader, unpacked)
                elif not calls(reader, aten.sym_size.int):
                    reader.replace_input_with(node, unpacked)
                elif arguments(reader)["dim"] not in (2, -1):
                    # Packing keeps only the width.
                    reader.replace_input_with(node, whole)
        for x, new in packed.items():
            new.meta["val"] = x.meta.get("val")
    sort_nodes(graph)
    drop_dead_nodes(reversed(graph.nodes))
    _describe_new_nodes(graph)
