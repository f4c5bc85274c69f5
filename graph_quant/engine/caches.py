"""Keeps a cache that grew in place apart from the shorter one, if the caller still holds that.

Only after the model's call has returned can we tell whether anyone does.
"""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from graph_quant._support.compat import torch_ops
from graph_quant._support.tensors import storage_of

# The `append` kernel keeps so many at the start of a buffer.
_HEADER_BYTES = 64
_thread = threading.local()


@dataclass
class _Growth:
    # What the graph returned of the longer cache.
    views: list[Tensor]
    # Of the shorter cache, which is not held here, so that it can be freed.
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    def is_shared(self) -> bool:
        return torch_ops.has_other_views(self.views)

    def separate(self) -> None:
        """Moves the longer cache to a buffer of its own, and erases its new positions here."""
        buffer = self.views[0].untyped_storage()
        batch, heads, length, size = self.shape
        start = self.offset + length * size
        spare = (self.strides[1] + _HEADER_BYTES // self.dtype.itemsize - start) // size
        later_positions = torch.empty(0, dtype=self.dtype, device="cpu")
        later_positions.set_(buffer, start, (batch, heads, spare, size), self.strides)
        copy = buffer.clone()
        later_positions.zero_()
        for view in self.views:
            view.set_(copy, view.storage_offset(), view.shape, view.stride())


def note_growth(shorter: Tensor, results: list[Tensor]) -> None:
    """A graph calls this for each cache that it has appended to. A result may have been copied."""
    if views := [x for x in results if storage_of(x) == storage_of(shorter)]:
        shape, offset = tuple(shorter.shape), int(shorter.storage_offset())
        _thread.growths.append(_Growth(views, shape, shorter.stride(), offset, shorter.dtype))


@contextlib.contextmanager
def separating_caches() -> Iterator[None]:
    """Goes around a whole call of the model."""
    growths: list[_Growth] = []
    _thread.growths = growths
    try:
        yield
        for growth in filter(_Growth.is_shared, growths):
            growth.separate()
    finally:
        del _thread.growths
