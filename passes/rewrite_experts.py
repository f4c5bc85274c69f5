"""Replaces the products of a mixture's experts by the integer op."""

from torch.fx import GraphModule

from graph_quant.config import Config, config_or_default
from graph_quant.graph.editing import Builder, find, graph_pass, replace
from graph_quant.graph.nodes import arguments
from graph_quant.graph.weights import NodeWeight, WeightBuffers, site_of, table_of
from graph_quant.ops import ops, stock_ops
from graph_quant.ops.experts import reason_to_stay_float
from graph_quant.passes.guard_gradients import guard_gradients
from graph_quant.record import add_layers


def expert_weights(module: GraphModule, config: Config) -> list[NodeWeight]:
    sites = (site_of(x, arguments(x)["weight"]) for x in find(module, stock_ops.experts))
    weights = [NodeWeight.at(site, "experts", config, ()) for site in sites if site]
    for weight in weights:
        channels = weight.form.out_features // weight.form.experts
        weight.obstacle = weight.obstacle or reason_to_stay_float(channels)
    return weights


@graph_pass
def rewrite_experts(module: GraphModule, config: Config | None = None) -> None:
    """Quantizes the weights of each mixture of experts, and replaces its products.

    grouped_mm(x, w, ends)  ->  graph_quant.experts(x, int8 w, indices)
    """
    table = table_of(expert_weights(module, config_or_default(config)))
    buffers, layers = WeightBuffers(module), []
    for weight in table.weights:
        if weight.entry is None:
            layers.append(weight.float_record())
            continue
        node, storage = weight.site.node, buffers.planned(weight.entry)
        stored, record = buffers.nodes(weight, storage)
        given = arguments(node) | stored._asdict()
        given |= {"x": given["input"], "in_features": weight.form.in_features}
        given |= {"group_size": storage.scheme.activation_group, "activation": "none"}
        replace(node, Builder(node).op(ops.experts.default, given))
        layers.append(record)
    add_layers(module, layers)
    guard_gradients(module)
