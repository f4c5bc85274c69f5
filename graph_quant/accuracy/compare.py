"""Compares a quantized model with its source, output by output and layer by layer."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx, nn

from graph_quant._support.compat.torch_trees import tree_clone
from graph_quant._support.errors import GraphQuantError
from graph_quant.accuracy.eager_layers import EagerLayers
from graph_quant.accuracy.graph_layers import GraphLayers
from graph_quant.accuracy.metrics import (
    Error,
    Measures,
    Watcher,
    add_output_errors,
    check_something_was_compared,
)
from graph_quant.accuracy.report import LayerRow, OutputRow, Report
from graph_quant.capture import runnable_copy
from graph_quant.capture.call import Arguments, each_batch, named_tensors
from graph_quant.capture.padding import Padding
from graph_quant.capture.running import NoFastPaths
from graph_quant.eager.summary import current_summary
from graph_quant.record import Layer, Summary, has_summary


class _OutputsOnly(Watcher):
    """A loaded file cannot be watched from inside."""

    def __init__(self, model: nn.Module, q: nn.Module) -> None:
        super().__init__()
        self._models = (model, q)

    def run(self, args: Any, kwargs: Any) -> tuple[Any, ...]:
        return tuple(model(*tree_clone(args), **tree_clone(kwargs)) for model in self._models)


def _watcher_for(source: nn.Module, q: nn.Module, record: Summary) -> Watcher:
    if isinstance(q, torch.jit.ScriptModule) or hasattr(q, "range_constraints"):
        return _OutputsOnly(source, q)
    if isinstance(q, fx.GraphModule):
        return GraphLayers(source, q, record)
    return EagerLayers(source, q, record)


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


def _measured(
    source: nn.Module, calls: Iterable[Arguments], layers: Watcher
) -> tuple[dict[str, Error], dict[str, Measures]]:
    errors: dict[str, Error] = {}
    with torch.no_grad():
        for args, kwargs in calls:
            layers.padding = Padding.of(source, args, kwargs)
            with NoFastPaths():
                expected, found = layers.run(args, kwargs)
            add_output_errors(errors, named_tensors(expected), found, layers.padding)
    check_something_was_compared(errors)
    return errors, layers.measures


def compare(model: Any, q: nn.Module, batches: Iterable[Any]) -> Report:
    """Runs both models on `batches`: tuples of arguments, or dicts of keywords."""
    if not isinstance(q, nn.Module) or not has_summary(q):
        raise GraphQuantError("compare takes the float model first, then graph-quant's result")
    record = current_summary(q)
    calls = iter(each_batch(batches))
    first = next(calls)
    source = runnable_copy(model, *first)
    watcher = _watcher_for(source, q, record)
    errors, measures = _measured(source, itertools.chain([first], calls), watcher)
    turns = {name: turn for turn, name in enumerate(measures)}
    record.layers.sort(key=lambda layer: turns.get(layer.name, len(turns)))
    return Report(
        [output_row(name, error) for name, error in errors.items()],
        [_layer_row(layer, measures.get(layer.name, Measures())) for layer in record.layers],
    )


def compare_outputs(source: nn.Module, q: nn.Module, calls: list[Arguments]) -> dict[str, Error]:
    """`source` is a `runnable_copy` of the float model."""
    return _measured(source, calls, _OutputsOnly(source, q))[0]
