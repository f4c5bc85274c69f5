"""The attention op, and the ops that feed it: growing a KV cache, and leaving padding out."""

import math

import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError, require
from graph_quant.ops.checks import FLOAT_DTYPES, check_float
from graph_quant.ops.spec import OpSpec
from graph_quant.ops.stock_ops import spelled_out_attention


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


def _sizes(x: Tensor, head_size: int) -> tuple[int, ...]:
    """Returns the batch size, the number of heads and the length."""
    return tuple(x.shape[:3]) if x.dim() == 4 else (x.shape[0], x.shape[2] // head_size, x.shape[1])


def _broadcasts(x: Tensor, shape: list[int]) -> bool:
    sizes = zip(reversed(x.shape), reversed(shape), strict=False)
    return all(size in (1, wanted) for size, wanted in sizes)


def _check_mask(mask: Tensor, shape: list[int]) -> None:
    require(
        mask.dtype in (torch.bool, *FLOAT_DTYPES),
        f"mask must have a boolean or floating-point dtype, not {mask.dtype}",
    )
    if not (1 <= mask.dim() <= 4 and mask.shape[-1] == shape[3] and _broadcasts(mask, shape)):
        raise GraphQuantError(
            f"mask {list(mask.shape)} must broadcast to {shape} and have its last size"
        )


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
        query, head_size = self.query, self.head_size
        require(self.cap >= 0, "cap must not be negative")
        require(head_size >= 1, f"head_size must be positive, not {head_size}")
        for name, x in (("query", query), ("key", self.key), ("value", self.value)):
            check_float(x.dtype, name)
            is_split = x.dim() == 4 and x.shape[1] > 0 and x.shape[3] == head_size
            is_joined = x.dim() == 3 and x.shape[2] > 0 and x.shape[2] % head_size == 0
            require(
                is_joined or (is_split and name != "query"),
                f"{name} must have shape [batch, length, heads * {head_size}]",
            )
        q, k, v = (_sizes(x, head_size) for x in (query, self.key, self.value))
        if k[0] != q[0] or v != k or q[1] % k[1]:
            raise GraphQuantError(
                f"key {list(self.key.shape)} and value {list(self.value.shape)} "
                f"do not fit query {list(query.shape)}"
            )
        scores_shape = [*q, k[2]]
        if self.real is not None:
            check_real(self.real)
            batch, length = self.real.shape
            scores_shape = [batch, q[1], length, length]
        if self.mask is not None:
            _check_mask(self.mask, scores_shape)
        if self.sinks is not None:
            check_float(self.sinks.dtype, "sinks")
            fits = self.sinks.dim() == 4 and _broadcasts(self.sinks, [*scores_shape[:3], 1])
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


def _differs_only_in_length(cache: Tensor, added: Tensor) -> bool:
    return cache.dim() == 4 and all(cache.size(axis) == added.size(axis) for axis in (0, 1, 3))


class Append(OpSpec, op="append"):
    """Adds positions to a (batch, heads, length, size) KV cache.

    The kernel returns a view of a larger buffer, which it grows in place.
    """

    reads_any_strides = True

    cache: Tensor
    added: Tensor

    def describe(self) -> Tensor:
        cache, added = self.cache, self.added
        check_float(added.dtype, "added")
        is_new = cache.shape == (0,)
        fits = added.dim() == 4 and (is_new or _differs_only_in_length(cache, added))
        require(fits and cache.dtype == added.dtype, "added does not fit the cache")
        batch, heads, length, size = added.shape
        return added.new_empty(batch, heads, length if is_new else length + cache.shape[2], size)

    def reference(self) -> Tensor:
        return torch.cat([self.cache, self.added], 2)
