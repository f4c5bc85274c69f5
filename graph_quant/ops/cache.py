"""Reference of growing a (batch, heads, length, size) key-value cache."""

import torch
from torch import Tensor

from graph_quant.ops.checks import check_float, require


def describe_append(cache: Tensor, added: Tensor) -> Tensor:
    check_float(added.dtype, "added")
    is_new = cache.shape == (0,)
    require(
        added.dim() == 4
        and cache.dtype == added.dtype
        and (
            is_new or (cache.dim() == 4 and all(cache.size(i) == added.size(i) for i in (0, 1, 3)))
        ),
        "added does not fit the cache",
    )
    batch, heads, length, size = added.shape
    return added.new_empty(batch, heads, length if is_new else length + cache.shape[2], size)


def append(cache: Tensor, added: Tensor) -> Tensor:
    """The kernel gives the same values as a view of a larger buffer, which it grows in place."""
    return torch.cat([cache, added], 2)
