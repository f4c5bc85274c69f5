"""Conditions on the inputs' sizes, as plain data that runs, prints and lowers.

A rule is a number, ["size", a tensor's index, its axis], or [an operation's name, *rules].
"""

import functools
import json
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from graph_quant._support.calls import Function

Rule = Any


def _either(on_numbers: Function, on_tensors: Function) -> Function:
    def apply(*operands: object) -> object:
        if any(isinstance(x, Tensor) for x in operands):
            return on_tensors(*map(torch.as_tensor, operands))
        return on_numbers(*operands)

    return apply


# Files hold these names. Each has its function, then its text as Python and TorchScript read it.
OPERATIONS: dict[str, tuple[Function, str]] = {
    "add": (operator.add, "({0} + {1})"),
    "sub": (operator.sub, "({0} - {1})"),
    "mul": (operator.mul, "({0} * {1})"),
    "truediv": (operator.truediv, "({0} / {1})"),
    "floordiv": (operator.floordiv, "({0} // {1})"),
    "mod": (operator.mod, "({0} % {1})"),
    "eq": (operator.eq, "({0} == {1})"),
    "ne": (operator.ne, "({0} != {1})"),
    "lt": (operator.lt, "({0} < {1})"),
    "le": (operator.le, "({0} <= {1})"),
    "gt": (operator.gt, "({0} > {1})"),
    "ge": (operator.ge, "({0} >= {1})"),
    "and_": (operator.and_, "({0} and {1})"),
    "or_": (operator.or_, "({0} or {1})"),
    "pow": (operator.pow, "({0} ** {1})"),
    "not_": (_either(torch.sym_not, torch.logical_not), "(not {0})"),
    "abs": (abs, "abs({0})"),
    "minimum": (_either(torch.sym_min, torch.minimum), "min({0}, {1})"),
    "maximum": (_either(torch.sym_max, torch.maximum), "max({0}, {1})"),
    "to_float": (_either(torch.sym_float, Tensor.double), "float({0})"),
    "trunc": (_either(torch.sym_int, Tensor.long), "int({0})"),
    "floor": (_either(math.floor, torch.floor), "math.floor({0})"),
    "ceil": (_either(math.ceil, torch.ceil), "math.ceil({0})"),
}


def evaluate(rule: Rule, size: Callable[[int, int], object]) -> Any:
    if not isinstance(rule, list | tuple):
        return rule
    name, *operands = rule
    if name == "size":
        return size(*operands)
    return OPERATIONS[name][0](*[evaluate(operand, size) for operand in operands])


def holds(rule: Rule, size: Callable[[int, int], object]) -> bool:
    try:
        return bool(evaluate(rule, size))
    except ZeroDivisionError:
        return False


def text_of(rule: Rule, size: Callable[[int, int], str], **texts: str) -> str:
    if not isinstance(rule, list | tuple):
        return repr(rule if isinstance(rule, int) else float(rule))
    name, *operands = rule
    if name == "size":
        return size(*map(int, operands))
    template = texts.get(name, OPERATIONS[name][1])
    return template.format(*(text_of(operand, size, **texts) for operand in operands))


def axes_in(rule: Rule) -> Iterator[tuple[int, int]]:
    match rule:
        case ["size", index, axis]:
            yield index, axis
        case [_, *operands]:
            for operand in operands:
                yield from axes_in(operand)


def joined(name: str, rules: list[Rule]) -> Rule:
    """Joins rules by "and_" or "or_", as a balanced tree since TorchScript's parser recurses."""
    if len(rules) <= 1:
        return rules[0] if rules else name == "and_"
    middle = len(rules) // 2
    return [name, joined(name, rules[:middle]), joined(name, rules[middle:])]


@functools.lru_cache(1024)
def compiled(rule: str) -> Callable[[Sequence[Tensor]], bool]:
    """Compiles a rule given as JSON. The source holds only numbers and `OPERATIONS`' texts."""
    source = text_of(json.loads(rule), lambda i, axis: f"inputs[{i}].shape[{axis}]")
    check: Callable[[Sequence[Tensor]], bool] = eval(f"lambda inputs: {source}", {"math": math})
    return check
