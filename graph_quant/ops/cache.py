"""The op that grows a KV cache."""

import torch
from torch import Tensor

from graph_quant._support.errors import require
from graph_quant.ops.checks import check_float
from graph_quant.ops.spec import OpSpec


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
