"""Respells the calls of torch's layers in a symbolically traced graph as ops on their weights."""

import inspect
import operator
from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule, Node
from torch.fx.node import Argument
from torch.nn.utils import parametrize

from graph_quant._support.compat import torch_modules
from graph_quant._support.tensors import identity
from graph_quant.graph.editing import Builder
from graph_quant.graph.nodes import aten
from graph_quant.graph.origins import Origin, origins_in
from graph_quant.ops import stock_ops, stock_sequences

_ACTIVATIONS = {
    nn.Hardsigmoid: "hardsigmoid",
    nn.Hardswish: "hardswish",
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.SiLU: "silu",
    nn.Sigmoid: "sigmoid",
    nn.Tanh: "tanh",
}
_CELLS: dict[type, str] = {nn.GRUCell: "gru", nn.LSTMCell: "lstm"}


class Hoister:
    """A mover of tensors to the root, one buffer for each, so the model's layers can go."""

    def __init__(self, module: GraphModule) -> None:
        self._origins = origins_in(module) if any(module.children()) else {}
        self._names: dict[Hashable, str] = {}

    def __call__(self, anchor: Node, tensor: Tensor, source: str) -> Node:
        if identity(tensor) in self._names:
            return Builder(anchor).attribute(self._names[identity(tensor)])
        origin = self._origins.get(source)
        origin = origin or Origin.of(source, nn.Parameter(tensor, requires_grad=False))
        node = Builder(anchor).constant(tensor, origin)
        self._names[identity(tensor)] = str(node.target)
        return node


def bag_of_rows(builder: Builder, table: Node, indices: Argument, *options: object) -> Node:
    """Adds a lookup and `stock_ops.bag`, whose arguments after the indices are `options`."""
    rows = builder.call(aten.embedding.default, table, indices)
    return builder.call(stock_ops.bag, rows, indices, *options)


class LayerCall:
    """One `call_module` node."""

    def __init__(self, node: Node, layer: nn.Module, hoist: Hoister) -> None:
        self._node, self._hoist, self._call = node, hoist, Builder(node).call
        self._layer: Any = layer
        self._kind: type[nn.Module] = parametrize.type_before_parametrizations(layer)

    def _member(self, name: str) -> Any:
        tensor = getattr(self._layer, name)
        source = f"{self._node.target}.{name}"
        return None if tensor is None else self._hoist(self._node, tensor, source)

    def _members(self, *names: str) -> list[Node | None]:
        return [*map(self._member, names)]

    def respelled(self, tensors: set[Node]) -> Argument:
        """Returns the new nodes of its results, or None. `tensors` are sure to be tensors."""
        node, layer, kind = self._node, self._layer, self._kind
        is_torchs = kind.__module__.startswith("torch.nn") or kind.forward is nn.Linear.forward
        if not is_torchs or torch_modules.has_forward_hooks(layer):
            return None
        bound = inspect.signature(layer.forward).bind(*node.args, **node.kwargs)
        bound.apply_defaults()
        x, *others = bound.args or [None]
        if not isinstance(x, Node):
            return None
        if kind in (nn.GRU, nn.LSTM, nn.RNN):
            return self._recurrent_layers(x, others[0], may_be_packed=x not in tensors)
        if kind in (*_CELLS, nn.RNNCell):
            return self._recurrent_cell(x, others[0])
        if kind is nn.EmbeddingBag and layer.max_norm is None:
            offsets, factors = others
            options = offsets, layer.mode, factors, layer.padding_idx, layer.include_last_offset
            return bag_of_rows(Builder(node), self._member("weight"), x, *options)
        return self._with_weights(x) or self._without_weights(x)

    def _with_weights(self, x: Node) -> Node | None:
        layer, kind, call = self._layer, self._kind, self._call
        if kind.forward is nn.Linear.forward:
            return call(aten.linear.default, x, *self._members("weight", "bias"))
        if kind is nn.Embedding and layer.max_norm is None:
            return call(aten.embedding.default, self._member("weight"), x)
        if kind is nn.LayerNorm:
            terms = self._members("weight", "bias")
            return call(aten.layer_norm.default, x, [*layer.normalized_shape], *terms, layer.eps)
        if kind is nn.BatchNorm1d and not layer.training and layer.running_mean is not None:
            terms = self._members("weight", "bias", "running_mean", "running_var")
            return call(aten.batch_norm.default, x, *terms, False, 0.0, layer.eps, False)
        return None

    def _without_weights(self, x: Node) -> Node | None:
        layer, kind, call = self._layer, self._kind, self._call
        suffix = "_" if getattr(layer, "inplace", False) else ""
        if kind in _ACTIVATIONS:
            return call(getattr(aten, _ACTIVATIONS[kind] + suffix).default, x)
        if kind is nn.LeakyReLU:
            return call(getattr(aten, f"leaky_relu{suffix}").default, x, layer.negative_slope)
        if kind is nn.GELU:
            return call(aten.gelu.default, x, approximate=layer.approximate)
        if kind is nn.Flatten:
            return call(aten.flatten.using_ints, x, layer.start_dim, layer.end_dim)
        if kind is nn.Softmax and layer.dim is not None:
            return call(aten.softmax.int, x, layer.dim)
        return x if kind is nn.Identity or (kind is nn.Dropout and not layer.training) else None

    def _given_states(self, given: Argument, mode: str) -> list[Argument]:
        if mode != "lstm":
            return [given]
        if isinstance(given, Node):
            return [self._call(stock_sequences.part_of, given, index) for index in (0, 1)]
        return [*given] if isinstance(given, tuple | list) else [None, None]

    def _stack(
        self, x: Node, states: list[Argument], mode: str, *, may_be_packed: bool
    ) -> tuple[Node, list[Node]]:
        """Adds the layers, and returns their output, with its time first, and their last states."""
        layer, call = self._layer, self._call
        names = torch_modules.recurrent_parameter_names(layer)
        params = [weight for direction in names for weight in self._members(*direction)]
        rows = call(stock_sequences.time_first, x, getattr(layer, "batch_first", False))
        sizes = call(stock_sequences.batch_sizes_of, x) if may_be_packed else None
        shape = len(names), layer.hidden_size
        first = [call(stock_sequences.first_state, state, x, rows, *shape) for state in states]
        is_bidirectional = getattr(layer, "bidirectional", False)
        settings = layer.bias, getattr(layer, "num_layers", 1), is_bidirectional, mode
        results = call(stock_sequences.layers, rows, sizes, first, params, *settings)
        output, *last = (call(operator.getitem, results, i) for i in range(1 + len(states)))
        return output, [call(stock_sequences.last_state, state, x) for state in last]

    def _recurrent_layers(self, x: Node, given: Argument, *, may_be_packed: bool) -> Argument:
        layer = self._layer
        # TorchScript takes the stock functions' input for a tensor.
        if layer.proj_size or (layer.training and layer.dropout) or x.type not in (None, Tensor):
            return None
        mode = layer.mode.lower()
        output, last = self._stack(
            x, self._given_states(given, mode), mode, may_be_packed=may_be_packed
        )
        output = self._call(stock_sequences.like_input, output, x, layer.batch_first)
        return output, tuple(last) if mode == "lstm" else last[0]

    def _recurrent_cell(self, x: Node, given: Argument) -> Argument:
        mode, call = _CELLS.get(self._kind) or f"rnn_{self._layer.nonlinearity}", self._call
        states = [call(stock_sequences.with_layer_axis, y) for y in self._given_states(given, mode)]
        sequence = call(aten.unsqueeze.default, x, 0)
        _, last = self._stack(sequence, [*states], mode, may_be_packed=False)
        results = tuple(call(aten.select.int, state, 0, 0) for state in last)
        return results if mode == "lstm" else results[0]
