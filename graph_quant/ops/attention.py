"""Reference of float attention on (batch, length, heads * head_size) tensors.

Keys and values may also be (batch, heads, length, head_size), as a cache holds them.
"""

import math

import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError
from graph_quant.ops.checks import FLOAT_DTYPES, check_float, require
from graph_quant.ops.padding import check_real, pack_rows, spanned, unpack_rows
from graph_quant.ops.stock_ops import spelled_out_attention


def _sizes(x: Tensor, head_size: int) -> tuple[int, ...]:
    """The batch, the heads and the length."""
    return tuple(x.shape[:3]) if x.dim() == 4 else (x.shape[0], x.shape[2] // head_size, x.shape[1])


def describe_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    head_size: int,
    scale: float,
    causal: bool,
    bfloat16: bool,
    real: Tensor | None,
    integers: bool,
    cap: float,
    sinks: Tensor | None,
) -> Tensor:
    require(cap >= 0, "cap must not be negative")
    require(head_size >= 1, f"head_size must be positive, not {head_size}")
    for name, x in (("query", query), ("key", key), ("value", value)):
        check_float(x.dtype, name)
        has_heads = name != "query" and x.dim() == 4 and x.shape[1] > 0 and x.shape[3] == head_size
        require(
            has_heads or (x.dim() == 3 and x.shape[2] > 0 and x.shape[2] % head_size == 0),
            f"{name} must have shape [batch, length, heads * {head_size}]",
        )
    q, k, v = (_sizes(x, head_size) for x in (query, key, value))
    if k[0] != q[0] or v != k or q[1] % k[1]:
        raise GraphQuantError(
            f"key {list(key.shape)} and value {list(value.shape)} "
            f"do not fit query {list(query.shape)}"
        )
    full = [*q, k[2]]
    if real is not None:
        check_real(real)
        full = [real.shape[0], q[1], real.shape[1], real.shape[1]]
    if mask is not None:
        require(
            mask.dtype in (torch.bool, *FLOAT_DTYPES),
            f"mask must have a boolean or floating-point dtype, not {mask.dtype}",
        )
        sizes = zip(reversed(mask.shape), reversed(full), strict=False)
        if not (
            1 <= mask.dim() <= 4
            and mask.shape[-1] == full[3]
            and all(size in (1, wanted) for size, wanted in sizes)
        ):
            raise GraphQuantError(
                f"mask {list(mask.shape)} must broadcast to {full} and have its last size"
            )
    if sinks is not None:
        check_float(sinks.dtype, "sinks")
        fits = sinks.dim() == 4 and all(
            size in (1, wanted) for size, wanted in zip(sinks.shape, [*full[:3], 1], strict=True)
        )
        require(fits, "sinks must have four axes, and broadcast to [batch, heads, length, 1]")
    return query.new_empty(query.shape)


def _within(seen: Tensor, mask: Tensor) -> Tensor:
    return mask & seen if mask.dtype == torch.bool else mask.where(seen, -math.inf)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    head_size: int,
    scale: float,
    causal: bool,
    bfloat16: bool,
    real: Tensor | None,
    integers: bool,
    cap: float,
    sinks: Tensor | None,
) -> Tensor:
    """`bfloat16` and `integers` allow a kernel to round the products' operands. This does not.

    With a `cap`, a score is `cap * tanh(score / cap)` before the mask. `sinks` has the scores of
    one more key, whose value is zero.
    """
    if real is not None:
        query, key, value = (unpack_rows(x, real) for x in (query, key, value))
        inside = spanned(real)[:, None, None]
        inside = inside if mask is None else _within(inside, mask)
        settings = head_size, scale, causal, False, None, False, cap, sinks
        return pack_rows(attention(query, key, value, inside, *settings), real)
    if causal:
        past = query.new_ones(query.shape[1], key.shape[-2], dtype=torch.bool).tril()
        mask = past if mask is None else _within(past, mask)
    return spelled_out_attention(query, key, value, mask, head_size, scale, cap, sinks)
