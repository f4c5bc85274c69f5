"""Reference of float attention on (batch, length, heads * head_size) tensors."""

import math

import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError
from graph_quant.ops.checks import FLOAT_DTYPES, check_float, require


def describe_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    head_size: int,
    scale: float,
    causal: bool,
) -> Tensor:
    require(head_size >= 1, f"head_size must be positive, not {head_size}")
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_float(tensor.dtype, name)
        require(
            tensor.dim() == 3 and tensor.shape[2] > 0 and tensor.shape[2] % head_size == 0,
            f"{name} must have shape [batch, length, heads * {head_size}]",
        )
    if key.shape[0] != query.shape[0] or value.shape != key.shape or query.shape[2] % key.shape[2]:
        raise GraphQuantError(
            f"key {list(key.shape)} and value {list(value.shape)} "
            f"do not fit query {list(query.shape)}"
        )
    if mask is not None:
        require(
            mask.dtype in (torch.bool, *FLOAT_DTYPES),
            f"mask must have a boolean or floating-point dtype, not {mask.dtype}",
        )
        full = [query.shape[0], query.shape[2] // head_size, query.shape[1], key.shape[1]]
        sizes = zip(reversed(mask.shape), reversed(full), strict=False)
        if not (
            1 <= mask.dim() <= 4
            and mask.shape[-1] == full[3]
            and all(size in (1, wanted) for size, wanted in sizes)
        ):
            raise GraphQuantError(
                f"mask {list(mask.shape)} must broadcast to {full} and have its last size"
            )
    return query.new_empty(query.shape)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    head_size: int,
    scale: float,
    causal: bool,
) -> Tensor:
    q, k, v = (x.float().unflatten(2, (-1, head_size)).transpose(1, 2) for x in (query, key, value))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.transpose(2, 3) * scale
    if mask is not None:
        is_boolean = mask.dtype == torch.bool
        scores = scores.masked_fill(~mask, -math.inf) if is_boolean else scores + mask.float()
    if causal:
        future = scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    sees_nothing = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.softmax(-1).masked_fill(sees_nothing, 0)
    return (weights @ v).transpose(1, 2).flatten(2).to(query.dtype).contiguous()
