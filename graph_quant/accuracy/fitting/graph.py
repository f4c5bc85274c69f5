"""Fits a float graph's linears, for the passes to store."""

from typing import Any

from torch import fx, nn

from graph_quant._support.tensors import identity
from graph_quant.accuracy.fitting.fit import Target, fit
from graph_quant.capture.call import Arguments
from graph_quant.config import Config
from graph_quant.graph.constants import origin_of
from graph_quant.graph.editing import graphs_of
from graph_quant.passes._linears import plan_linears
from graph_quant.record import attach_summary, own_summary


def fit_graph(
    module: fx.GraphModule, model: nn.Module, config: Config, calls: list[Arguments]
) -> None:
    """`module` is prepared, and its constants lie in the memory of `model`."""
    sites = []
    targets: dict[Any, Target] = {}
    for plan in (plan for part in graphs_of(module) for plan in plan_linears(part, config)):
        site = plan.site
        if not plan.reason_to_stay_float:
            scheme = config.scheme_for(site.name, is_head=plan.is_head).for_layer(
                site.taps, site.source_shape
            )
            key = identity(site.whole), scheme
            targets.setdefault(key, Target(site.name, site.whole, scheme, site.is_transposed))
            sites.append((site, key))
    found = fit(model, targets, calls)
    for site, key in sites:
        if weight := found.weights.get(key):
            if site.whole.shape != site.weight.shape:
                weight = weight.rows(*origin_of(site.weight_node).place.rows)  # type: ignore[union-attr, misc]
            site.load(weight)
    record = own_summary(module)
    record.notes += found.notes
    attach_summary(module, record)
