"""The ops that leave a batch's padding out. `real` is a boolean (batch, length)."""

import torch
from torch import Tensor

from graph_quant._support.errors import require
from graph_quant.ops.checks import check_float
from graph_quant.ops.spec import OpSpec


def check_real(real: Tensor) -> None:
    require(
        real.dtype == torch.bool and real.dim() == 2,
        "real must be a boolean (batch, length) tensor",
    )


def spanned(real: Tensor) -> Tensor:
    """Marks the positions from each sequence's first real position to its last."""
    return (real.cumsum(1) > 0) & (real.flip(1).cumsum(1).flip(1) > 0)


def pack_rows(x: Tensor, real: Tensor) -> Tensor:
    return x.expand(*real.shape, -1)[spanned(real)][None]


def unpack_rows(x: Tensor, real: Tensor) -> Tensor:
    kept = spanned(real)
    rows = x.new_zeros(*real.shape, x.shape[2])
    require(x.shape[1] == kept.sum(), "the input does not have the rows that real spans")
    rows[kept] = x[0]
    return rows


class PackRows(OpSpec, op="pack_rows"):
    """Joins the positions that `real` spans into one sequence."""

    x: Tensor
    real: Tensor

    def describe(self) -> Tensor:
        x = self.x
        check_real(self.real)
        fits = x.dim() == 3 and all(x.shape[axis] in (1, self.real.shape[axis]) for axis in (0, 1))
        require(fits, "the input does not fit real")
        check_float(x.dtype, "the input")
        return x.new_empty(1, torch.sym_int(spanned(self.real).sum().item()), x.shape[2])

    def reference(self) -> Tensor:
        return pack_rows(self.x, self.real)


class UnpackRows(OpSpec, op="unpack_rows"):
    """Undoes `pack_rows`, with zeros at the padded positions."""

    x: Tensor
    real: Tensor

    def describe(self) -> Tensor:
        x = self.x
        check_real(self.real)
        require(
            x.dim() == 3 and x.shape[0] == 1, "the input does not have the rows that real spans"
        )
        check_float(x.dtype, "the input")
        return x.new_empty(*self.real.shape, x.shape[2])

    def reference(self) -> Tensor:
        return unpack_rows(self.x, self.real)
