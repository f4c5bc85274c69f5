"""The attention op."""

import math

import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError, require
from graph_quant.ops.checks import FLOAT_DTYPES, check_float
from graph_quant.ops.padding import check_real, pack_rows, spanned, unpack_rows
from graph_quant.ops.spec import OpSpec
from graph_quant.ops.stock_ops import spelled_out_attention


def _sizes(x: Tensor, head_size: int) -> tuple[int, ...]:
    """Returns the batch size, the number of heads and the length."""
    return tuple(x.shape[:3]) if x.dim() == 4 else (x.shape[0], x.shape[2] // head_size, x.shape[1])


class Attention(OpSpec, op="attention"):
    """Float attention on (batch, length, heads * head_size) tensors.

    Keys and values may also be (batch, heads, length, head_size), as a cache holds them. `bfloat16`
    and `integers` allow a kernel to round the products' operands, which the reference does not.
    With a `cap`, a score is `cap * tanh(score / cap)` before the mask. `sinks` has the scores of
    one more key, whose value is zero.
    """

    reads_any_strides = True
    follows_autocast = True

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    head_size: int
    scale: float
    causal: bool
    bfloat16: bool
    real: Tensor | None
    integers: bool
    cap: float
    sinks: Tensor | None

    def describe(self) -> Tensor:
        query, mask, head_size, real, sinks = (
            self.query,
            self.mask,
            self.head_size,
            self.real,
            self.sinks,
        )
        require(self.cap >= 0, "cap must not be negative")
        require(head_size >= 1, f"head_size must be positive, not {head_size}")
        for name, x in (("query", query), ("key", self.key), ("value", self.value)):
            check_float(x.dtype, name)
            has_heads = (
                name != "query" and x.dim() == 4 and x.shape[1] > 0 and x.shape[3] == head_size
            )
            require(
                has_heads or (x.dim() == 3 and x.shape[2] > 0 and x.shape[2] % head_size == 0),
                f"{name} must have shape [batch, length, heads * {head_size}]",
            )
        q, k, v = (_sizes(x, head_size) for x in (query, self.key, self.value))
        if k[0] != q[0] or v != k or q[1] % k[1]:
            raise GraphQuantError(
                f"key {list(self.key.shape)} and value {list(self.value.shape)} "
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
                size in (1, wanted)
                for size, wanted in zip(sinks.shape, [*full[:3], 1], strict=True)
            )
            require(fits, "sinks must have four axes, and broadcast to [batch, heads, length, 1]")
        return query.new_empty(query.shape)

    def reference(self) -> Tensor:
        sequences, mask, real = [self.query, self.key, self.value], self.mask, self.real
        if real is not None:
            sequences = [unpack_rows(x, real) for x in sequences]
            mask = _within(spanned(real)[:, None, None], mask)
        query, key, value = sequences
        if self.causal:
            past = query.new_ones(query.shape[1], key.shape[-2], dtype=torch.bool).tril()
            mask = _within(past, mask)
        settings = self.head_size, self.scale, self.cap, self.sinks
        y = spelled_out_attention(query, key, value, mask, *settings)
        return y if real is None else pack_rows(y, real)


def _within(seen: Tensor, mask: Tensor | None) -> Tensor:
    """Returns a mask that also hides the keys which are not `seen`."""
    if mask is None:
        return seen
    return mask & seen if mask.dtype == torch.bool else mask.where(seen, -math.inf)
