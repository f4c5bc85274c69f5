"""Stores embedding tables in int8. One that is tied to a linear reads that linear's copy."""

from typing import Any

from torch.fx import GraphModule, Node

from graph_quant.config import Config, config_or_default
from graph_quant.graph.constants import constant_of, identity
from graph_quant.graph.editing import Builder, find, graph_pass, replace
from graph_quant.graph.effects import Memory
from graph_quant.graph.layers import Site, WeightStore, site_of
from graph_quant.graph.nodes import aten, calls
from graph_quant.ops import ops
from graph_quant.quant.rounding import quantize_table
from graph_quant.record import SKIPPED, add_layers


def _kept_in_float(module: GraphModule) -> set[Any]:
    """The constants that something other than a lookup reads."""
    return {
        identity(tensor)
        for node in module.graph.find_nodes(op="get_attr")
        if (tensor := constant_of(node)) is not None
        and not all(calls(user, aten.embedding.default) for user in node.users)
    }


@graph_pass
def rewrite_embedding(module: GraphModule, config: Config | None = None) -> None:
    """embedding(table, indices)  ->  graph_quant.embedding(indices, int8 table)"""
    config, memory = config_or_default(config), Memory(module.graph)
    found = (site_of(node, node.args[0]) for node in find(module, aten.embedding.default))
    kept, store, layers = _kept_in_float(module), WeightStore(module), []
    sites: list[Site] = []
    for site in filter(None, found):
        reason = site.reason_to_stay_float(config, memory) if config.embeddings else SKIPPED
        if not reason and identity(site.weight) in kept and not store.existing(site):
            reason = "the model also reads its table in float"
        if reason:
            layers.append(site.in_float("embedding", reason))
        else:
            site.check()
            sites.append(site)

    tables: dict[Any, list[Node]] = {}
    for site in sites:
        builder, key = Builder(site.node), identity(site.weight)
        if tied := next(iter(store.existing(site)), None):
            stored, scheme = store.packed(site, tied), f"{tied.weights}, shared with a linear"
        else:
            if key not in tables:
                parts = zip(quantize_table(site.weight), ("codes", "scale"), strict=True)
                tables[key] = [builder.constant(x, f"{site.name}.{part}") for x, part in parts]
            stored, scheme = tables[key], "int8 by row"
        codes, scale, blocks = [*stored, None][:3]
        width, dtype = site.weight.shape[1], site.weight.dtype
        lookup = builder.call(
            ops.embedding.default, site.node.args[1], codes, scale, blocks, width, dtype
        )
        replace(site.node, lookup)
        layers.append(site.quantized("embedding", scheme, stored))
    add_layers(module, layers)
