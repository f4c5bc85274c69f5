"""The feedback matrices of GPTQ (Frantar et al., 2022).

GPTQ lets the weights that are yet to be rounded make up for the errors so far. Above the diagonal,
row k of the matrix says how much of rotated column k's error each later column takes up. What is
left of that error is inverse to the diagonal.
"""

import torch
from torch import Tensor

from graph_quant.ops import ops

# Added to the inputs' second moments, as a share of their mean, to keep corrections small.
_DAMPING = 0.1
# More damping, in proportion to channels per row of data, since few rows correlate by chance.
_DAMPING_OF_FEW = 1.0
# Synthetic input gets the least of these under which the rounding errors' energy at most doubles.
_DAMPINGS = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
_MOST_GROWTH = 2.0
_LEAST_GAIN = 1.5


def _inverse_factor(moments: Tensor, damping: float) -> Tensor:
    """Returns the upper Cholesky factor of the inverse, by factoring the reversed matrix."""
    damped = moments.double().flip(0, 1)
    damped.diagonal().add_(damping * float(damped.diagonal().mean()) or 1)
    upper = torch.linalg.cholesky(damped).flip(0, 1)
    identity = torch.eye(len(upper), dtype=upper.dtype)
    factor: Tensor = torch.linalg.solve_triangular(upper, identity, upper=True)
    return factor


def _feedback(factor: Tensor) -> Tensor:
    return (factor / factor.diagonal().mean()).float()


def bounded_feedback(moments: Tensor, rotation: Tensor | None) -> Tensor | None:
    """Returns cautious feedback for the moments of synthetic inputs, or None for little gain."""
    if rotation is not None:
        moments = ops.rotate(ops.rotate(moments, rotation).T.contiguous(), rotation)
    moments = moments.double()
    for damping in _DAMPINGS:
        factor = _inverse_factor(moments, damping)
        # Row k is the error that the weights are left with for a unit error in column k.
        errors = factor / factor.diagonal()[:, None]
        if errors.square().sum() <= _MOST_GROWTH * len(errors):
            noise = ((errors @ moments) * errors).sum()
            return _feedback(factor) if moments.trace() >= _LEAST_GAIN * noise else None
    return None


class Moments:
    """The sum of the outer products of a layer's rotated inputs with themselves.

    Each row counts alike, whatever its length: a norm follows sooner or later.
    """

    def __init__(self) -> None:
        self.rows = 0
        self._total = torch.zeros((), dtype=torch.float64)

    def add(self, rows: Tensor) -> None:
        lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=torch.float64)
        rows = (rows / lengths.where(lengths > 0, 1)).float()
        self._total = self._total + (rows.T @ rows).double()
        self.rows += len(rows)

    def feedback(self) -> Tensor:
        damping = _DAMPING + _DAMPING_OF_FEW * len(self._total) / self.rows
        return _feedback(_inverse_factor(self._total, damping))
