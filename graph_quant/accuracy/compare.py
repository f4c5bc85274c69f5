"""Compares a quantized model with its source, output by output and layer by layer."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, fx, nn

from graph_quant._support.errors import GraphQuantError
from graph_quant.accuracy.metrics import (
    Error,
    OutputPairs,
    Padding,
    add_output_errors,
    check_something_was_compared,
    paired,
)
from graph_quant.accuracy.report import LayerRow, OutputRow, Report
from graph_quant.accuracy.subjects import EagerSubject, GraphSubject, Subject
from graph_quant.accuracy.watching import Lookup, Product, Recurrence, WeightUse, WeightWatcher
from graph_quant.capture import runnable_copy
from graph_quant.capture.call import Arguments, NoFastPaths, each_batch, named_tensors
from graph_quant.config import Config
from graph_quant.eager.kinds import BARE_WEIGHTS
from graph_quant.eager.matrices import Matrix
from graph_quant.eager.summary import current_summary
from graph_quant.graph.module import with_own_state
from graph_quant.quant.weight import QuantizedWeight
from graph_quant.quantized_graph.state_keys import quantized_uses
from graph_quant.record import Layer, Summary, has_summary


@dataclass
class _Measures:
    """One layer's errors: `own` on the float model's input, and `carried` in the whole model."""

    own: Error | None = None
    carried: Error | None = None
    channel_peaks: Tensor | None = field(default=None, repr=False)

    def add_own(self, expected: Tensor, found: Tensor) -> None:
        self.own = self.own or Error()
        self.own.add(expected, found)

    def add_carried(self, expected: Tensor, found: Tensor) -> None:
        self.carried = self.carried or Error()
        self.carried.add(expected, found)

    def add_input(self, x: Tensor) -> None:
        if x.numel():
            peaks = x.abs().reshape(-1, x.shape[-1]).amax(0).float()
            known = peaks if self.channel_peaks is None else self.channel_peaks
            # The projections of one attention layer may differ in width.
            self.channel_peaks = known.maximum(peaks) if known.shape == peaks.shape else known


@dataclass
class _Stored:
    """A weight of the quantized model. It has no values if it stayed in float."""

    layer: str
    values: QuantizedWeight | None


@dataclass(eq=False)
class _FloatUse:
    layers: list[str]
    use: WeightUse
    expected: Tensor


def _weights_of_graph(q: fx.GraphModule, record: Summary) -> Iterator[tuple[_Stored, Tensor]]:
    quantized = {use.nodes.codes.target: use.weight for use in quantized_uses(q)}
    for layer in record.layers:
        tensor = getattr(q, layer.stored_in or "", None)
        values = quantized.get(layer.stored_in or "")
        if isinstance(tensor, Tensor) and (values or not layer.scheme):
            yield _Stored(layer.name, values), tensor


def _weights_of_layers(q: nn.Module, record: Summary) -> Iterator[tuple[_Stored, Tensor]]:
    names = {layer.name for layer in record.layers if layer.kind != BARE_WEIGHTS}
    for name, part in q.named_modules(remove_duplicate=False):
        if isinstance(part, Matrix):
            values = part.quantized_weight()
            owners = (owner for owner in names if not owner or name.startswith(f"{owner}."))
            yield _Stored(max(owners, key=len, default=name), values), values.codes
        elif name in names:
            yield from ((_Stored(name, None), x) for x in part.parameters(recurse=False))


class _LayerErrors:
    """The errors of each layer. It keeps the float model's inputs for the quantized layers."""

    def __init__(self, subject: Subject, q: nn.Module, record: Summary) -> None:
        self._model, self._q = subject.model, q
        weights = subject.weights()
        self._float_weights = [(weight.layer, weight.tensor()) for weight in weights]
        self._tables = {weight.layer for weight in weights if weight.is_lookup}
        if isinstance(q, fx.GraphModule):
            self._stored = list(_weights_of_graph(q, record))
        else:
            self._stored = list(_weights_of_layers(q, record))
            modules = dict(self._model.named_modules(remove_duplicate=False))
            if missing := {stored.layer for stored, _ in self._stored} - modules.keys():
                raise GraphQuantError(f"the model has no layer {min(missing)}; is q made from it?")
        self.measures: dict[str, _Measures] = defaultdict(_Measures)
        self._waiting: list[_FloatUse] = []
        # A quantized recurrent layer multiplies all its inputs before it has a hidden state.
        self._open_recurrences: list[tuple[str, Tensor]] = []
        self._padding = Padding()

    def run(self, call: Arguments, padding: Padding) -> OutputPairs:
        self._waiting.clear()
        self._padding = padding
        with WeightWatcher(self._model, self._float_weights, self._keep):
            expected = call.run(self._model)
        with WeightWatcher(self._q, self._stored, self._measure):
            found = call.run(self._q)
        return paired(named_tensors(expected), found)

    def _keep(self, layers: list[str], use: WeightUse) -> None:
        kept = use.detached() if isinstance(use, Product | Lookup) else use
        self._waiting.append(_FloatUse(layers, kept, kept.result().clone()))

    def _take(
        self, weights: list[_Stored], *, is_lookup: bool
    ) -> tuple[_FloatUse, list[_Stored]] | None:
        """Removes and returns the earliest use of these layers, since tied ones look alike."""
        for waiting in self._waiting:
            shared = [stored for stored in weights if stored.layer in waiting.layers]
            if shared and isinstance(waiting.use, Lookup) == is_lookup:
                self._waiting.remove(waiting)
                return waiting, [x for x in shared if (x.layer in self._tables) == is_lookup]
        return None

    def _measure(self, weights: list[_Stored], found: WeightUse) -> None:
        taken = self._take(weights, is_lookup=isinstance(found, Lookup))
        if taken is None:
            return
        waiting, weights = taken
        for stored in weights:
            if isinstance(waiting.use, Recurrence):
                self._measure_rounding(stored, waiting.use)
                self._open_recurrences.append((stored.layer, waiting.expected))
            elif isinstance(waiting.use, Product | Lookup):
                self._measure_own(stored, waiting.use, waiting.expected)
                self._measure_carried(stored.layer, waiting.expected, found.result())
        if isinstance(found, Recurrence):
            self._close_recurrences(waiting.expected, found.result())

    def _close_recurrences(self, expected: Tensor, found: Tensor) -> None:
        """Measures both weights of the direction whose last float state is `expected`."""
        still_open = []
        for layer, hidden in self._open_recurrences:
            if torch.equal(hidden.nan_to_num(), expected.nan_to_num()):
                self._measure_carried(layer, hidden, found)
            else:
                still_open.append((layer, hidden))
        self._open_recurrences = still_open

    def _measure_rounding(self, stored: _Stored, use: Recurrence) -> None:
        rounded = stored.values.dequantize() if stored.values else use.weight
        if rounded.shape == use.weight.shape:
            self.measures[stored.layer].add_own(use.weight, rounded)

    def _measure_own(self, stored: _Stored, use: Product | Lookup, expected: Tensor) -> None:
        real = functools.partial(self._padding.leave_out, stored.layer)
        measures = self.measures[stored.layer]
        if isinstance(use, Product):
            measures.add_input(real(use.rows))
        if stored.values is None:
            measures.add_own(real(expected), real(expected))
        elif stored.values.form.size == use.weight.numel():
            measures.add_own(real(expected), real(use.result_with(stored.values)))

    def _measure_carried(self, layer: str, expected: Tensor, found: Tensor) -> None:
        # Control flow, such as routing to experts, may give the two models other rows.
        if found.numel() == expected.numel():
            real = functools.partial(self._padding.leave_out, layer)
            self.measures[layer].add_carried(real(expected), real(found.reshape_as(expected)))


def run_both(source: nn.Module, q: nn.Module, call: Arguments) -> OutputPairs:
    """Calls a `runnable_copy` of the float model, and then the quantized model."""
    with torch.no_grad(), NoFastPaths():
        return paired(named_tensors(call.run(source)), call.run(q))


def _layer_errors(
    model: nn.Module, source: nn.Module, q: nn.Module, record: Summary, call: Arguments
) -> _LayerErrors | None:
    """Returns a watcher of the layers, or None for a loaded file, which cannot be watched."""
    if isinstance(q, torch.jit.ScriptModule) or hasattr(q, "range_constraints"):
        return None
    if isinstance(q, fx.GraphModule):
        # A ScriptModule needs its copy, which is in eval mode.
        captured = source if isinstance(model, torch.jit.ScriptModule) else model
        subject = GraphSubject(captured, call, Config(**record.config or {}))
        return _LayerErrors(subject, with_own_state(q), record)
    return _LayerErrors(EagerSubject(source), q, record)


def output_row(name: str, error: Error) -> OutputRow:
    agreement = error.agreeing_rows / error.rows if error.rows else None
    return OutputRow(name, error.sqnr_db, error.cosine, agreement, error.kl)


def _layer_row(layer: Layer, measures: _Measures) -> LayerRow:
    row = LayerRow(layer.name, layer.kind, layer.scheme, layer.reason, layer.bytes)
    row.own_sqnr_db = measures.own.sqnr_db if measures.own else None
    row.carried_sqnr_db = measures.carried.sqnr_db if measures.carried else None
    peaks = measures.channel_peaks
    if peaks is not None and (peaks > 0).any():
        row.outlier_ratio = float(peaks.max() / peaks[peaks > 0].median())
        row.outlier_channel = int(peaks.argmax())
    return row


def compare(model: nn.Module, q: nn.Module, batches: Iterable[object]) -> Report:
    """Measures `q` against `model` on `batches`: tuples of arguments, or dicts of keywords."""
    if not isinstance(q, nn.Module) or not has_summary(q):
        raise GraphQuantError("compare takes the float model first, then graph-quant's result")
    record = current_summary(q)
    calls = iter(each_batch(batches))
    first = next(calls)
    source = runnable_copy(model, *first)
    layers = _layer_errors(model, source, q, record, first)
    errors: dict[str, Error] = {}
    with torch.no_grad():
        for call in itertools.chain([first], calls):
            padding = Padding.of(source, *call)
            outputs = layers.run(call, padding) if layers else run_both(source, q, call)
            add_output_errors(errors, outputs, padding)
    check_something_was_compared(errors)
    measures = layers.measures if layers else {}
    order = {name: index for index, name in enumerate(measures)}
    record.layers.sort(key=lambda layer: order.get(layer.name, len(order)))
    return Report(
        [output_row(name, error) for name, error in errors.items()],
        [_layer_row(layer, measures.get(layer.name, _Measures())) for layer in record.layers],
    )
