"""References of leaving a batch's padding out. `real` is a boolean (batch, length)."""

import torch
from torch import Tensor

from graph_quant.ops.checks import check_float, require


def check_real(real: Tensor) -> None:
    require(
        real.dtype == torch.bool and real.dim() == 2,
        "real must be a boolean (batch, length) tensor",
    )


def spanned(real: Tensor) -> Tensor:
    """From each sequence's first real position to its last."""
    return (real.cumsum(1) > 0) & (real.flip(1).cumsum(1).flip(1) > 0)


def describe_pack_rows(x: Tensor, real: Tensor) -> Tensor:
    check_real(real)
    fits = x.dim() == 3 and all(x.shape[axis] in (1, real.shape[axis]) for axis in (0, 1))
    require(fits, "the input does not fit real")
    check_float(x.dtype, "the input")
    return x.new_empty(1, torch.sym_int(spanned(real).sum().item()), x.shape[2])


def pack_rows(x: Tensor, real: Tensor) -> Tensor:
    return x.expand(*real.shape, -1)[spanned(real)][None]


def describe_unpack_rows(x: Tensor, real: Tensor) -> Tensor:
    check_real(real)
    require(x.dim() == 3 and x.shape[0] == 1, "the input does not have the rows that real spans")
    check_float(x.dtype, "the input")
    return x.new_empty(*real.shape, x.shape[2])


def unpack_rows(x: Tensor, real: Tensor) -> Tensor:
    kept, rows = spanned(real), x.new_zeros(*real.shape, x.shape[2])
    require(x.shape[1] == kept.sum(), "the input does not have the rows that real spans")
    rows[kept] = x[0]
    return rows
