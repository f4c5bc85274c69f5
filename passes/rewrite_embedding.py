"""Stores embedding tables in int8. One that is tied to a linear reads that linear's copy."""

from collections.abc import Hashable

from torch.fx import GraphModule, Node

from graph_quant._support.tensors import identity
from graph_quant.config import Config, config_or_default
from graph_quant.graph.constants import constant_of
from graph_quant.graph.editing import Builder, find, graph_pass, replace
from graph_quant.graph.effects import changing_constants
from graph_quant.graph.nodes import arguments, aten, calls
from graph_quant.graph.weights import NodeWeight, WeightBuffers, site_of, table_of
from graph_quant.ops import ops
from graph_quant.quant.table import READ_IN_FLOAT
from graph_quant.record import add_layers


def _kept_in_float(module: GraphModule) -> set[Hashable]:
    """Returns the constants that something other than a lookup reads."""
    return {
        identity(tensor)
        for node in module.graph.find_nodes(op="get_attr")
        if (tensor := constant_of(node)) is not None
        and not all(calls(user, aten.embedding.default) for user in node.users)
    }


def lookup_weights(module: GraphModule, config: Config) -> list[NodeWeight]:
    sites = (site_of(node, node.args[0]) for node in find(module, aten.embedding.default))
    choice = config if config.embeddings else None
    changing = changing_constants(module)
    weights = [NodeWeight.at(site, "embedding", choice, changing) for site in sites if site]
    kept, buffers = _kept_in_float(module), WeightBuffers(module)
    for weight in weights:
        is_kept = identity(weight.site.weight) in kept and not buffers.existing(weight.site)
        if is_kept and choice:
            weight.obstacle = weight.obstacle or READ_IN_FLOAT
    return weights


def _is_read_by_a_product(module: GraphModule, codes: Node) -> bool:
    nodes = (x for x in module.graph.find_nodes(op="get_attr") if x.target == codes.target)
    return any(not calls(user, ops.embedding.default) for node in nodes for user in node.users)


@graph_pass
def rewrite_embedding(module: GraphModule, config: Config | None = None) -> None:
    """Quantizes each embedding table, and replaces its lookups.

    embedding(table, indices)  ->  graph_quant.embedding(indices, int8 table)
    """
    weights = lookup_weights(module, config_or_default(config))
    buffers, layers = WeightBuffers(module), []
    for weight in table_of(weights).weights:
        if weight.entry is None:
            layers.append(weight.float_record())
            continue
        storage = buffers.planned(weight.entry)
        if weight.entry.values is None:
            storage = next(iter(buffers.existing(weight.site)), storage)
        stored, record = buffers.nodes(weight, storage)
        if _is_read_by_a_product(module, stored.weight):
            record.scheme = f"{storage.scheme.weights}, shared with a linear"
        node, form = weight.site.node, weight.form
        given = arguments(node) | stored._asdict()
        given |= {"width": form.in_features, "dtype": form.dtype}
        replace(node, Builder(node).op(ops.embedding.default, given))
        layers.append(record)
    add_layers(module, layers)
