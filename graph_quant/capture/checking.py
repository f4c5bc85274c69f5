"""The last line of defence: the quantized graph against the float model, on the example."""

import logging
from typing import Any

import torch
from torch import Tensor, fx

from graph_quant._support.copying import Isolation
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.tensors import axis_order, is_dense
from graph_quant.capture import Captured
from graph_quant.capture.growth import widened
from graph_quant.capture.running import outcome
from graph_quant.graph.module import with_own_state

_LEAST_DB = 10
_LEAST_VALUES = 8


def _fault(what: str) -> GraphQuantError:
    return GraphQuantError(
        f"the quantized graph {what} on the example, which is a fault in graph-quant. "
        "Try Config(fuse=False), or use graph_quant.quantize_dynamic."
    )


def _mismatch(expected: Any, found: Any, varies: bool) -> str | None:
    if not (isinstance(expected, Tensor) and isinstance(found, Tensor)):
        return None if type(expected) is type(found) else "type"
    if expected.dtype != found.dtype:
        return "dtype"
    if expected.shape != found.shape:
        return None if varies else "shape"
    return "strides" if is_dense(expected) and not is_dense(found, axis_order(expected)) else None


def _decibels(expected: Tensor, found: Tensor) -> float:
    """Masked values, which are huge or infinite, say nothing of the error."""
    ordinary = expected.abs() < torch.finfo(expected.dtype).max / 2
    expected, found = expected.where(ordinary, 0), found.where(ordinary, 0)
    signal, noise = (
        torch.linalg.vector_norm(x, dtype=torch.float64) for x in (expected, found - expected)
    )
    return float((20 * (signal / noise).log10()).nan_to_num(-torch.inf)) if signal else torch.inf


def check_result(module: fx.GraphModule, captured: Captured) -> None:
    expected, call = captured.expected, captured.call
    trial = with_own_state(module)
    found = outcome(trial, call, widened(call.tensors, ()), Isolation(trial, shares=False))
    if found.error:
        raise _fault(f"fails ({first_line(found.error)})") from found.error
    if found.structure != expected.structure:
        raise _fault("returns another structure than the model")
    pairs = list(zip(expected.leaves, found.leaves, strict=True))
    for index, (pair, varies) in enumerate(zip(pairs, captured.varying, strict=True)):
        if what := _mismatch(*pair, varies):
            raise _fault(f"differs from the model in the {what} of output {index}")
    floats = [
        (a, b)
        for a, b in pairs
        if isinstance(a, Tensor) and a.is_floating_point() and a.layout == torch.strided
        if a.shape == b.shape
    ]
    # A lone score near zero has a poor ratio by chance.
    telling = [(a, b) for a, b in floats if a.numel() >= _LEAST_VALUES or not b.isfinite().all()]
    worst = min((_decibels(*pair) for pair in telling), default=torch.inf)
    is_signal = any(x.numel() and (x != x.flatten()[0]).any() for x in call.tensors)
    if worst < _LEAST_DB and is_signal:
        logging.getLogger("graph_quant").warning(
            "On the example, an output of the quantized model is far from the float model's "
            "(%.1f dB). gq.compare(model, q, batches) finds the layers that cause it.",
            worst,
        )
