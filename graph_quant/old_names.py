"""The names that the pickles of earlier releases use, and that the package no longer has."""

import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import fx

from graph_quant._support.errors import GraphQuantError
from graph_quant._support.pickling import pickled_as
from graph_quant.accuracy import report
from graph_quant.eager.gradients import FloatParameters
from graph_quant.files import exported
from graph_quant.graph.module import IS_SIDE, CapturedModule
from graph_quant.graph.origins import Place
from graph_quant.ops import stock_ops
from graph_quant.passes.guard_gradients import guard_gradients
from graph_quant.quantized_graph.module import HAS_KEYS, finish_unpickled
from graph_quant.quantized_graph.pickles import PlainGraph, PlainNode, from_plain
from graph_quant.quantized_graph.script import check_dtypes


@dataclass(frozen=True)
class _NodeName:
    name: str


@dataclass(frozen=True)
class _OpName:
    path: str


def _plain_node(node: tuple[Any, ...], module_path: str | None, value: Any) -> PlainNode:
    op, target, args, kwargs, name, annotation = node
    arguments = fx.node.map_aggregate(
        (args, kwargs), lambda x: frozenset([x.name]) if isinstance(x, _NodeName) else x
    )
    return PlainNode(
        op=op,
        target=("op", target.path) if isinstance(target, _OpName) else target,
        arguments=arguments,
        name=name,
        annotation=annotation,
        module_path=module_path,
        value=value,
    )


def _restore_graph(
    nodes: list[tuple[Any, ...]],
    members: dict[str, Any],
    attributes: dict[str, Any],
    facts: dict[str, Any] | None = None,
) -> CapturedModule:
    """Restores a graph from an old pickle. One of format 1 has no `facts`."""
    facts = facts or {"nodes": [(None, None)] * len(nodes), "origins": {}, "has_keys": False}
    if facts["has_keys"]:
        attributes = {**attributes, HAS_KEYS: True}
    plain_nodes = [
        _plain_node(node, *known) for node, known in zip(nodes, facts["nodes"], strict=True)
    ]
    origins = facts["origins"]
    plain = PlainGraph(nodes=plain_nodes, members=members, attributes=attributes, origins=origins)
    module = from_plain(plain)
    if IS_SIDE in attributes:
        return module
    guard_gradients(module)
    return finish_unpickled(module)


@pickled_as("hf.logits_processors")
def _logits_processors(model: Any, /, *args: object, **kwargs: object) -> object:
    """Calls a transformers model's own method, which old pickles replace with this function."""
    return type(model)._get_logits_processor(model, *args, **kwargs)


def _names_in(module: ModuleType) -> dict[str, object]:
    return {name: x for name, x in vars(module).items() if not name.startswith("__")}


_NAMES: dict[str, dict[str, object]] = {
    "analysis": {},
    "analysis.report": _names_in(report),
    "eager.gradients": {"LeftOvers": FloatParameters},
    "errors": {"GraphQuantError": GraphQuantError},
    "export": {},
    "export.program": {"_without_keywords": exported.without_keywords},
    "files.program": {"without_keywords": exported.without_keywords},
    "graph.module": {"restore": _restore_graph, "NodeName": _NodeName, "OpName": _OpName},
    "hf.generation": {"logits_processors": _logits_processors},
    "portable": {},
    "portable.stock_ops": _names_in(stock_ops),
    "state": {},
    "state.graph": {"_check_dtypes": check_dtypes},
    "state.places": {"Place": Place},
    "stock_ops": _names_in(stock_ops),
}


def provide_old_names() -> None:
    """Adds the old modules to `sys.modules`, where `pickle` looks after importing the package."""
    for path, names in _NAMES.items():
        name = f"graph_quant.{path}"
        vars(sys.modules.setdefault(name, ModuleType(name))).update(names)
