"""Measures each layer of a quantized graph against the float one."""

import itertools
from collections import defaultdict, deque
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from graph_quant._support.compat.torch_trees import tree_clone
from graph_quant.accuracy.metrics import Error, Watcher
from graph_quant.accuracy.watching import float_site, run_watched
from graph_quant.capture import capture
from graph_quant.config import Config
from graph_quant.graph.constants import constant_of
from graph_quant.graph.layers import LayerNodes, site_of, stored_rotation
from graph_quant.graph.module import with_own_state
from graph_quant.graph.nodes import arguments, aten, calls
from graph_quant.ops import ops, stock_ops
from graph_quant.passes._merging import CONVOLUTIONS, LINEARS, layers_in, window_in
from graph_quant.passes.pipeline import prepare
from graph_quant.passes.rewrite_recurrent import RECURRENT_OPS
from graph_quant.record import Layer, Summary


class GraphLayers(Watcher):
    """Captures the float model again, and pairs its layers with the quantized graph's ops."""

    def __init__(self, model: nn.Module, q: fx.GraphModule, record: Summary) -> None:
        super().__init__()
        self._model, self._q, self._record = model, with_own_state(q), record
        self._float: fx.GraphModule | None = None
        self._seen: dict[str, deque[Any]] = defaultdict(deque)
        self._turns = itertools.count()
        self._stored: dict[Any, list[Layer]] = defaultdict(list)
        for layer in record.layers:
            self._stored[layer.stored_in].append(layer)

    def run(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        if self._float is None:
            self._float = prepare(
                capture(self._model, args, kwargs), Config(**self._record.config or {})
            )
        self._seen.clear()
        expected = run_watched(
            self._float, tree_clone(args), tree_clone(kwargs), self._record_float
        )
        return expected, run_watched(self._q, tree_clone(args), tree_clone(kwargs), self._measure)

    def _record_float(self, node: Node, values: Any, result: Any) -> Any:
        if site := float_site(node):
            x = values[0 if node.args[1] is site.weight_node else 1]
            self._seen[site.name].append((x.clone(), result.clone(), next(self._turns)))
        elif calls(node, *RECURRENT_OPS):
            # A direction is judged by its last hidden state.
            is_cell = "w_ih" in arguments(node)
            last = [result[0] if isinstance(result, tuple) else result] if is_cell else result[1]
            sites = (site_of(node, x) for x in node.all_input_nodes)
            weights = [site for site in sites if site and "weight" in site.name.rpartition(".")[2]]
            for index, site in enumerate(weights):
                self._seen[site.name].append(
                    (
                        site.weight,
                        last[index * len(last) // len(weights)].clone(),
                        next(self._turns),
                    )
                )
        return result

    def _layers_at(self, node: Node, weight: Any = None) -> list[Layer]:
        """The layers of a weight: the next to run if tied, and several if merged in format 1."""
        is_lookup = calls(node, ops.embedding.default, aten.embedding.default)
        waiting = [
            layer
            for layer in self._stored[(weight or arguments(node)["weight"]).target]
            if self._seen[layer.name] and (layer.kind == "embedding") == is_lookup
        ]
        waiting.sort(key=lambda layer: self._seen[layer.name][0][2], reverse=True)
        return list({layer.first_channel: layer for layer in waiting}.values())

    def _measure(self, node: Node, values: Any, result: Any) -> Any:
        if float_site(node):
            for layer in self._layers_at(node):
                x, expected, _ = self._seen[layer.name].popleft()
                self.add(layer.name, x, expected, expected, result)
        elif calls(node, ops.recurrent.default):
            for product in (node.all_input_nodes[0], node):
                self._measure_recurrent(product, result[1])
        elif calls(node, ops.embedding.default):
            for layer in self._layers_at(node):
                indices, expected, _ = self._seen[layer.name].popleft()
                own = ops.embedding(indices, *values[1:])
                self.add(layer.name, None, expected, own, result)
        elif calls(node, *LINEARS, *CONVOLUTIONS):
            given = dict(zip(arguments(node), values, strict=False))
            for nodes in layers_in(node):
                self._measure_linear(node, nodes, given)
        return result

    def _measure_linear(self, node: Node, nodes: LayerNodes, given: dict[str, Any]) -> None:
        """Runs the product again without its output stage."""
        layers = [
            layer
            for layer in self._layers_at(node, nodes.codes)
            if layer.kind in ("linear", "convolution")
        ]
        # Only the first weight's bias may have been computed while the graph ran.
        is_first = nodes.codes is arguments(node)["weight"]
        bias = given["bias"] if is_first else constant_of(nodes.bias)
        weight = [*nodes.tensors(), bias, given["in_features"]]
        form = window_in(node) or (given.get("group_size", 128),)
        on_codes, on_floats = CONVOLUTIONS if window_in(node) else (ops.linear, ops.dynamic_linear)
        is_calibrated = constant_of(arguments(node).get("scale")) is not None

        def product(x: Tensor) -> Any:
            if is_calibrated:
                return ops.static_linear(x, given["scale"], given["zero_point"], *weight)
            return on_floats(x, *weight, *form, rotation=stored_rotation(nodes.codes))

        if not layers:
            return
        if "codes" in given:
            carried = on_codes(given["codes"], given["scale"], given["zero_point"], *weight, *form)
        else:
            window = given.get("window")
            carried = product(stock_ops.patches(given["x"], window) if window else given["x"])
        own = product(self._seen[layers[0].name][0][0])
        for layer in layers:
            x, expected, _ = self._seen[layer.name].popleft()
            ours = (
                y[..., layer.first_channel : layer.first_channel + layer.channels]
                for y in (own, carried)
            )
            self.add(layer.name, x, expected, *ours)

    def _measure_recurrent(self, node: Node, last_hidden: Tensor) -> None:
        """A recurrent weight's own error is that of its rounding."""
        nodes = layers_in(node)[0]
        stored, rotation = nodes.tensors(), stored_rotation(nodes.codes)
        for layer in self._layers_at(node):
            weight, expected, _ = self._seen[layer.name].popleft()
            measures = self.measures[layer.name]
            measures.add(None, expected, None, last_hidden)
            measures.own = Error()
            rows, width = torch.arange(len(weight)), weight.shape[1]
            measures.own.add(weight, ops.embedding(rows, *stored, width, None, rotation))
