"""The input sizes to export at, and the conditions on them under which an export holds."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind
from torch.fx import Node

from graph_quant._support.compat import torch_shapes
from graph_quant._support.tensors import axis_order, in_order
from graph_quant.capture.export import Exported
from graph_quant.graph.size_rules import OPERATIONS, Rule

# Chooses the sizes to export at. Export fixes a size of 0 or 1, and a batch of 1 is the commonest
# example.


# A place in the inputs: (which tensor, which axis).
Axis = tuple[int, int]
_MOST_COMBINED_AXES = 6


def resized(tensors: Sequence[Tensor], sizes: Mapping[Axis, int]) -> list[Tensor]:
    """Dense copies that are cut short, or lengthened by repeating the end, which keeps an order."""
    result = list(tensors)
    for (index, axis), size in sizes.items():
        tensor = result[index]
        if tensor.shape[axis] == 0:
            result[index] = tensor.new_zeros(
                (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
            )
        else:
            places = torch.arange(size).clamp(max=tensor.shape[axis] - 1)
            result[index] = tensor.index_select(axis, places)
    return [in_order(new, axis_order(old)) for new, old in zip(result, tensors, strict=True)]


def widened(tensors: Sequence[Tensor], groups: Iterable[Sequence[Axis]]) -> list[Tensor]:
    return resized(tensors, {axis: 2 for group in groups for axis in group})


def growable_groups(
    tensors: Sequence[Tensor], runs: Callable[[list[Tensor]], bool]
) -> list[tuple[Axis, ...]]:
    """The axes of size 0 or 1 that the model lets grow, grouped by which must grow together."""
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


if TYPE_CHECKING:
    # Slow to import, and a saved model needs none of it.
    import sympy

_NAMES = {
    "int_truediv": "truediv",
    "python_mod": "mod",
    "pow_by_natural": "pow",
    "to_dtype": "to_float",
    "trunc_to_int": "trunc",
    "floor_to_int": "floor",
    "ceil_to_int": "ceil",
}


class _RuleWriter:
    """What torch's interpreter of sympy expressions calls for each operation."""

    def constant(self, value: object, dtype: torch.dtype) -> Rule:
        return {torch.bool: bool, torch.int64: int}.get(dtype, float)(value)

    def __getattr__(self, name: str) -> Any:
        name = _NAMES.get(name, name)
        if name not in OPERATIONS:
            raise AttributeError(name)
        return lambda *operands: [name, *(x for x in operands if not isinstance(x, torch.dtype))]


def user_inputs(program: torch.export.ExportedProgram) -> list[Node]:
    """Their placeholders."""
    pairs = zip(
        program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    )
    return [node for node, spec in pairs if spec.kind is InputKind.USER_INPUT]


@dataclass
class Conditions:
    # The sizes that the model fixes. The rest are -1.
    sizes: list[list[int]]
    # What the graph's shapes rest on.
    shapes: list[Rule] = field(default_factory=list)
    # What chose its ops. Where one of these fails, the model may still do the same thing.
    branches: list[Rule] = field(default_factory=list)

    def all_rules(self) -> list[Rule]:
        fixed = [
            ["eq", ["size", index, axis], size]
            for index, sizes in enumerate(self.sizes)
            for axis, size in enumerate(sizes)
            if size >= 0
        ]
        return [*fixed, *self.shapes]


def _plainer(rule: Rule) -> Rule:
    """A slice of a position table gives x == min(limit, x)."""
    match rule:
        case ["eq", ["minimum", limit, x], y] | ["eq", y, ["minimum", limit, x]] if x == y:
            return ["le", x, limit]
    return rule


def _only_picks_a_layout(guard: "sympy.Basic") -> bool:
    """An op asks whether a size is 0 or 1 to work out its strides, and runs either way."""
    kind = type(guard).__name__
    if kind in ("StrictGreaterThan", "StrictLessThan"):
        return guard.lts in (0, 1)
    return kind == "Unequality"


def _asks_for_two(guard: "sympy.Basic") -> bool:
    """Strides ask this too, but so may a slice that then fixes its size, so it takes a proof."""
    return type(guard).__name__ in ("GreaterThan", "LessThan") and guard.lts == 2


def conditions_of(exported: Exported, count: int, more: "Sequence[sympy.Basic]" = ()) -> Conditions:
    """Over the first `count` inputs. `more` are the caller's own."""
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
            places = {symbol: ["size", *axis] for symbol, axis in free.items() if axis}
            new = [_plainer(torch_shapes.interpret(_RuleWriter(), places, condition))]
        rules += [rule for rule in new if rule not in rules]

    for condition in exported.branches:
        add(found.branches, condition)
    for guard in (*torch_shapes.shape_guards(inputs), *more):
        if guard in exported.branches and not guard.is_Equality:
            continue
        if _asks_for_two(guard):
            add(found.branches, guard)
        elif not _only_picks_a_layout(guard):
            add(found.shapes, guard)
        elif exported.had_writes:
            add(found.branches, guard)
    found.branches = [rule for rule in found.branches if rule not in found.shapes]
    return found
