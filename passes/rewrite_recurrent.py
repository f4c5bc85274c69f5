"""Replaces LSTM, GRU and RNN layers and cells by int8 products and the recurrent op."""

from typing import Any

from torch.fx import GraphModule, Node

from graph_quant.config import Config, config_or_default
from graph_quant.graph.constants import origin_of
from graph_quant.graph.editing import Builder, find, graph_pass, replace, replace_items
from graph_quant.graph.layers import Site, WeightStore, site_of
from graph_quant.graph.nodes import arguments, aten
from graph_quant.graph.writes import changing_constants
from graph_quant.ops import ops, stock_ops
from graph_quant.ops.recurrent import GATE_COUNTS
from graph_quant.passes.guard_gradients import guard_gradients
from graph_quant.record import Layer, add_layers

_LAYERS = {
    getattr(getattr(aten, mode), overload): mode
    for mode in GATE_COUNTS
    for overload in ("input", "data")
}
_CELLS = {getattr(aten, f"{mode}_cell").default: mode for mode in GATE_COUNTS}
RECURRENT_OPS = (*_LAYERS, *_CELLS, stock_ops.direction)


class _Rewriter:
    def __init__(self, node: Node, config: Config, store: WeightStore) -> None:
        self.node, self.config, self.store = node, config, store
        self.given, self.call = arguments(node), Builder(node).call
        self.mode = {**_LAYERS, **_CELLS}.get(node.target) or self.given["mode"]
        state = self.given.get("hx", [self.given.get("hidden"), self.given.get("cell")])
        self.states = list(state) if isinstance(state, list | tuple) else [state]
        self.layers: list[Layer] = []
        if node.target not in _LAYERS:
            flat = [self.given[name] for name in ("w_ih", "w_hh", "b_ih", "b_hh")]
            self.directions = [flat]
        else:
            flat, count = self.given["params"], self.given["num_layers"]
            step = len(flat) // (count * (2 if self.given["bidirectional"] else 1))
            self.directions = [list(flat[i : i + step]) for i in range(0, len(flat), step)]
        weights = [weight for direction in self.directions for weight in direction[:2]]
        self.sites = {weight: site for weight in weights if (site := site_of(node, weight))}
        self.has_constant_weights = all(weight in self.sites for weight in weights)

    def reason_to_stay_float(self, changing: set[Node]) -> str | None:
        if len(self.directions[0]) % 2:
            return "an LSTM with proj_size is not quantized"
        if not self.has_constant_weights or (self.given.get("train") and self.given["dropout"]):
            return "it is in training mode, or computes a weight while it runs"
        reasons = (site.reason_to_stay_float(self.config, changing) for site in self.sites.values())
        return next(filter(None, reasons), None)

    def _operands(self, site: Site, bias: Any) -> dict[str, Any]:
        scheme = site.scheme(self.config)
        stored = self.store.stored(site, self.store.way(site, scheme))
        self.layers.append(site.quantized(self.mode, scheme, stored))
        given = zip(("weight", "weight_scale", "weight_blocks", "rotation"), stored, strict=True)
        sizes = {"in_features": site.weight.shape[1], "group_size": scheme.activation_group}
        return {**dict(given), **sizes, "bias": bias}

    def _run(self, x: Node, states: list[Node], direction: list[Any], reverse: bool) -> list[Node]:
        w_ih, w_hh, b_ih, b_hh = [*direction, None, None][:4]
        builder, (hidden, cell) = Builder(self.node), [*states, None][:2]
        given = self._operands(self.sites[w_ih], b_ih) | {"x": x}
        gates = builder.op(ops.dynamic_linear.default, given)
        given = self._operands(self.sites[w_hh], b_hh) | {"gates": gates, "reverse": reverse}
        given |= {"batch_sizes": self.given.get("batch_sizes"), "hidden": hidden, "cell": cell}
        step = builder.op(ops.recurrent.default, given | {"mode": self.mode})
        return builder.items(step, 1 + len(states))

    def rewrite_cell(self) -> None:
        x = self.call(aten.unsqueeze.default, self.given["input"], 0)
        _, *states = self._run(x, self.states, self.directions[0], False)
        if self.mode == "lstm":
            replace_items(self.node, states)
        else:
            replace(self.node, states[0])

    def rewrite_direction(self) -> None:
        results = self._run(self.given["x"], self.states, self.directions[0], self.given["reverse"])
        replace_items(self.node, results)

    def rewrite_layers(self) -> None:
        x: Any = self.node.args[0]
        batch_first, ways = self.given.get("batch_first"), 2 if self.given["bidirectional"] else 1
        if batch_first:
            x = self.call(aten.transpose.int, x, 0, 1)
        results = []
        for index, direction in enumerate(self.directions):
            states = [self.call(aten.select.int, state, 0, index) for state in self.states]
            results.append(self._run(x, states, direction, reverse=index % ways == 1))
            if index % ways == ways - 1:
                outputs = [result[0] for result in results[-ways:]]
                x = outputs[0] if ways == 1 else self.call(aten.cat.default, outputs, -1)
        if batch_first:
            x = self.call(aten.transpose.int, x, 0, 1)
        last_states = list(zip(*results, strict=True))[1:]
        replace_items(
            self.node, [x, *(self.call(aten.stack.default, list(s)) for s in last_states)]
        )


def recurrent_weights(node: Node) -> list[Site]:
    """The weights of a node that could be quantized."""
    rewriter = _Rewriter(node, Config(), None)  # type: ignore[arg-type]
    is_able = rewriter.has_constant_weights and len(rewriter.directions[0]) % 2 == 0
    return list(rewriter.sites.values()) if is_able else []


@graph_pass
def rewrite_recurrent(module: GraphModule, config: Config | None = None) -> None:
    """lstm(x, ...)  ->  graph_quant.recurrent(dynamic_linear(x, ...), ...) for each direction"""
    changing, store, layers = changing_constants(module), WeightStore(module), []
    chosen = []
    for node in find(module, *RECURRENT_OPS):
        rewriter = _Rewriter(node, config_or_default(config), store)
        reason = rewriter.reason_to_stay_float(changing)
        if reason:
            sites = filter(None, (site_of(node, source) for source in node.all_input_nodes))
            weights = (
                x for x in sites if x.weight.dim() == 2 and origin_of(x.weight_node).is_parameter
            )
            layers += [site.in_float(rewriter.mode, reason) for site in weights]
            continue
        for site in rewriter.sites.values():
            site.check(site.scheme(rewriter.config))
        chosen.append(node)
    for node in chosen:
        # Read again, since rewriting one layer replaces the inputs of the next.
        rewriter = _Rewriter(node, config_or_default(config), store)
        if node.target in _CELLS:
            rewriter.rewrite_cell()
        elif node.target in _LAYERS:
            rewriter.rewrite_layers()
        else:
            rewriter.rewrite_direction()
        layers += rewriter.layers
    add_layers(module, layers)
    guard_gradients(module)
