"""Runs a graph while watching its nodes."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import fx
from torch.fx import Node

from graph_quant.graph.keywords import safe_keywords
from graph_quant.graph.layers import Site, site_of
from graph_quant.graph.nodes import aten, calls
from graph_quant.passes._linears import FLOAT_PRODUCTS


class _Watcher(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, watch: Callable[[Node, Any, Any], Any]) -> None:
        super().__init__(module)
        self.watch, self.extra_traceback = watch, False

    def run_node(self, node: Node) -> Any:
        return self.watch(node, self.fetch_args_kwargs_from_env(node)[0], super().run_node(node))


def run_watched(
    module: fx.GraphModule, args: Any, kwargs: Any, watch: Callable[[Node, Any, Any], Any]
) -> Any:
    """`watch(node, argument values, result)` returns the result to go on with."""
    bound = inspect.signature(module.forward).bind(*args, **safe_keywords(kwargs))
    bound.apply_defaults()
    return _Watcher(module, watch).run(*bound.arguments.values())


def float_site(node: Node) -> Site | None:
    """The layer that a node of a normalized graph is, if it is a float product or embedding."""
    if calls(node, *FLOAT_PRODUCTS):
        return site_of(node, node.args[1])
    return site_of(node, node.args[0]) if calls(node, aten.embedding.default) else None
