"""Refuses a quantized model whose outputs on the example are far from the float model's."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError

FLOOR_DB = 10
# A lone score near zero has a poor ratio by chance.
_LEAST_VALUES = 8
_LEAST_VOCABULARY = 10_000


class UnderFloor(GraphQuantError):
    """No other way of quantizing the same layers would do better."""


def check_floor_argument(floor_db: float | None) -> None:
    is_number = isinstance(floor_db, int | float) and not isinstance(floor_db, bool)
    if floor_db is not None and not (is_number and math.isfinite(floor_db)):
        raise GraphQuantError(f"floor_db must be a finite number or None, not {floor_db!r}")


def _decibels(expected: Tensor, found: Tensor) -> float:
    signal, noise = (
        torch.linalg.vector_norm(x, dtype=torch.float64) for x in (expected, found - expected)
    )
    return float(20 * (signal / noise).log10()) if signal else math.inf


def _is_under(expected: Tensor, found: Tensor, floor_db: float) -> bool:
    if _decibels(expected, found) >= floor_db:
        return False
    if expected.shape[-1] < _LEAST_VOCABULARY:
        return True
    # Logits share an offset that a softmax ignores. GPT-2's can swing widely on a repeated token.
    expected, found = (x - x.mean(-1, keepdim=True) for x in (expected, found))
    return not expected.any() or _decibels(expected, found) < floor_db


def _fault(expected: Tensor, found: Tensor, floor_db: float, has_signal: bool) -> str | None:
    if expected.numel() and expected.isnan().all():
        return "is all NaN in the float model too, so it cannot be checked; give a real example"
    # Masked values, which are huge or infinite, say nothing of the error.
    ordinary = expected.abs() < torch.finfo(expected.dtype).max / 2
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
    """`pairs` has each output of the float model with that of the quantized one."""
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
        if fault := _fault(expected, found, floor_db, has_signal):
            raise UnderFloor(
                f"on the example, output {index} of the quantized model {fault}. "
                "floor_db moves the floor, and floor_db=None turns this check off."
            )
