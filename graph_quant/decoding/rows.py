"""The tensors of one token's step, as columns of the program's values."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graph_quant.decoding.dependence import Dependence
from graph_quant.decoding.program import POSITIONS, TABLES, Input, Operand, ProgramWriter, Result
from graph_quant.decoding.refusal import Refusal, refuse_unless
from graph_quant.decoding.values import Cached, Constant, OfPosition, OfToken
from graph_quant.engine.arguments import map_leaves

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
