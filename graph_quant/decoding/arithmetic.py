"""Arithmetic on columns, from which the lowering of ATen's ops is built."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from graph_quant.decoding.program import Operand
from graph_quant.decoding.rows import Rows


class Fixed(NamedTuple):
    """One of the model's tensors, or one that was computed from those."""

    values: Tensor


# A Tensor holds columns.
Term = Tensor | Fixed | float


def _without_repeats(x: Tensor, rank: int) -> Tensor:
    """It broadcasts back. Models expand a value for each head to that of a whole state."""
    x = x.reshape((1,) * (rank - x.dim()) + tuple(x.shape))
    for axis in range(rank):
        first = x.narrow(axis, 0, 1)
        if x.shape[axis] > 1 and torch.equal(x, first.expand_as(x)):
            x = first
    return x


class Arithmetic:
    def __init__(self, rows: Rows) -> None:
        self._rows, self._add = rows, rows.writer.add

    def term(self, x: Tensor | float) -> Term:
        if not isinstance(x, Tensor):
            return float(x)
        return Fixed(x) if self._rows.is_constant(x) else self._rows.columns(x)

    def unary(self, step: str, x: Tensor, name: str) -> Tensor:
        own = _without_repeats(x, x.dim())
        return self._rows.step(own.shape, step, self._rows.gathered(own), name).expand(x.shape)

    def binary(self, name: str, left: Tensor | Fixed, right: Term) -> Tensor:
        """At least one of them holds columns."""
        terms = [x for x in (left, right) if not isinstance(x, float)]
        tensors = [x.values if isinstance(x, Fixed) else x for x in terms]
        whole = torch.broadcast_tensors(*tensors)[0].shape
        compact = [_without_repeats(x, len(whole)) for x in tensors]
        shape = torch.broadcast_tensors(*compact)[0].shape
        is_flat = all(x.shape == shape or x.numel() == 1 for x in compact)
        axes = [axis for axis, size in enumerate(shape) if size > 1]

        def as_operand(term: Tensor | Fixed, own: Tensor) -> Operand:
            sizes = [-1] if is_flat else [own.shape[axis] for axis in axes]
            if isinstance(term, Fixed):
                return self._rows.held(term.values, own.reshape(sizes).float())
            flat = self._rows.gathered(own)
            return flat if is_flat else self._add("reshape", flat, [-1, *sizes])

        operands = [*map(as_operand, terms, compact), *([right] if len(terms) == 1 else [])]
        result = self._add(name, *operands)
        if not is_flat:
            result = self._add("reshape", result, [-1, 1, shape.numel()])
        return self._rows.writer.columns_of(result, shape).expand(whole)

    def reduce(self, name: str, x: Tensor, axis: int) -> Tensor:
        """It keeps the axis."""
        axis %= x.dim()
        shape, inner = (*x.shape[:axis], 1, *x.shape[axis + 1 :]), math.prod(x.shape[axis + 1 :])
        if x.shape[axis] == 1:
            return x
        return self._rows.step(shape, "reduce", self._rows.gathered(x), x.shape[axis], inner, name)

    def softmax(self, x: Tensor, axis: int) -> Tensor:
        shifted = self.binary("sub", x, self.reduce("max", x, axis))
        powers = self.unary("apply", shifted, "exp")
        return self.binary("div", powers, self.reduce("sum", powers, axis))

    def fill(self, x: Tensor, mask: Tensor | None, value: float) -> Tensor:
        flags = None if mask is None else self._rows.gathered(mask.expand(x.shape))
        return self._rows.step(x.shape, "fill", self._rows.gathered(x), flags, float(value))

    def top_k(self, x: Tensor, k: int) -> Tensor:
        """The indices along the last axis."""
        return self._rows.step((*x.shape[:-1], k), "top_k", self._rows.gathered(x), x.shape[-1], k)

    def pick(self, x: Tensor, indices: Tensor) -> Tensor:
        values, places = map(self._rows.gathered, (x, indices))
        return self._rows.step(indices.shape, "pick", values, x.shape[-1], places)

    def mark(self, indices: Tensor, count: int) -> Tensor:
        """Ones at those places of a last axis of `count` values."""
        shape, k = (*indices.shape[:-1], count), indices.shape[-1]
        return self._rows.step(shape, "mark", self._rows.gathered(indices), k, count)
