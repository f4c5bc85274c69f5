"""The input sizes to export at, and the conditions on them under which an export holds."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Node

from graph_quant._support.compat import torch_shapes
from graph_quant._support.tensors import axis_order, in_order
from graph_quant.capture.export import Exported
from graph_quant.program.size_rules import OPERATIONS, Rule

if TYPE_CHECKING:
    # Slow to import, and a saved model needs none of it.
    import sympy

# An axis of the inputs: (the tensor's index, its axis).
Axis = tuple[int, int]
_MOST_COMBINED_AXES = 6
# Torch's names of operations, where a rule's differ.
_NAMES = {
    "int_truediv": "truediv",
    "python_mod": "mod",
    "pow_by_natural": "pow",
    "to_dtype": "to_float",
    "trunc_to_int": "trunc",
    "floor_to_int": "floor",
    "ceil_to_int": "ceil",
}


def resized(tensors: Sequence[Tensor], sizes: Mapping[Axis, int]) -> list[Tensor]:
    """Returns dense copies, cut short or lengthened by repeating the end to keep an order."""
    result = list(tensors)
    for (index, axis), size in sizes.items():
        tensor = result[index]
        if tensor.shape[axis] == 0:
            shape = (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
            result[index] = tensor.new_zeros(shape)
        else:
            indices = torch.arange(size).clamp(max=tensor.shape[axis] - 1)
            result[index] = tensor.index_select(axis, indices)
    return [in_order(new, axis_order(old)) for new, old in zip(result, tensors, strict=True)]


def widened(tensors: Sequence[Tensor], groups: Iterable[Sequence[Axis]]) -> list[Tensor]:
    """Returns copies with those axes grown to 2, since export fixes a size of 0 or 1."""
    return resized(tensors, {axis: 2 for group in groups for axis in group})


def growable_groups(
    tensors: Sequence[Tensor], runs: Callable[[list[Tensor]], bool]
) -> list[tuple[Axis, ...]]:
    """Returns the axes of size 0 or 1 that may grow, grouped by which must grow together."""
    small = [
        (index, axis)
        for index, tensor in enumerate(tensors)
        for axis, size in enumerate(tensor.shape)
        if size < 2
    ]
    groups: list[tuple[Axis, ...]] = []

    def try_groups(candidates: Iterable[tuple[Axis, ...]]) -> None:
        for group in candidates:
            if all(axis in small for axis in group) and runs(widened(tensors, [*groups, group])):
                groups.append(group)
                small[:] = [axis for axis in small if axis not in group]

    positions = sorted({axis for _, axis in small})
    try_groups([tuple(axis for axis in small if axis[1] == position) for position in positions])
    if len(small) <= _MOST_COMBINED_AXES:
        try_groups([c for n in (1, 2, 3) for c in itertools.combinations(small, n)])
    return groups


class _RuleWriter:
    """The callbacks with which torch's interpreter turns a sympy expression into a rule."""

    def constant(self, value: object, dtype: torch.dtype) -> Rule:
        return {torch.bool: bool, torch.int64: int}.get(dtype, float)(value)

    def __getattr__(self, name: str) -> Any:
        name = _NAMES.get(name, name)
        if name not in OPERATIONS:
            raise AttributeError(name)
        return lambda *operands: [name, *(x for x in operands if not isinstance(x, torch.dtype))]


def user_inputs(program: torch.export.ExportedProgram) -> list[Node]:
    """Returns the placeholders of the program's own inputs, without those of its weights."""
    names = program.graph_signature.user_inputs
    return [node for node in program.graph.find_nodes(op="placeholder") if node.name in names]


@dataclass
class Conditions:
    """The conditions on the inputs' sizes under which an export holds."""

    # The sizes that the model fixes. The rest are -1.
    sizes: list[list[int]]
    # The rules that the graph's shapes rest on.
    shapes: list[Rule] = field(default_factory=list)
    # The rules that chose its ops. Where one fails, the model may still do the same thing.
    branches: list[Rule] = field(default_factory=list)

    def all_rules(self) -> list[Rule]:
        fixed = [
            ["eq", ["size", index, axis], size]
            for index, sizes in enumerate(self.sizes)
            for axis, size in enumerate(sizes)
            if size >= 0
        ]
        return [*fixed, *self.shapes]


def _simplified(rule: Rule) -> Rule:
    """Rewrites x == min(limit, x), which a slice of a position table gives, as x <= limit."""
    match rule:
        case ["eq", ["minimum", limit, x], y] | ["eq", y, ["minimum", limit, x]] if x == y:
            return ["le", x, limit]
    return rule


def _only_picks_a_layout(guard: "sympy.Basic") -> bool:
    """Whether the guard only rules out a size of 0 or 1, as ops do to work out strides."""
    kind = type(guard).__name__
    if kind in ("StrictGreaterThan", "StrictLessThan"):
        return guard.lts in (0, 1)
    return kind == "Unequality"


def _is_at_least_two(guard: "sympy.Basic") -> bool:
    """Whether the guard is `size >= 2`, which may come from strides or from a slice.

    A slice then fixes its size, so such a guard cannot be dropped without a proof.
    """
    return type(guard).__name__ in ("GreaterThan", "LessThan") and guard.lts == 2


def conditions_of(
    exported: Exported, count: int, extra_guards: "Sequence[sympy.Basic]" = ()
) -> Conditions:
    """Returns the conditions on the first `count` inputs, with the caller's extra guards."""
    inputs: list[Tensor] = [node.meta["val"] for node in user_inputs(exported.program)[:count]]
    axes: dict[Axis, Any] = {
        (index, axis): size for index, x in enumerate(inputs) for axis, size in enumerate(x.shape)
    }
    sizes = [
        [x if isinstance(x, int) else -1 for x in map(torch_shapes.symbol_of, t.shape)]
        for t in inputs
    ]
    # By the symbols that the axes began with, since a guard may be older than a later equality.
    known = {torch_shapes.first_symbol(size): axis for axis, size in reversed(axes.items())}
    found = Conditions(sizes)

    def add(rules: list[Rule], condition: "sympy.Basic") -> None:
        free = {symbol: known.get(symbol) for symbol in condition.free_symbols}
        dynamic = [axis for axis in free.values() if axis and sizes[axis[0]][axis[1]] < 0]
        if not dynamic or None in free.values():
            return
        # A condition that cannot be checked is sure to hold at the example's sizes.
        new = [["eq", ["size", *axis], torch_shapes.example_size(axes[axis])] for axis in dynamic]
        with contextlib.suppress(AttributeError, KeyError, NotImplementedError, TypeError):
            symbols = {symbol: ["size", *axis] for symbol, axis in free.items() if axis}
            new = [_simplified(torch_shapes.interpret(_RuleWriter(), symbols, condition))]
        rules += [rule for rule in new if rule not in rules]

    for condition in exported.branches:
        add(found.branches, condition)
    for guard in (*torch_shapes.shape_guards(inputs), *extra_guards):
        if guard in exported.branches and not guard.is_Equality:
            continue
        if _is_at_least_two(guard):
            add(found.branches, guard)
        elif not _only_picks_a_layout(guard):
            add(found.shapes, guard)
        elif exported.had_writes:
            add(found.branches, guard)
    found.branches = [rule for rule in found.branches if rule not in found.shapes]
    return found
