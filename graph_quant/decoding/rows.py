"""Writes a program for the `decode` op, in which one token's tensors are columns of rows."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from graph_quant._support.calls import map_leaves
from graph_quant.decoding.dependence import Cached, Constant, Dependence, OfPosition, OfToken
from graph_quant.decoding.histories import MIXES_POSITIONS, is_history
from graph_quant.decoding.positions import TableSource
from graph_quant.decoding.refusal import Refusal, refuse_unless
from graph_quant.program.program import Program, ProgramBuilder, Slot, Step, needed_steps

ATTENTION, READ_MEMORY, WRITE_MEMORY = "paged_attention", "read_memory", "write_memory"
# The program's first inputs. `_SCORED` lists the rows that need logits.
TOKENS, _POSITIONS, _SCORED, FIRST_KEYS = map(Slot, range(4))
# The tokens are the program's first value, and the only one that is not float32.
TOKEN_COLUMN = 0


class _ProgramWriter(ProgramBuilder):
    """The builder of a program whose values have the shape (rows, 1, columns).

    The columns of all the values are numbered consecutively. So one token's tensor can be described
    by a tensor of column numbers. A view, a slice or a concatenation then only rearranges those
    numbers, and costs no step until something reads it.
    """

    def __init__(self) -> None:
        super().__init__()
        for name in ("tokens", "positions", "scored", "first_keys"):
            self.add_input(name)
        self.held: list[Tensor] = []
        # The values that have columns, and the first column of each and of the next.
        self._values: list[Slot] = []
        self._starts = [0]

    def hold(self, constant: Tensor) -> Slot:
        self.held.append(constant)
        return self.add_weight(f"weight_{len(self.weights)}")

    def add(self, name: str, *operands: object) -> Slot:
        return self.call(name, *operands, has_effect=name in (ATTENTION, WRITE_MEMORY))

    def take_rows(self, x: Slot, indices: Slot) -> Slot:
        return self.add("index", x, 0, [indices], False)

    def columns_of(self, value: Slot, shape: torch.Size) -> Tensor:
        start = self._starts[-1]
        self._values.append(value)
        self._starts.append(start + shape.numel())
        return torch.arange(start, self._starts[-1], device="cpu").view(shape)

    def gathered(self, columns: Tensor) -> Slot:
        """Returns a value that has these columns, in their order."""
        flat = columns.flatten()
        first, last = int(flat[0]), int(flat[-1])
        owner = bisect.bisect_right(self._starts, first) - 1
        start, end = self._starts[owner : owner + 2]
        if last < end and bool((flat.diff() == 1).all()):
            if (first, last + 1) == (start, end):
                return self._values[owner]
            return self.add("slice", self._values[owner], 2, first - start, last + 1 - start)

        owners = torch.bucketize(flat.contiguous(), flat.new_tensor(self._starts), right=True) - 1
        parts, indices, width = [], flat.clone(), 0
        for owner in owners.unique().tolist():
            parts.append(self._values[owner])
            indices[owners == owner] += width - self._starts[owner]
            width += self._starts[owner + 1] - self._starts[owner]
        joined = parts[0] if len(parts) == 1 else self.add("cat", parts, 2)
        return self.add("index", joined, 2, [self.hold(indices)], False)

    def finish(self, logits: Slot) -> Program:
        """Returns the program. After its last store, it computes only the rows that need logits."""
        steps = needed_steps(self.steps, logits)
        count = max((index + 1 for index, step in enumerate(steps) if step.has_effect), default=0)
        self.steps, later_steps = list(steps[:count]), steps[count:]
        with_all_rows = {TOKENS, _POSITIONS, *(x for step in self.steps for x in step.results)}
        scored: dict[Slot, Slot] = {}

        def with_scored_rows(x: object) -> object:
            if not (isinstance(x, Slot) and x in with_all_rows):
                return x
            if x not in scored:
                scored[x] = self.take_rows(x, _SCORED)
            return scored[x]

        for step in later_steps:
            args = map_leaves(with_scored_rows, step.args)
            self.steps.append(replace(step, args=args))
        return self.build([with_scored_rows(logits)])


class Rows:
    """The columns of each of one token's tensors, and the program that computes them.

    A tensor's columns lie in memory as the tensor does. So its views share its columns, and see a
    write to it.
    """

    def __init__(self, dependence: Dependence) -> None:
        self.writer, self.dependence = _ProgramWriter(), dependence
        self._table_columns: dict[Slot, Tensor] = {}
        # The program's inputs after the first ones, by what fills each from the position.
        self.tables: dict[TableSource, Slot] = {}
        # Those that the step compares its token with.
        self.special_tokens: set[int] = set()

    def is_constant(self, x: Tensor) -> bool:
        return isinstance(self.dependence[x], Constant)

    def columns(self, x: Tensor) -> Tensor:
        value = self.dependence[x]
        if isinstance(value, OfToken):
            return value.columns
        refuse_unless(not isinstance(value, Cached), "no fused attention reads its cache")
        if not isinstance(value, OfPosition):
            raise Refusal("it mixes a token's values with others in a way that has no native step")
        if value.slot not in self._table_columns:
            rows = self.writer.take_rows(self.table(value.slot, is_bias=False), _POSITIONS)
            self._table_columns[value.slot] = self.writer.columns_of(rows, x.shape)
        return self._table_columns[value.slot]

    def table(self, source: Slot, *, is_bias: bool) -> Slot:
        """Returns the input that has a value of the position program, for every position."""
        entry = TableSource(source, is_bias)
        if entry not in self.tables:
            self.tables[entry] = self.writer.add_input(f"table_{len(self.tables) + 1}")
        self.dependence.has_tables = True
        return self.tables[entry]

    def define(self, x: Tensor, columns: Tensor) -> None:
        """Gives columns to a tensor that has memory of its own."""
        size = x.untyped_storage().nbytes() // x.element_size()
        own = columns.new_empty(size).as_strided(x.shape, x.stride(), x.storage_offset())
        self.dependence[x] = OfToken(own.copy_(columns))

    def define_view(self, x: Tensor, base: Tensor) -> None:
        view = self.columns(base).as_strided(x.shape, x.stride(), x.storage_offset())
        self.dependence[x] = OfToken(view)

    def overwrite(self, x: Tensor, columns: Tensor) -> None:
        refuse_unless(isinstance(self.dependence[x], OfToken), "it writes to a tensor in place")
        self.columns(x).copy_(columns.clone())

    def gathered(self, columns: Tensor) -> Slot:
        """Returns a value of shape (rows, 1, columns) that has these columns."""
        refuse_unless(columns.numel(), "it computes with an empty tensor")
        refuse_unless(int(columns.min()) != TOKEN_COLUMN, "it computes with the tokens' numbers")
        refuse_unless(not is_history(columns), MIXES_POSITIONS)
        return self.writer.gathered(columns)

    def is_token(self, x: Tensor) -> bool:
        return self.columns(x).flatten().tolist() == [TOKEN_COLUMN]

    def step(self, shape: Sequence[int], name: str, *operands: object) -> Tensor:
        """Adds a step that gives (rows, 1, columns), and returns those columns in that shape."""
        return self.writer.columns_of(self.writer.add(name, *operands), torch.Size(shape))

    def held(self, x: Tensor, form: Tensor | None = None) -> Slot:
        """Makes a constant, or the given `form` of it, a weight. Floats become float32."""
        form = x if form is None else form
        form = form.float() if form.is_floating_point() else form
        return self.writer.hold(self.dependence.kept(x, form))

    def in_stretches(self, columns: Tensor) -> Slot:
        """Returns a value of shape (rows, stretches, last axis) that has these columns."""
        width, flat = columns.shape[-1], self.gathered(columns)
        stretches = columns.numel() // width
        return flat if stretches == 1 else self.writer.add("reshape", flat, [-1, stretches, width])

    def operand(self, x: object) -> object:
        """Returns what stands for an argument of an op that works along the last axis."""
        if isinstance(x, torch.dtype):
            return torch.float32 if x.is_floating_point else x
        if not isinstance(x, Tensor):
            return x
        return self.held(x) if self.is_constant(x) else self.in_stretches(self.columns(x))

    def op(self, name: str, operands: list[object], shapes: Sequence[torch.Size]) -> list[Tensor]:
        """Adds one of our ops, and returns the columns of its results."""
        args = tuple(map_leaves(self.operand, operands))
        results = tuple(self.writer.new_slot() for _ in shapes)
        self.writer.steps.append(Step(name, args, results=results))
        found = []
        for value, shape in zip(results, shapes, strict=True):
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
    """Shrinks each axis along which a tensor only repeats itself to length one.

    Models expand a value for each head to that of a whole state.
    """
    x = x.reshape((1,) * (rank - x.dim()) + tuple(x.shape))
    for axis in range(rank):
        first = x.narrow(axis, 0, 1)
        if x.shape[axis] > 1 and torch.equal(x, first.expand_as(x)):
            x = first
    return x


class Arithmetic:
    """Steps that compute with columns as torch's ops of the same names do with tensors."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._add = rows, rows.writer.add

    def term(self, x: Tensor | float) -> Term:
        if not isinstance(x, Tensor):
            return float(x)
        return Fixed(x) if self._rows.is_constant(x) else self._rows.columns(x)

    def unary(self, name: str, x: Tensor, *operands: object) -> Tensor:
        own = _without_repeats(x, x.dim())
        return self._rows.step(own.shape, name, self._rows.gathered(own), *operands).expand(x.shape)

    def reciprocal(self, x: Tensor) -> Tensor:
        return self._rows.step(x.shape, "div", 1.0, self._rows.gathered(x))

    def is_zero(self, x: Tensor) -> Tensor:
        return self._as_columns(x.shape, self._add("eq", self._rows.gathered(x), 0.0))

    def compare_token(self, name: str, token: int, shape: Sequence[int]) -> Tensor:
        self._rows.special_tokens.add(token)
        return self._as_columns(shape, self._add(name, TOKENS, token))

    def rows_of(self, table: Tensor, indices: Tensor) -> Tensor:
        """Looks rows up in a constant matrix."""
        picks = self._add("to", self._in_shape(indices), torch.int64)
        found = self._rows.writer.take_rows(self._rows.held(table), picks)
        return self._as_columns((*indices.shape, table.shape[1]), found)

    def softplus(self, x: Tensor) -> Tensor:
        values = self._rows.gathered(x)
        smooth = self._add("log1p", self._add("exp", values))
        return self._rows.step(x.shape, "where", self._add("gt", values, 20.0), values, smooth)

    def _as_columns(self, shape: Sequence[int], value: Slot) -> Tensor:
        """Returns the columns of a value that has any shape after its rows, and any dtype."""
        floats = self._add("to", value, torch.float32)
        return self._rows.step(shape, "reshape", floats, [-1, 1, math.prod(shape)])

    def _in_shape(self, x: Tensor, *sizes: int) -> Slot:
        return self._add("reshape", self._rows.gathered(x), [-1, *sizes])

    def _along_the_last_axis(self, x: Tensor) -> Slot:
        return self._in_shape(x, x.numel() // x.shape[-1], x.shape[-1])

    def binary(self, name: str, left: Tensor | Fixed, right: Term) -> Tensor:
        """Adds an element-wise step that broadcasts. At least one term must hold columns."""
        terms = [x for x in (left, right) if not isinstance(x, float)]
        tensors = [x.values if isinstance(x, Fixed) else x for x in terms]
        whole = torch.broadcast_tensors(*tensors)[0].shape
        compact = [_without_repeats(x, len(whole)) for x in tensors]
        shape = torch.broadcast_tensors(*compact)[0].shape
        is_flat = all(x.shape == shape or x.numel() == 1 for x in compact)
        axes = [axis for axis, size in enumerate(shape) if size > 1]

        def as_operand(term: Tensor | Fixed, own: Tensor) -> Slot:
            sizes = [-1] if is_flat else [own.shape[axis] for axis in axes]
            if isinstance(term, Fixed):
                return self._rows.held(term.values, own.reshape(sizes).float())
            flat = self._rows.gathered(own)
            return flat if is_flat else self._add("reshape", flat, [-1, *sizes])

        scalars = [right] if isinstance(right, float) else []
        result = self._add(name, *map(as_operand, terms, compact), *scalars)
        if not is_flat:
            result = self._add("reshape", result, [-1, 1, shape.numel()])
        return self._rows.writer.columns_of(result, shape).expand(whole)

    def reduce(self, name: str, x: Tensor, axis: int) -> Tensor:
        """Reduces along an axis, and keeps that axis with length one."""
        axis %= x.dim()
        if x.shape[axis] == 1:
            return x
        shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
        values = self._in_shape(x, outer, x.shape[axis], inner)
        return self._as_columns(shape, self._add(name, values, [2], False))

    def fill(self, x: Tensor, mask: Tensor | None, value: float) -> Tensor:
        values = self._rows.gathered(x)
        if mask is None:
            return self._rows.step(x.shape, "full_like", values, float(value))
        flags = self._add("to", self._rows.gathered(mask.expand(x.shape)), torch.bool)
        return self._rows.step(x.shape, "where", flags, float(value), values)

    def top_indices(self, x: Tensor, k: int) -> Tensor:
        indices = self._add("top_indices", self._along_the_last_axis(x), k, 2, True)
        return self._as_columns((*x.shape[:-1], k), indices)

    def pick(self, x: Tensor, indices: Tensor) -> Tensor:
        picks = self._add("to", self._along_the_last_axis(indices), torch.int64)
        picked = self._add("gather", self._along_the_last_axis(x), 2, picks)
        return self._as_columns(indices.shape, picked)

    def mark(self, indices: Tensor, count: int) -> Tensor:
        """Returns ones at those indices of a last axis of `count` values, and zeros elsewhere."""
        picks = self._add("unsqueeze", self._along_the_last_axis(indices), 3)
        places = self._rows.writer.hold(torch.arange(count, dtype=torch.float32, device="cpu"))
        is_marked = self._add("amax", self._add("eq", picks, places), [2], False)
        return self._as_columns((*indices.shape[:-1], count), is_marked)
