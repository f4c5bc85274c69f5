"""Tells when a tensor that others were computed from has been written to."""

from collections.abc import Hashable, Iterable

import numpy as np
import torch
from torch import Tensor

from graph_quant._support.tensors import identity, span_of


class Copies:
    """It compares bytes, since a write through `data` or NumPy leaves no other trace."""

    def __init__(self) -> None:
        self._origins: dict[Hashable, Tensor] = {}
        self._taken: tuple[list[Tensor], Tensor] | None = None

    def add(self, origins: Iterable[Tensor]) -> None:
        self._origins |= {identity(x): x for x in origins if x.numel()}

    def take(self) -> None:
        """Of those that have been added. One comparison of all their bytes is the quickest."""
        views = [*map(bytes_of, self._origins.values())]
        self._taken = (views, torch.cat(views)) if views else None

    def are_unchanged(self) -> bool:
        if self._taken is None:
            return True
        views, copy = self._taken
        return bool(np.array_equal(torch.cat(views).numpy(), copy.numpy()))


def bytes_of(x: Tensor) -> Tensor:
    """From its first value to its last."""
    count = len(span_of(x)) // x.element_size()
    return x.detach().as_strided((count,), (1,)).view(torch.uint8)
