"""Gives padded positions zeros, and then spares computing them."""

from collections.abc import Collection

from torch import fx
from torch.fx import GraphModule, Node

from graph_quant.graph.editing import Builder, sort_nodes
from graph_quant.graph.effects import is_functional
from graph_quant.graph.nodes import arguments, aten, calls
from graph_quant.ops import ops
from graph_quant.passes._padded_regions import Region, padded_regions

_NO_ATTENTION = "it has no fused self-attention with a mask and without a cache"


def _regions(graph: fx.Graph, read_later: Collection[Node] = ()) -> list[Region | str]:
    return [*padded_regions(graph, read_later)] if is_functional(graph) else []


def zero_padding(module: GraphModule, read_later: Collection[Node] = ()) -> list[str]:
    """y = encoder(x, mask)  ->  y.masked_fill(padded, 0). Returns why any padding is computed.

    This alone sets what the graph gives, in every form that it is saved in.
    """
    regions, graph = _regions(module.graph, read_later), module.graph
    for region in (x for x in regions if isinstance(x, Region)):
        call = (builder := Builder(graph.output_node())).call
        padded = call(
            aten.unsqueeze.default,
            call(aten.logical_not.default, region.real_positions(builder)),
            2,
        )
        for node in region.nodes:
            if readers := [x for x in region.readers(node) if not calls(x, aten.sym_size.int)]:
                zeroed = call(aten.masked_fill.Scalar, node, padded, 0)
                zeroed.meta["val"] = node.meta["val"]
                for reader in readers:
                    reader.replace_input_with(node, zeroed)
    sort_nodes(graph)
    module.recompile()
    return [x for x in regions if isinstance(x, str)] if regions else [_NO_ATTENTION]


def _is_zeroed(reader: Node) -> bool:
    return calls(reader, aten.masked_fill.Scalar, aten.sym_size.int)


def pack_padding(graph: fx.Graph) -> None:
    """Runs the regions that `zero_padding` has closed off on their real rows alone."""
    for region in (x for x in _regions(graph) if isinstance(x, Region)):
        exits = {node: readers for node in region.nodes if (readers := region.readers(node))}
        if not all(_is_zeroed(x) for readers in exits.values() for x in readers):
            continue
        builder, whole = Builder(graph.output_node(), infers=False), region.whole_entry
        assert whole is not None
        real = region.real_positions(builder)
        packed = {x: builder.call(ops.pack_rows.default, x, real) for x in region.entries}
        for node, rows in region.nodes.items():
            for x in packed.keys() & rows:
                node.replace_input_with(x, packed[x])
        for node in region.attentions:
            node.args, node.kwargs = tuple((arguments(node) | {"real": real}).values()), {}
        for node, readers in exits.items():
            unpacked = builder.call(ops.unpack_rows.default, node, real)
            for reader in readers:
                if not calls(reader, aten.sym_size.int):
                    reader.replace_input_with(node, unpacked)
                elif arguments(reader)["dim"] not in (2, -1):
                    # Packing keeps only the width.
                    reader.replace_input_with(node, whole)
        for x, new in packed.items():
            new.meta["val"] = x.meta.get("val")
    sort_nodes(graph)
