"""Checks the quantized graph against the float model, on the example."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, fx

from graph_quant._support.copying import Isolation
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.tensors import axis_order, is_dense
from graph_quant.capture import Captured
from graph_quant.capture.call import norm_of, outcome, unmasked
from graph_quant.capture.sizes import widened
from graph_quant.graph.module import with_own_state

FLOOR_DB = 10
# A lone score near zero has a poor ratio by chance.
_LEAST_VALUES = 8
_LEAST_VOCABULARY = 10_000


class UnderFloor(GraphQuantError):
    """An output is too inaccurate, so another way to quantize the same layers will not help."""


def check_floor_argument(floor_db: float | None) -> None:
    is_number = isinstance(floor_db, int | float) and not isinstance(floor_db, bool)
    if floor_db is not None and not (is_number and math.isfinite(floor_db)):
        raise GraphQuantError(f"floor_db must be a finite number or None, not {floor_db!r}")


def _decibels(expected: Tensor, found: Tensor) -> float:
    signal = norm_of(expected)
    noise = norm_of(found - expected)
    return float(20 * (signal / noise).log10()) if signal else math.inf


def _is_under(expected: Tensor, found: Tensor, floor_db: float) -> bool:
    if _decibels(expected, found) >= floor_db:
        return False
    if expected.shape[-1] < _LEAST_VOCABULARY:
        return True
    # Logits share an offset that a softmax ignores. GPT-2's can swing widely on a repeated token.
    expected, found = (x - x.mean(-1, keepdim=True) for x in (expected, found))
    return not expected.any() or _decibels(expected, found) < floor_db


def _fault(expected: Tensor, found: Tensor, floor_db: float, *, has_signal: bool) -> str | None:
    if expected.numel() and expected.isnan().all():
        return "is all NaN in the float model too, so it cannot be checked; give a real example"
    # Masked values say nothing of the error.
    ordinary = unmasked(expected)
    expected, found = expected.where(ordinary, 0), found.where(ordinary, 0)
    if not found.isfinite().all():
        fault = "has NaN or an infinity where the float model has none"
    elif has_signal and expected.numel() >= _LEAST_VALUES and _is_under(expected, found, floor_db):
        fault = f"is at {_decibels(expected, found):.1f} dB, under the floor of {floor_db:g} dB"
    else:
        return None
    return f"{fault}. gq.tune raises the precision where it matters, and gq.compare shows where"


def check_floor(
    pairs: Iterable[tuple[object, object]], inputs: Sequence[Tensor], floor_db: float | None
) -> None:
    """Raises unless each pair of a float output and a quantized one agrees to `floor_db`."""
    if floor_db is None:
        return
    # An example of zeros or ones only gives the shapes, and its outputs may well cancel.
    has_signal = any(x.numel() and (x != x.flatten()[0]).any() for x in inputs)
    for index, (expected, found) in enumerate(pairs):
        if not (isinstance(expected, Tensor) and isinstance(found, Tensor)):
            continue
        is_comparable = expected.is_floating_point() and expected.layout == torch.strided
        if not is_comparable or expected.shape != found.shape:
            continue
        if fault := _fault(expected, found, floor_db, has_signal=has_signal):
            raise UnderFloor(
                f"on the example, output {index} of the quantized model {fault}. "
                "floor_db moves the floor, and floor_db=None turns this check off."
            )


def _internal_error(what: str) -> GraphQuantError:
    return GraphQuantError(
        f"the quantized graph {what} on the example, which is a fault in graph-quant. "
        "Try Config(fuse=False), or use graph_quant.quantize_dynamic."
    )


def _mismatch(expected: object, found: object, *, varies: bool) -> str | None:
    if not (isinstance(expected, Tensor) and isinstance(found, Tensor)):
        return None if type(expected) is type(found) else "type"
    if expected.dtype != found.dtype:
        return "dtype"
    if expected.shape != found.shape:
        return None if varies else "shape"
    return "strides" if is_dense(expected) and not is_dense(found, axis_order(expected)) else None


def check_result(module: fx.GraphModule, captured: Captured, floor_db: float | None) -> None:
    expected, call = captured.expected, captured.call
    trial = with_own_state(module)
    found = outcome(trial, call, widened(call.tensors, ()), Isolation(trial, shares=False))
    if found.error:
        raise _internal_error(f"fails ({first_line(found.error)})") from found.error
    if found.structure != expected.structure:
        raise _internal_error("returns another structure than the model")
    pairs = list(zip(expected.leaves, found.leaves, strict=True))
    for index, (pair, varies) in enumerate(zip(pairs, captured.varying, strict=True)):
        if what := _mismatch(*pair, varies=varies):
            raise _internal_error(f"differs from the model in the {what} of output {index}")
    check_floor(pairs, call.tensors, floor_db)
