"""Writes a program for the `decode` op, in which every value has a row for each token."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from graph_quant.engine.layouts import leaves_of, map_leaves
from graph_quant.ops.run import Slot, step_text

ATTENTION, READ_MEMORY, WRITE_MEMORY = "paged_attention", "read_memory", "write_memory"


@dataclass(frozen=True)
class Input:
    """One of a group of the program's inputs."""

    group: str
    index: int = 0


@dataclass(frozen=True)
class Result:
    step: int
    item: int = 0


Operand = Input | Result
TOKENS, POSITIONS, SCORED = Input("tokens"), Input("positions"), Input("scored")
FIRST_KEYS = Input("first_keys")
TABLES, BIASES, HELD = "tables", "biases", "held"


class _Step(NamedTuple):
    name: str
    operands: Sequence[object]
    result_count: int


class ProgramWriter:
    """Values are (rows, 1, columns), and the columns of all of them are numbered in one sequence.

    So one token's tensor can be described by a tensor of column numbers. A view, a slice or a
    concatenation then only rearranges those numbers, and costs no step until something reads it.
    """

    def __init__(self) -> None:
        self.held: list[Tensor] = []
        self._steps: list[_Step] = []
        # The values that have columns, and the first column of each and of the next.
        self._values: list[Operand] = []
        self._starts = [0]
        self._last_for_all_rows = -1

    def hold(self, constant: Tensor) -> Input:
        self.held.append(constant)
        return Input(HELD, len(self.held) - 1)

    def add(self, name: str, *operands: object, result_count: int = 1) -> Result:
        if name in (ATTENTION, WRITE_MEMORY):
            self._last_for_all_rows = len(self._steps)
        self._steps.append(_Step(name, operands, result_count))
        return Result(len(self._steps) - 1)

    def columns_of(self, value: Operand, shape: torch.Size) -> Tensor:
        start = self._starts[-1]
        self._values.append(value)
        self._starts.append(start + shape.numel())
        return torch.arange(start, self._starts[-1], device="cpu").view(shape)

    def gathered(self, columns: Tensor) -> Operand:
        """A value that has these columns, in their order."""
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
        return self.add("take_columns", joined, self.hold(indices))

    def _needed_steps(self, logits: Operand) -> list[int]:
        steps = enumerate(self._steps)
        storing = [index for index, step in steps if step.name in (ATTENTION, WRITE_MEMORY)]
        needed = {*storing, *([logits.step] if isinstance(logits, Result) else [])}
        for index in reversed(range(len(self._steps))):
            if index in needed:
                operands = leaves_of([*self._steps[index].operands])
                needed.update(x.step for x in operands if isinstance(x, Result))
        return sorted(needed)

    def text(self, logits: Operand, table_count: int, bias_count: int) -> str:
        """After the last step that stores anything, it computes only the rows that need logits."""
        counts = {x.group: 1 for x in (TOKENS, POSITIONS, SCORED, FIRST_KEYS)}
        counts |= {TABLES: table_count, BIASES: bias_count, HELD: len(self.held)}
        inputs = [Input(group, index) for group, count in counts.items() for index in range(count)]
        slots: dict[object, Slot] = {x: Slot(index) for index, x in enumerate(inputs)}
        lines = [step_text(len(inputs), "inputs")]

        def write(name: str, operands: object, results: Sequence[object]) -> None:
            lines.append(step_text(len(results), name, operands))  # type: ignore[arg-type]
            for result in results:
                slots[result] = Slot(len(slots))

        def with_all_rows(x: object) -> object:
            return slots[x] if isinstance(x, Operand) else x

        def with_scored_rows(x: object) -> object:
            has_all_rows = x.step <= self._last_for_all_rows if isinstance(x, Result) else False
            if not (has_all_rows or x in (TOKENS, POSITIONS)):
                return with_all_rows(x)
            if (x, SCORED) not in slots:
                write("take_rows", [slots[x], slots[SCORED]], [(x, SCORED)])
            return slots[x, SCORED]

        for index in self._needed_steps(logits):
            step = self._steps[index]
            as_slot = with_all_rows if index <= self._last_for_all_rows else with_scored_rows
            results = [Result(index, item) for item in range(step.result_count)]
            write(step.name, map_leaves(as_slot, step.operands), results)
        write("return", [with_scored_rows(logits)], [])
        return "".join(lines)
