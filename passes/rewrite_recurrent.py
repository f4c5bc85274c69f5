"""Replaces LSTM, GRU and RNN layers and cells by int8 products and the recurrent op."""

from torch.fx import GraphModule, Node

from graph_quant.config import Config, config_or_default
from graph_quant.graph.editing import Builder, find, graph_pass, replace, replace_nested
from graph_quant.graph.effects import changing_constants
from graph_quant.graph.nodes import arguments, aten
from graph_quant.graph.weights import NodeWeight, Site, WeightBuffers, site_of, table_of
from graph_quant.ops import ops, stock_ops, stock_sequences
from graph_quant.ops.recurrent import GATE_COUNTS
from graph_quant.passes._linears import float_records
from graph_quant.passes.guard_gradients import guard_gradients
from graph_quant.record import Layer, add_layers

_LAYERS = {
    getattr(getattr(aten, mode), overload): mode
    for mode in GATE_COUNTS
    for overload in ("input", "data")
} | {stock_sequences.layers: ""}
_CELLS = {getattr(aten, f"{mode}_cell").default: mode for mode in GATE_COUNTS}
RECURRENT_OPS = (*_LAYERS, *_CELLS, stock_ops.direction)


class RecurrentNode:
    """A float recurrent op, in whichever spelling."""

    def __init__(self, node: Node) -> None:
        self.node, self.given = node, arguments(node)
        self.mode: str = {**_LAYERS, **_CELLS}.get(node.target) or self.given["mode"]
        # For each direction: its two weights, and then any biases.
        self.directions: list[list[Node]]
        if node.target in _LAYERS:
            flat, count = self.given["params"], self.given["num_layers"]
            step = len(flat) // (count * (2 if self.given["bidirectional"] else 1))
            self.directions = [list(flat[i : i + step]) for i in range(0, len(flat), step)]
        else:
            self.directions = [[self.given[name] for name in ("w_ih", "w_hh", "b_ih", "b_hh")]]
        matrices = [weight for direction in self.directions for weight in direction[:2]]
        self._found = {weight: site_of(node, weight) for weight in matrices}

    @property
    def _has_projection(self) -> bool:
        return len(self.directions[0]) % 2 == 1

    @property
    def sites(self) -> list[Site]:
        """The sites of its weights, or none if it cannot be quantized."""
        sites = [site for site in self._found.values() if site]
        return sites if len(sites) == len(self._found) and not self._has_projection else []

    @property
    def obstacle(self) -> str | None:
        if self._has_projection:
            return "an LSTM with proj_size is not quantized"
        if not self.sites or (self.given.get("train") and self.given["dropout"]):
            return "it is in training mode, or computes a weight while it runs"
        return None

    def weights(self, config: Config, changing: set[Node]) -> list[NodeWeight]:
        return [NodeWeight.at(site, self.mode, config, changing) for site in self.sites]


class _Rewriter(RecurrentNode):
    """A rewriter of one op. It reads the node anew, as an earlier rewrite may change its inputs."""

    def __init__(self, node: Node, weights: list[NodeWeight], buffers: WeightBuffers) -> None:
        super().__init__(node)
        self._weights = {weight.site.weight_node: weight for weight in weights}
        self.buffers, self.call = buffers, Builder(node).call
        state = self.given.get("hx", [self.given.get("hidden"), self.given.get("cell")])
        self.states = list(state) if isinstance(state, list | tuple) else [state]
        self.layers: list[Layer] = []

    def _operands(self, matrix: Node, bias: Node | None) -> dict[str, object]:
        weight = self._weights[matrix]
        assert weight.entry is not None
        storage = self.buffers.planned(weight.entry)
        stored, record = self.buffers.nodes(weight, storage)
        self.layers.append(record)
        width, group_size = weight.form.in_features, storage.scheme.activation_group
        return {**stored._asdict(), "bias": bias, "in_features": width, "group_size": group_size}

    def _arguments(
        self, x: Node, states: list[Node], direction: list[Node], *, reverse: bool
    ) -> dict[str, object]:
        """Adds the product of a direction's input, and returns the arguments of its op."""
        w_ih, w_hh, *biases = direction
        b_ih, b_hh = biases or (None, None)
        cell = states[1] if len(states) > 1 else None
        given = self._operands(w_ih, b_ih) | {"x": x}
        gates = Builder(self.node).op(ops.dynamic_linear.default, given)
        given = self._operands(w_hh, b_hh) | {"gates": gates, "reverse": reverse, "mode": self.mode}
        return given | {
            "batch_sizes": self.given.get("batch_sizes"),
            "hidden": states[0],
            "cell": cell,
        }

    def _run(self, given: dict[str, object]) -> list[Node]:
        builder = Builder(self.node)
        step = builder.op(ops.recurrent.default, given)
        return builder.items(step, 1 + len(self.states))

    def rewrite_cell(self) -> None:
        x = self.call(aten.unsqueeze.default, self.given["input"], 0)
        _, *states = self._run(self._arguments(x, self.states, self.directions[0], reverse=False))
        if self.mode == "lstm":
            replace_nested(self.node, states)
        else:
            replace(self.node, states[0])

    def rewrite_direction(self) -> None:
        x, reverse = self.given["x"], self.given["reverse"]
        given = self._arguments(x, self.states, self.directions[0], reverse=reverse)
        replace_nested(self.node, self._run(given))

    def rewrite_layers(self) -> None:
        x = self.node.all_input_nodes[0]
        batch_first = self.given.get("batch_first")
        ways = 2 if self.given["bidirectional"] else 1
        if batch_first:
            x = self.call(aten.transpose.int, x, 0, 1)
        results: list[list[Node]] = []
        for first in range(0, len(self.directions), ways):
            calls = []
            for index in range(first, first + ways):
                states = [self.call(aten.select.int, state, 0, index) for state in self.states]
                direction = self.directions[index]
                calls.append(self._arguments(x, states, direction, reverse=index > first))
            # Neighbouring ops run side by side.
            results += map(self._run, calls)
            outputs = [result[0] for result in results[first:]]
            x = outputs[0] if ways == 1 else self.call(aten.cat.default, outputs, -1)
        if batch_first:
            x = self.call(aten.transpose.int, x, 0, 1)
        _, *last_states = zip(*results, strict=True)
        stacked = [self.call(aten.stack.default, list(states)) for states in last_states]
        replace_nested(self.node, [x, *stacked])


@graph_pass
def rewrite_recurrent(module: GraphModule, config: Config | None = None) -> None:
    """Quantizes the weights of each recurrent layer or cell, and replaces its op.

    lstm(x, ...)  ->  graph_quant.recurrent(dynamic_linear(x, ...), ...) for each direction
    """
    config, changing = config_or_default(config), changing_constants(module)
    chosen, layers = {}, []
    for node in find(module, *RECURRENT_OPS):
        float_op = RecurrentNode(node)
        weights = [] if float_op.obstacle else table_of(float_op.weights(config, changing)).weights
        reasons = [float_op.obstacle, *(weight.reason for weight in weights)]
        if reason := next(filter(None, reasons), None):
            layers += float_records(node, float_op.mode, reason)
        else:
            chosen[node] = weights

    buffers = WeightBuffers(module)
    for node, weights in chosen.items():
        rewriter = _Rewriter(node, weights, buffers)
        if node.target in _CELLS:
            rewriter.rewrite_cell()
        elif node.target in _LAYERS:
            rewriter.rewrite_layers()
        else:
            rewriter.rewrite_direction()
        layers += rewriter.layers
    add_layers(module, layers)
    guard_gradients(module)
