"""The form of a finished graph that is run, and saved as TorchScript."""

from torch import fx

from graph_quant.graph.module import copy_graph
from graph_quant.passes.bundle_runs import bundle_runs
from graph_quant.passes.skip_padding import pack_padding
from graph_quant.record import own_summary


def running_graph(module: fx.GraphModule) -> fx.Graph:
    """It reads the module's own attributes."""
    settings = own_summary(module).config or {}
    if not settings.get("fuse"):
        return module.graph
    duplicate = copy_graph(module)
    if settings.get("skip_padding"):
        pack_padding(duplicate.graph)
    return bundle_runs(duplicate.graph)
