"""Keeps a cache that grew in place apart from the shorter one, if the caller still holds that.

Only after the model's call has returned can we tell whether anyone does.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from graph_quant._support.compat import torch_ops

# The `append` kernel keeps so many at the start of a buffer.
_HEADER_BYTES = 64
_thread = threading.local()


class _Growth(NamedTuple):
    # What the graph returned of the longer cache: views of it, or copies.
    results: list[Tensor]
    # Of the shorter cache, which is not held here, so that it can be freed.
    address: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    def views(self) -> list[Tensor]:
        """The results that lie in the shorter cache's buffer."""
        buffers = ((x, x.untyped_storage()) for x in self.results)
        return [x for x, one in buffers if 0 <= self.address - one.data_ptr() < one.nbytes()]

    def separate(self, views: list[Tensor]) -> None:
        """Moves the longer cache to a buffer of its own, and erases its new positions here."""
        buffer, item_bytes = views[0].untyped_storage(), self.dtype.itemsize
        batch, heads, length, size = self.shape
        start = (self.address - buffer.data_ptr()) // item_bytes + length * size
        spare = (self.strides[1] + _HEADER_BYTES // item_bytes - start) // size
        later_positions = torch.empty(0, dtype=self.dtype, device="cpu")
        later_positions.set_(buffer, start, (batch, heads, spare, size), self.strides)
        copy = buffer.clone()
        later_positions.zero_()
        for view in views:
            view.set_(copy, view.storage_offset(), view.shape, view.stride())


def note_growth(shorter: Tensor, results: list[Tensor]) -> None:
    """A graph calls this for each cache that it has appended to, at each token."""
    growth = _Growth(results, shorter.data_ptr(), shorter.shape, shorter.stride(), shorter.dtype)
    _thread.growths.append(growth)


@contextlib.contextmanager
def separating_caches() -> Iterator[None]:
    """Goes around a whole call of the model."""
    growths: list[_Growth] = []
    _thread.growths = growths
    try:
        yield
        for growth in growths:
            may_be_shared = len(growth.results) != 1 or torch_ops.has_other_views(growth.results)
            if may_be_shared and (views := growth.views()) and torch_ops.has_other_views(views):
                growth.separate(views)
    finally:
        del _thread.growths
