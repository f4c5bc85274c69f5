"""Compares a quantized model with its source, output by output and layer by layer."""

import itertools
from collections.abc import Callable, Iterable

import torch
from torch import fx, nn

from graph_quant._support.errors import GraphQuantError
from graph_quant.accuracy.layer_errors import LayerErrors, Measures
from graph_quant.accuracy.metrics import (
    Error,
    add_output_errors,
    check_something_was_compared,
)
from graph_quant.accuracy.report import LayerRow, OutputRow, Report
from graph_quant.accuracy.subjects import EagerSubject, GraphSubject
from graph_quant.capture import runnable_copy
from graph_quant.capture.call import Arguments, each_batch, named_tensors
from graph_quant.capture.padding import Padding
from graph_quant.capture.running import NoFastPaths
from graph_quant.config import Config
from graph_quant.eager.summary import current_summary
from graph_quant.graph.module import with_own_state
from graph_quant.record import Layer, Summary, has_summary

# Makes one call of the float model and of the quantized one, and returns both outputs.
_RunBoth = Callable[[Arguments, Padding], tuple[object, object]]


def _outputs_only(source: nn.Module, q: nn.Module) -> _RunBoth:
    def run(call: Arguments, _: Padding) -> tuple[object, object]:
        with NoFastPaths():
            return call.run(source), call.run(q)

    return run


def _layer_errors(
    source: nn.Module, q: nn.Module, record: Summary, call: Arguments
) -> LayerErrors | None:
    """A loaded file cannot be watched from inside."""
    if isinstance(q, torch.jit.ScriptModule) or hasattr(q, "range_constraints"):
        return None
    if isinstance(q, fx.GraphModule):
        subject = GraphSubject(source, call, Config(**record.config or {}))
        return LayerErrors(subject, with_own_state(q), record)
    return LayerErrors(EagerSubject(source), q, record)


def output_row(name: str, error: Error) -> OutputRow:
    agreement = error.agreeing_rows / error.rows if error.rows else None
    return OutputRow(name, error.sqnr_db, error.cosine, agreement, error.kl)


def _layer_row(layer: Layer, measures: Measures) -> LayerRow:
    row = LayerRow(layer.name, layer.kind, layer.scheme, layer.reason, layer.bytes)
    row.own_sqnr_db = measures.own.sqnr_db if measures.own else None
    row.carried_sqnr_db = measures.carried.sqnr_db if measures.carried else None
    peaks = measures.channel_peaks
    if peaks is not None and (peaks > 0).any():
        row.outlier_ratio = float(peaks.max() / peaks[peaks > 0].median())
        row.outlier_channel = int(peaks.argmax())
    return row


@torch.no_grad()
def _output_errors(
    source: nn.Module, calls: Iterable[Arguments], run: _RunBoth
) -> dict[str, Error]:
    errors: dict[str, Error] = {}
    for call in calls:
        padding = Padding.of(source, *call)
        expected, found = run(call, padding)
        add_output_errors(errors, named_tensors(expected), found, padding)
    check_something_was_compared(errors)
    return errors


def compare(model: nn.Module, q: nn.Module, batches: Iterable[object]) -> Report:
    """Runs both models on `batches`: tuples of arguments, or dicts of keywords."""
    if not isinstance(q, nn.Module) or not has_summary(q):
        raise GraphQuantError("compare takes the float model first, then graph-quant's result")
    record = current_summary(q)
    calls = iter(each_batch(batches))
    first = next(calls)
    source = runnable_copy(model, *first)
    layers = _layer_errors(source, q, record, first)
    run = layers.run if layers else _outputs_only(source, q)
    errors = _output_errors(source, itertools.chain([first], calls), run)
    measures = layers.measures if layers else {}
    turns = {name: turn for turn, name in enumerate(measures)}
    record.layers.sort(key=lambda layer: turns.get(layer.name, len(turns)))
    return Report(
        [output_row(name, error) for name, error in errors.items()],
        [_layer_row(layer, measures.get(layer.name, Measures())) for layer in record.layers],
    )


def compare_outputs(source: nn.Module, q: nn.Module, calls: list[Arguments]) -> dict[str, Error]:
    """`source` is a `runnable_copy` of the float model."""
    return _output_errors(source, calls, _outputs_only(source, q))
