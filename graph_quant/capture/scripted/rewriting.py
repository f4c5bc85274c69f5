"""Quantizes each layer of a frozen module where it stands, so every method and branch stays."""

import dataclasses
from typing import Any

import torch
from torch import nn

from graph_quant._support.compat import torch_script
from graph_quant.capture.scripted.frozen import Frozen, nodes_in
from graph_quant.capture.scripted.layers import layer_for, weight_of
from graph_quant.config import Config, matches
from graph_quant.eager.convert import fill
from graph_quant.eager.plan import plan
from graph_quant.graph.origins import layer_name, tensors_by_source
from graph_quant.quant.raw_features import leave_raw_features_in_float
from graph_quant.record import NOT_A_PARAMETER, Layer, Summary

_NO_FORM = "this use of its weight has no int8 form in TorchScript; quantize the Python model"


def _config_for(name: str, layer: nn.Module, config: Config) -> Config | None:
    if config.skips(name) or (isinstance(layer, nn.Embedding) and not config.embeddings):
        return None
    changes = [x for pattern, x in config.overrides.items() if matches(pattern, name)]
    merged = {key: value for one in changes for key, value in one.items()}
    return dataclasses.replace(config, skip=(), overrides={"*": merged} if changes else {})


class _Rewriter:
    def __init__(self, frozen: Frozen, config: Config) -> None:
        self._frozen, self._config = frozen, config
        self._layers, self._names = nn.ModuleDict(), {}  # type: ignore[var-annotated]
        self._sites: list[tuple[Any, Any, list[Any], str]] = []
        self.records: list[Layer] = []

    def add(self, graph: "torch.Graph", node: "torch.Node", weight: torch.Tensor) -> None:
        name, (layer, places) = layer_name(self._frozen.name_of(weight)), layer_for(node)
        is_named = self._config.names(name)
        if layer is None or not (is_named or self._frozen.is_parameter(weight, node)):
            kind, reason = node.kind().partition("::")[2], NOT_A_PARAMETER if layer else _NO_FORM
            self.records.append(Layer(name, kind, weight.numel(), weight.nbytes, reason=reason))
            return
        # Names may not hold dots, and one weight may serve several calls.
        key = f"{name.replace('.', '/')} ({len(self._layers)})"
        self._layers[key], self._names[key] = layer.eval(), name
        self._sites.append((graph, node, places, key))

    def run(self) -> None:
        spec = {
            key: _config_for(self._names[key], x, self._config) for key, x in self._layers.items()
        }
        planned = plan(self._layers, spec)
        planned.table.check()
        tensors = self._frozen.source_tensors | tensors_by_source(self._layers)
        leave_raw_features_in_float(tensors, planned.table)
        fill(planned)
        records = (layer.current_record() for layer in planned.layers)
        done = {record.name.partition(".")[0]: record for record in records}
        for graph, node, places, key in self._sites:
            self.records.append(dataclasses.replace(done[key], name=self._names[key]))
            if done[key].scheme:
                _, methods = torch_script.jit_freeze(
                    torch_script.jit_script(self._layers[key].eval()), False
                )
                torch_script.inline_in_place_of(node, graph, methods["forward"].graph, places)


def quantize_in_script(frozen: Frozen, config: Config) -> tuple[torch.jit.ScriptModule, Summary]:
    """Uses up `frozen`."""
    rewriter, graphs = _Rewriter(frozen, config), [x.graph for x in frozen.methods.values()]
    for graph in graphs:
        for node in nodes_in(graph):
            if (weight := weight_of(node)) is not None:
                rewriter.add(graph, node, weight)
    rewriter.run()
    for graph in graphs:
        torch_script.clean_script_graph(graph)
    layers = {(layer.name, layer.kind, layer.outcome): layer for layer in rewriter.records}
    return frozen.module, Summary([*layers.values()], dataclasses.asdict(config))
