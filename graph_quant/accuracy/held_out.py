"""Splits the samples of `tune`: even ones rank the layers, and odd ones judge the result."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from graph_quant.accuracy.metrics import Error
from graph_quant.capture.padding import Padding

# Two standard errors of the difference between these samples and as many others.
_STANDARD_ERRORS = 2 * math.sqrt(2)
# Fewer say too little about their spread.
_LEAST_SAMPLES = 4


def _is_held_out(batch: int, y: Tensor) -> Tensor:
    """For each sample, which is an item of the first axis."""
    return (torch.arange(len(y) if y.dim() > 1 else 1) + batch) % 2 == 1


def ranking_part(batch: int, name: str, y: Tensor, padding: Padding) -> Tensor:
    """The values of an output that may rank the layers."""
    real, ranks = padding.mask_for(name, y), ~_is_held_out(batch, y)
    if real is not None:
        return y[real & ranks[:, None]]
    return (y if y.dim() > 1 else y[None])[ranks]


class HeldOut:
    def __init__(self) -> None:
        self._samples: dict[str, list[Error]] = {}

    def add(
        self, batch: int, expected: Mapping[str, Tensor], found: list[Tensor], padding: Padding
    ) -> None:
        for (name, wanted), given in zip(expected.items(), found, strict=True):
            real = padding.mask_for(name, wanted)
            for index in _is_held_out(batch, wanted).nonzero().flatten().tolist():
                pair = [y[index] if y.dim() > 1 else y for y in (wanted, given)]
                error = Error()
                error.add(*(y if real is None else y[real[index]] for y in pair))
                self._samples.setdefault(name, []).append(error)

    def bounds(self, names: list[str]) -> Iterator[float]:
        """The dB that other samples of the same kind are likely to reach."""
        for samples in filter(None, map(self._samples.get, names)):
            signal, noise = sum(x.signal for x in samples), sum(x.noise for x in samples)
            if signal and len(samples) >= _LEAST_SAMPLES:
                spread = sum((x.noise - x.signal * noise / signal) ** 2 for x in samples)
                noise += _STANDARD_ERRORS * math.sqrt(spread * len(samples) / (len(samples) - 1))
            yield Error(signal, noise).sqnr_db
