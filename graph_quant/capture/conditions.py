"""Turns the shape conditions that export assumed into nodes that check them."""

import ast
import math
import operator
import re
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch.fx import GraphModule, Node

from graph_quant._support import compat
from graph_quant._support.errors import GraphQuantError
from graph_quant.graph.guards import check_not_all, check_shapes
from graph_quant.graph.nodes import aten, shape_of

# A place in the inputs: (which tensor, which axis).
Axis = tuple[int, int]

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.USub: operator.neg,
    ast.Not: torch.sym_not,
}
_FUNCTIONS: dict[str, Any] = {
    "min": torch.sym_min,
    "max": torch.sym_max,
    "sym_min": torch.sym_min,
    "sym_max": torch.sym_max,
    "abs": operator.abs,
    "int": torch.sym_int,
    "float": torch.sym_float,
    "sym_float": torch.sym_float,
    "floor": math.floor,
    "ceil": math.ceil,
    "trunc": math.trunc,
}
_EXPORTED_SIZE = re.compile(r"L\['\w+'\]\[(\d+)\]\.size\(\)\[(\d+)\]")
_SIZE = re.compile(r"size_(\d+)_(\d+)")


def size_name(axis: Axis) -> str:
    return f"size_{axis[0]}_{axis[1]}"


def dynamic_axes(inputs: Sequence[Node]) -> dict[Any, list[Axis]]:
    """The axes that share each symbolic size."""
    axes: dict[Any, list[Axis]] = {}
    for index, node in enumerate(inputs):
        for axis, size in enumerate(shape_of(node) or ()):
            if not isinstance(size, int):
                axes.setdefault(size, []).append((index, axis))
    return axes


def assumed_conditions(program: torch.export.ExportedProgram, inputs: Sequence[Node]) -> list[str]:
    """Expressions over `size_name`s. Fixed sizes are left out: `check_tensor` has them."""
    axes = dynamic_axes(inputs)
    conditions = []
    for symbol, (first, *others) in axes.items():
        conditions += [f"{size_name(other)} == {size_name(first)}" for other in others]
        bounds = program.range_constraints.get(symbol)
        # Export assumes 2 or more of every size. The probes find out about 0 and 1.
        if bounds is not None and bounds.lower > 2:
            conditions.append(f"{size_name(first)} >= {bounds.lower}")
        if bounds is not None and bounds.upper < 2**62:
            conditions.append(f"{size_name(first)} <= {bounds.upper}")
    dynamic = {size_name(axis) for group in axes.values() for axis in group}
    for guard in compat.export_guards(program):
        condition = _EXPORTED_SIZE.sub(r"size_\1_\2", guard)
        if dynamic.intersection(match[0] for match in _SIZE.finditer(condition)):
            left, equals, right = condition.partition(" == ")
            if not (equals and f"{right} == {left}" in conditions):
                conditions.append(condition)
    return list(dict.fromkeys(conditions))


class ShapeChecks:
    """Adds checks of the shapes right after those of the inputs themselves."""

    def __init__(self, module: GraphModule, inputs: Sequence[Node], names: Sequence[str]) -> None:
        self._module, self._graph = module, module.graph
        self._inputs, self._names = inputs, names
        self._last_input = self._last = next(iter(reversed(module.graph.nodes)))

    def _size(self, axis: Axis) -> Node:
        return self._graph.call_function(aten.sym_size.int, (self._inputs[axis[0]], axis[1]))

    def _readable(self, condition: str) -> str:
        return _SIZE.sub(lambda m: f"{self._names[int(m[1])]}.shape[{m[2]}]", condition)

    def _add(self, after: Node, guard: Any, operands: Callable[[], Any], condition: str) -> Node:
        with self._graph.inserting_before(after.next):
            node = self._graph.call_function(guard, (*operands(), self._readable(condition)))
        self._module.recompile()
        return node

    def require(self, condition: str) -> None:
        tree = ast.parse(condition, mode="eval").body
        self._last = self._add(self._last, check_shapes, lambda: [self._build(tree)], condition)

    def refuse(self, axes: Sequence[Axis], value: int, unless: Sequence[Axis] = ()) -> None:
        """Goes before the conditions, which may divide by a size."""
        cases = [f"{size_name(axis)} != {value}" for axis in axes]
        if unless:
            cases.append(" == ".join([*map(size_name, unless), str(value)]))
        self._add(
            self._last_input,
            check_not_all,
            lambda: ([*map(self._size, axes)], value, [*map(self._size, unless)]),
            " or ".join(cases),
        )

    def _apply(self, function: Any, operands: Sequence[ast.expr]) -> Any:
        values = [self._build(operand) for operand in operands]
        if len(values) == 1:
            return self._graph.call_function(function, (values[0],))
        return reduce(lambda a, b: self._graph.call_function(function, (a, b)), values)

    def _build(self, tree: ast.expr) -> Any:
        match tree:
            case ast.Constant(value):
                return value
            case ast.Name(name) if found := _SIZE.fullmatch(name):
                return self._size((int(found[1]), int(found[2])))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if (
                type(op) in _OPERATORS
            ):
                return self._apply(_OPERATORS[type(op)], [left, right])
            case ast.BoolOp(op, operands):
                return self._apply(_OPERATORS[type(op)], operands)
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return self._apply(_OPERATORS[type(op)], [operand])
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), operands) if (
                name in _FUNCTIONS
            ):
                return self._apply(_FUNCTIONS[name], operands)
        raise GraphQuantError(
            f"the model's graph holds only under a shape condition that cannot be checked "
            f"({self._readable(ast.unparse(tree))}); use graph_quant.quantize_dynamic"
        )
