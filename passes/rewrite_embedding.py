"""Stores embedding tables in int8. One that is tied to a linear reads that linear's copy."""

from typing import Any

from torch.fx import GraphModule

from graph_quant._support.tensors import identity
from graph_quant.config import TABLE, Config, config_or_default
from graph_quant.graph.constants import constant_of
from graph_quant.graph.editing import Builder, find, graph_pass, replace
from graph_quant.graph.layers import LOADED, Site, WeightStore, site_of
from graph_quant.graph.nodes import arguments, aten, calls
from graph_quant.graph.writes import changing_constants
from graph_quant.ops import ops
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
    config, changing = config_or_default(config), changing_constants(module)
    found = (site_of(node, node.args[0]) for node in find(module, aten.embedding.default))
    kept, store, layers = _kept_in_float(module), WeightStore(module), []
    sites: list[Site] = []
    for site in filter(None, found):
        reason = site.reason_to_stay_float(config, changing) if config.embeddings else SKIPPED
        if LOADED in site.weight_node.meta:
            reason = site.reason_to_stay_float(config, changing)
        elif not reason and identity(site.weight) in kept and not store.existing(site):
            reason = "the model also reads its table in float"
        if reason:
            layers.append(site.in_float("embedding", reason))
        else:
            site.check(TABLE)
            sites.append(site)

    for site in sites:
        shared = next(iter(store.existing(site)), (TABLE, None))
        way = store.way(site, site.loaded.scheme) if site.loaded else shared
        stored, scheme = store.stored(site, way), way[0]
        given = dict(
            zip(("weight", "weight_scale", "weight_blocks", "rotation"), stored, strict=True)
        )
        given |= {"indices": arguments(site.node)["indices"], "width": site.weight.shape[1]}
        given |= {"dtype": site.weight.dtype}
        replace(site.node, Builder(site.node).op(ops.embedding.default, given))
        label = scheme if scheme == TABLE else f"{scheme.weights}, shared with a linear"
        layers.append(site.quantized("embedding", label, stored))
    add_layers(module, layers)
