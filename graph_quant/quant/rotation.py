"""The choice of the factors that an input is multiplied by before its Hadamard transform."""

import torch
from torch import Tensor

from graph_quant.config import Scheme
from graph_quant.formats.base import row_chunks
from graph_quant.ops import ops

# No channel is scaled by less than this, relative to the one that is scaled most.
_LEAST_SCALING = 2.0**-12
_BALANCING_ROUNDS = 4
# The factor by which smoothing may raise the weights' energy.
_MOST_GROWTH = 2.0
# Under this expected gain, a layer keeps the factors that all such layers share.
_LEAST_GAIN = 1.1
# At 4 bits the weights carry most of the error, so they take on less of the inputs' spread.
_FOUR_BIT_STRENGTH = 0.7


def _signs(width: int) -> Tensor:
    """Returns signs from a hash of the position, the same in every process and version."""
    bits = torch.arange(1, width + 1, dtype=torch.int64, device="cpu")
    for _ in range(3):
        bits = (bits ^ bits >> 15) * 0x2C1B3C6D & 0xFFFFFFFF
    return 1.0 - 2.0 * (bits >> 31).float()


def _floored(rms: Tensor) -> Tensor:
    """Raises the sizes of nearly unused channels, which would otherwise get extreme factors."""
    used = rms[rms > 0]
    return rms.clamp(min=float(used.median()) / 16) if len(used) else torch.ones_like(rms)


def _column_rms(weight: Tensor, scaling: Tensor) -> Tensor:
    """Returns the columns' RMS in `weight / scaling`, with each row brought to one size first."""
    total = torch.zeros_like(scaling)
    for rows in row_chunks(weight):
        rows = rows / scaling
        rows /= rows.abs().amax(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
        squares = rows.square_()
        total += (squares / squares.mean(1, keepdim=True).clamp(min=1e-30)).sum(0)
    return _floored(total.div_(len(weight)).sqrt_())


def _balanced(weight: Tensor) -> Tensor:
    """Gives the columns one size, so that no large one takes the few codes that 4 bits have."""
    scaling = torch.ones(weight.shape[1], dtype=torch.float32, device="cpu")
    for _ in range(_BALANCING_ROUNDS):
        scaling *= _column_rms(weight, scaling)
    return scaling


def rotation_for(weight: Tensor, scheme: Scheme, scaling: Tensor | None = None) -> Tensor | None:
    """Returns the ops' `rotation`. No factor exceeds 1 / block, so a finite row stays finite."""
    if not scheme.rotation:
        return None
    factors = _signs(weight.shape[1]) / scheme.rotation
    if scaling is None and scheme.bits == 4:
        scaling = _balanced(weight)
    if scaling is not None:
        # Rounded, so that the last bits of a sum do not decide it.
        factors *= (scaling / scaling.max()).clamp(min=_LEAST_SCALING).bfloat16()
    return factors.view(-1, scheme.rotation)


def rotate_weight(rows: Tensor, rotation: Tensor | None) -> Tensor:
    """Returns rows that give, with a rotated input, what `rows` give with the input itself."""
    return rows if rotation is None else ops.rotate(rows, 1 / (rotation * rotation.shape[1]))


def _bounded(ideal: Tensor, weight_energy: Tensor) -> Tensor:
    """Scales the `ideal` factors down as far as the weights' energy allows, and caps them at 1.

    A rotated layer's noise is in proportion to the input's energy times the weights' energy, each
    with the factors applied. No factor is over 1, so no input's energy can grow. The weights'
    energy may at most double. So whatever the real inputs are, the expected loss is at most 3 dB.
    """
    levels, order = ideal.double().sort()
    energy = weight_energy.double()[order]
    # With the level between two channels, those below it are scaled and the others are not.
    scaled_energy = (energy / levels.square()).cumsum(0)
    room = (_MOST_GROWTH - 1) * energy.sum() + energy.cumsum(0)
    level = (room / scaled_energy).sqrt().min().clamp(max=levels[-1])
    return (ideal / level).clamp(max=1).float()


def smoothing(input_rms: Tensor, weights: list[Tensor], bits: int) -> Tensor | None:
    """Returns channel factors for the weights that read one input, or None for little gain."""
    ones = torch.ones_like(input_rms)
    energies = [_column_rms(weight, ones).square() * len(weight) for weight in weights]
    weight_energy = torch.stack(energies).sum(0)
    input_rms = _floored(input_rms / input_rms.max())
    if bits == 4:
        # Without inputs, these weights get columns of one size. The bound counts from there.
        balanced = weight_energy.sqrt()
        ideal = (balanced / input_rms**_FOUR_BIT_STRENGTH).sqrt()
        return balanced * _bounded(ideal / balanced, ones)
    scaling = _bounded((weight_energy.sqrt() / input_rms).sqrt(), weight_energy)

    def noise(factors: Tensor) -> Tensor:
        return (input_rms * factors).square().sum() * (weight_energy / factors.square()).sum()

    return scaling if noise(ones) >= _LEAST_GAIN * noise(scaling) else None
