"""Chooses a factor for each input channel, which moves the size of a large one into the weights.

A rotated layer's noise is in proportion to the input's energy times the weights' energy, each
with the factors applied. No factor is over 1, so no input's energy can grow. The weights' energy
is known, and may at most double. Whatever the real inputs are, the expected loss is at most 3 dB.
"""

import torch
from torch import Tensor

from graph_quant.quant.rotation import column_rms, floored

_MOST_GROWTH = 2.0
# Under this expected gain, a layer keeps the factors that all such layers share.
_LEAST_GAIN = 1.1
# At 4 bits the weights carry most of the error, so they take on less of the inputs' spread.
_NARROW_STRENGTH = 0.7


def _bounded(ideal: Tensor, weight_energy: Tensor) -> Tensor:
    """`ideal` over the largest level that keeps the bound, and then no factor over 1."""
    levels, order = ideal.double().sort()
    energy = weight_energy.double()[order]
    # With the level between two channels, those below it are scaled and the others are not.
    scaled_energy = (energy / levels.square()).cumsum(0)
    room = (_MOST_GROWTH - 1) * energy.sum() + energy.cumsum(0)
    level = (room / scaled_energy).sqrt().min().clamp(max=levels[-1])
    return (ideal / level).clamp(max=1).float()


def smoothing(input_rms: Tensor, weights: list[Tensor], bits: int) -> Tensor | None:
    """For the weights that read one input. None where they would gain next to nothing."""
    ones = torch.ones_like(input_rms)
    energies = [column_rms(weight, ones).square() * len(weight) for weight in weights]
    weight_energy = torch.stack(energies).sum(0)
    input_rms = floored(input_rms / input_rms.max())
    if bits == 4:
        # Without inputs, these weights get columns of one size. The bound counts from there.
        balanced = weight_energy.sqrt()
        ideal = (balanced / input_rms**_NARROW_STRENGTH).sqrt()
        return balanced * _bounded(ideal / balanced, ones)
    scaling = _bounded((weight_energy.sqrt() / input_rms).sqrt(), weight_energy)

    def noise(factors: Tensor) -> Tensor:
        return (input_rms * factors).square().sum() * (weight_energy / factors.square()).sum()

    return scaling if noise(ones) >= _LEAST_GAIN * noise(scaling) else None
