"""The tensors of one token's step, as columns of the program's values."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graph_quant.decoding.dependence import Cached, Constant, Dependence, OfPosition, OfToken
from graph_quant.decoding.program import POSITIONS, TABLES, Input, Operand, ProgramWriter, Result
from graph_quant.decoding.refusal import Refusal, refuse_unless
from graph_quant.engine.layouts import map_leaves

# The tokens themselves are the program's first value, and the only one that is not float32.
TOKEN_COLUMN = 0


class Rows:
    """A tensor's columns lie in memory as the tensor does. So its views share its columns, and
    see a write to it."""

    def __init__(self, dependence: Dependence) -> None:
        self.writer, self.dependence = ProgramWriter(), dependence
        self._table_columns: dict[int, Tensor] = {}

    def is_constant(self, x: Tensor) -> bool:
        return isinstance(self.dependence[x], Constant)

    def columns(self, x: Tensor) -> Tensor:
        value, recipe = self.dependence[x], self.dependence.recipe
        if isinstance(value, OfToken):
            return value.columns
        refuse_unless(not isinstance(value, Cached), "no fused attention reads its cache")
        if not isinstance(value, OfPosition):
            raise Refusal("it mixes a token's values with others in a way that has no native step")
        if value.slot not in self._table_columns:
            rows = self.writer.add("take_rows", Input(TABLES, len(recipe.rows)), POSITIONS)
            self._table_columns[value.slot] = self.writer.columns_of(rows, x.shape)
            recipe.rows.append(value.slot)
        return self._table_columns[value.slot]

    def define(self, x: Tensor, columns: Tensor) -> None:
        """For a tensor with memory of its own."""
        size = x.untyped_storage().nbytes() // x.element_size()
        own = columns.new_empty(size).as_strided(x.shape, x.stride(), x.storage_offset())
        self.dependence[x] = OfToken(own.copy_(columns))

    def define_view(self, x: Tensor, base: Tensor) -> None:
        view = self.columns(base).as_strided(x.shape, x.stride(), x.storage_offset())
        self.dependence[x] = OfToken(view)

    def overwrite(self, x: Tensor, columns: Tensor) -> None:
        refuse_unless(isinstance(self.dependence[x], OfToken), "it writes to a tensor in place")
        self.columns(x).copy_(columns.clone())

    def gathered(self, columns: Tensor) -> Operand:
        """As (rows, 1, columns)."""
        refuse_unless(columns.numel(), "it computes with an empty tensor")
        refuse_unless(int(columns.min()) != TOKEN_COLUMN, "it computes with the tokens' numbers")
        return self.writer.gathered(columns)

    def step(self, shape: Sequence[int], name: str, *operands: object) -> Tensor:
        """Adds a step that gives (rows, 1, columns), and returns those columns in that shape."""
        return self.writer.columns_of(self.writer.add(name, *operands), torch.Size(shape))

    def held(self, x: Tensor, form: Tensor | None = None) -> Input:
        """A constant, in float32 if it is a float. `form` is what the step needs in its place."""
        form = x if form is None else form
        form = form.float() if form.is_floating_point() else form
        return self.writer.hold(self.dependence.kept(x, form))

    def in_stretches(self, columns: Tensor) -> Operand:
        """As (rows, stretches, last axis)."""
        width, flat = columns.shape[-1], self.gathered(columns)
        stretches = columns.numel() // width
        return flat if stretches == 1 else self.writer.add("reshape", flat, [-1, stretches, width])

    def operand(self, x: object) -> object:
        """For an op that works along the last axis."""
        if isinstance(x, torch.dtype):
            return torch.float32 if x.is_floating_point else x
        if not isinstance(x, Tensor):
            return x
        return self.held(x) if self.is_constant(x) else self.in_stretches(self.columns(x))

    def op(self, name: str, operands: list[object], shapes: Sequence[torch.Size]) -> list[Tensor]:
        """Adds one of our ops, and returns the columns of its results."""
        first = self.writer.add(name, *map_leaves(self.operand, operands), result_count=len(shapes))
        found = []
        for item, shape in enumerate(shapes):
            value = Result(first.step, item)
            if shape.numel() > shape[-1]:
                value = self.writer.add("reshape", value, [-1, 1, shape.numel()])
            found.append(self.writer.columns_of(value, shape))
        return found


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
