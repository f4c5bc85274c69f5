"""The public functions on tensors: choose qparams, quantize, dequantize."""

import contextlib
import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant.formats.base import LEAST_SCALE, ceil_div
from graph_quant.ops import ops
from graph_quant.ops.qparams import CODE_LIMITS, check_code_range, qparams_shape

# The results of `choose_qparams` remember their block, which their shape seldom tells.
_BLOCK = "graph_quant_block"
# Four-bit codes are held one to a byte.
_FOUR_BIT = {torch.int4: (torch.int8, (-8, 7)), torch.uint4: (torch.uint8, (0, 15))}  # type: ignore[attr-defined]


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    """Turns a kernel's refusal, which is a plain RuntimeError, into a GraphQuantError."""
    try:
        yield
    except GraphQuantError:
        raise
    except RuntimeError as error:
        raise GraphQuantError(first_line(error)) from None


def code_range(
    dtype: torch.dtype, quant_min: int | None, quant_max: int | None, *, reduce_range: bool
) -> tuple[int, int]:
    limits = _FOUR_BIT[dtype][1] if dtype in _FOUR_BIT else CODE_LIMITS.get(dtype)
    if limits is None:
        known = ", ".join(map(str, (*CODE_LIMITS, *_FOUR_BIT)))
        raise GraphQuantError(f"cannot quantize to dtype {dtype}; use one of {known}")
    low = limits[0] if quant_min is None else quant_min
    high = limits[1] if quant_max is None else quant_max
    check_code_range(low, high, limits)
    if dtype.is_floating_point and low != -high:
        raise GraphQuantError(f"{dtype} is symmetric: quant_min must be -quant_max")
    return (low // 2, high // 2) if reduce_range else (low, high)


def _checked_block(x: Tensor, block_size: Sequence[int]) -> list[int]:
    if not isinstance(block_size, Sequence) or len(block_size) != x.dim():
        raise GraphQuantError(
            f"block_size {block_size} must have one entry for each axis of shape {list(x.shape)}"
        )
    # The whole of an empty axis is one block.
    return [
        -1 if size == length == 0 else size
        for size, length in zip(block_size, x.shape, strict=True)
    ]


def _only_block(length: int, count: int) -> int | None:
    """Returns the block size that gives `count` blocks, or None unless exactly one does."""
    if count == 1:
        return -1
    if count == length:
        return 1
    if not 0 < count < length:
        return None
    size = ceil_div(length, count)
    # For a length of 10, both 5 and 8 give 2 blocks.
    is_only = ceil_div(length, size) == count and ceil_div(length, size + 1) != count
    return size if is_only else None


def _infer_block(x: Tensor, scale: Tensor, zero_point: Tensor) -> list[int]:
    if scale.numel() == 1:
        return []
    for block in (getattr(part, _BLOCK, None) for part in (scale, zero_point)):
        if block and len(block) == x.dim() and tuple(qparams_shape(x, block)) == scale.shape:
            return [*block]
    if scale.dim() == x.dim():
        sizes = [size for size in map(_only_block, x.shape, scale.shape) if size is not None]
        if len(sizes) == x.dim():
            return sizes
    raise GraphQuantError(
        f"cannot tell the block from shape {list(x.shape)} and a scale of shape "
        f"{list(scale.shape)}; pass block_size"
    )


def _fit_qparams(
    x: Tensor, scale: Tensor | float, zero_point: Tensor | int, block_size: Sequence[int] | None
) -> tuple[Tensor, Tensor, list[int]]:
    """Returns tensor qparams and their block, also for numbers or results of `keepdim=False`."""
    if not isinstance(scale, Tensor):
        scale = torch.tensor(scale, dtype=x.dtype if x.dtype == torch.float64 else torch.float32)
    if not isinstance(zero_point, Tensor):
        zero_point = torch.full(scale.shape, zero_point)
    if block_size is None:
        return scale, zero_point, _infer_block(x, scale, zero_point)
    block = _checked_block(x, block_size)
    shape = qparams_shape(x, block)
    if scale.shape == zero_point.shape == tuple(count for count in shape if count != 1):
        scale, zero_point = scale.reshape(shape), zero_point.reshape(shape)
    return scale, zero_point, block


def _usable_eps(eps: float | None) -> float:
    """Returns the least scale. The usual floor is a denormal, which a thread may flush to zero."""
    flushes_denormals = sys.float_info.min / 2 == 0
    return eps or (LEAST_SCALE if flushes_denormals else 0.0)


def choose_qparams(
    x: Tensor,
    block_size: Sequence[int] | None = None,
    *,
    dtype: torch.dtype = torch.uint8,
    symmetric: bool = False,
    reduce_range: bool = False,
    quant_min: int | None = None,
    quant_max: int | None = None,
    eps: float | None = None,
    scale_dtype: torch.dtype = torch.float32,
    keepdim: bool = True,
) -> tuple[Tensor, Tensor]:
    """Returns (scale, zero_point), with one entry for each block of `x`.

    `block_size` has an entry for each axis, where -1 is the whole axis; None is the whole
    tensor. `keepdim=False` drops the axes that have one block. Float8 is always symmetric.
    """
    low, high = code_range(dtype, quant_min, quant_max, reduce_range=reduce_range)
    block = [] if block_size is None else _checked_block(x, block_size)
    symmetric = symmetric or dtype.is_floating_point
    with _own_errors():
        scale, zero_point = ops.choose_qparams(
            x, block, low, high, symmetric, _usable_eps(eps), scale_dtype
        )
    if not keepdim:
        return scale.squeeze(), zero_point.squeeze()
    for part in (scale, zero_point):
        setattr(part, _BLOCK, tuple(block))
    return scale, zero_point


def quantize_tensor(
    x: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int,
    *,
    dtype: torch.dtype = torch.uint8,
    block_size: Sequence[int] | None = None,
    reduce_range: bool = False,
    quant_min: int | None = None,
    quant_max: int | None = None,
) -> Tensor:
    """Returns the codes of `x`. Qparams not from `choose_qparams` may need `block_size`."""
    low, high = code_range(dtype, quant_min, quant_max, reduce_range=reduce_range)
    stored = _FOUR_BIT[dtype][0] if dtype in _FOUR_BIT else dtype
    scale, zero_point, block = _fit_qparams(x, scale, zero_point, block_size)
    if ((scale <= 0) | scale.isinf()).any():
        raise GraphQuantError("scale must be positive and finite; take it from choose_qparams")
    with _own_errors():
        codes: Tensor = ops.quantize(x, scale, zero_point, block, low, high, stored)
    return codes


def dequantize_tensor(
    codes: Tensor,
    scale: Tensor | float,
    zero_point: Tensor | int,
    *,
    block_size: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Returns (codes - zero_point) * scale in `dtype`: float32, or float64 if the scale is."""
    scale, zero_point, block = _fit_qparams(codes, scale, zero_point, block_size)
    dtype = dtype or torch.promote_types(scale.dtype, torch.float32)
    with _own_errors():
        values: Tensor = ops.dequantize(codes, scale, zero_point, block, dtype)
    return values
