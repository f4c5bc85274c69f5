"""Lets the weights that are yet to be rounded make up for the errors so far.

Within a layer that is GPTQ (Frantar et al., 2022). Across layers, a weight is first moved to where
it best gives the float outputs from the quantized model's inputs.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from graph_quant.ops import ops

# Added to the inputs' second moments, as a share of their mean, to keep corrections small.
_DAMPING = 0.1
# More of it for each channel to a row of data, since few rows show chance correlations.
_DAMPING_OF_FEW = 1.0
# On synthetic input: the least of these under which the rounding errors' energy at most doubles.
_DAMPINGS = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
_MOST_GROWTH = 2.0
_LEAST_GAIN = 1.5


@dataclass
class Compensation:
    """Both are (in_features, in_features), for rotated weights."""

    # Over its diagonal, row k says how much of column k's error each later column takes up. What
    # is left of that error is inverse to the diagonal.
    feedback: Tensor
    # A row of weights times this is added to the row before it is rounded.
    correction: Tensor | None = None

    def corrected(self, rows: Tensor) -> Tensor:
        return rows if self.correction is None else torch.addmm(rows, rows, self.correction)


def _inverse_factor(moments: Tensor, damping: float) -> Tensor:
    """The upper Cholesky factor of the inverse, through the factor of the reversed matrix."""
    damped = moments.double().flip(0, 1)
    damped.diagonal().add_(damping * float(damped.diagonal().mean()) or 1)
    upper = torch.linalg.cholesky(damped).flip(0, 1)
    identity = torch.eye(len(upper), dtype=upper.dtype)
    factor: Tensor = torch.linalg.solve_triangular(upper, identity, upper=True)
    return factor


def _feedback(factor: Tensor) -> Tensor:
    return (factor / factor.diagonal().mean()).float()


def bounded_compensation(moments: Tensor, rotation: Tensor | None) -> Compensation | None:
    """From the second moments of inputs that may be unlike the real ones. None for little gain."""
    if rotation is not None:
        moments = ops.rotate(ops.rotate(moments, rotation).T.contiguous(), rotation)
    moments = moments.double()
    for damping in _DAMPINGS:
        factor = _inverse_factor(moments, damping)
        # Row k is the error that the weights are left with for a unit error in column k.
        errors = factor / factor.diagonal()[:, None]
        if errors.square().sum() <= _MOST_GROWTH * len(errors):
            noise = ((errors @ moments) * errors).sum()
            return (
                Compensation(_feedback(factor)) if moments.trace() >= _LEAST_GAIN * noise else None
            )
    return None


class PairedInputs:
    """Sums over a layer's rotated inputs, in the float model and in the quantized one.

    Each row counts alike, whatever its length: a norm follows sooner or later.
    """

    def __init__(self) -> None:
        self.rows = 0
        self._moments = torch.zeros((), dtype=torch.float64)
        self._drift = torch.zeros((), dtype=torch.float64)

    def add(self, exact: Tensor, rounded: Tensor) -> None:
        pair = torch.stack([exact, rounded])
        lengths = torch.linalg.vector_norm(pair, dim=2, keepdim=True, dtype=torch.float64).amax(0)
        exact, rounded = (pair / lengths.where(lengths > 0, 1)).float()
        self._moments = self._moments + (rounded.T @ rounded).double()
        self._drift = self._drift + ((exact - rounded).T @ rounded).double()
        self.rows += len(exact)

    def compensation(self) -> Compensation:
        damping = _DAMPING + _DAMPING_OF_FEW * len(self._moments) / self.rows
        factor = _inverse_factor(self._moments, damping)
        correction = self._drift.float() @ (factor.T @ factor).float()
        return Compensation(_feedback(factor), correction)
