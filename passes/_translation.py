"""`Translation`: the native steps that do one node's work, as a rule writes them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from graph_quant.graph.nodes import arguments, dtype_of, is_fixed, shape_of
from graph_quant.program.native_steps import SIZE_STEPS
from graph_quant.program.program import ProgramBuilder, Slot, Step

# A tensor or a size that a step reads, or a constant.
Operand = Any


class NoNativeStep(Exception):
    """Raised by a rule for arguments that its steps do not take."""


def need(condition: object) -> None:
    if not condition:
        raise NoNativeStep


class Translation:
    """Steps whose operands are each other's slots, constants and the graph's nodes."""

    def __init__(self, node: Node, builder: ProgramBuilder, *, has_torch: bool) -> None:
        # Whether the node could stay an op of torch.
        self.has_torch = has_torch
        self.node, self._builder = node, builder
        self.given = arguments(node)
        # The first argument, which is the tensor that most ops work on.
        self.x: Any = next(iter(self.given.values()), None)
        self.steps: list[Step] = []
        # What stands for the node's value. It is a list if the node gives several tensors.
        self.result: Operand = None

    def steps_giving(self, count: int, name: str, *operands: Operand) -> list[Slot]:
        """Adds a step that gives that many tensors."""
        results = [self._builder.new_slot() for _ in range(count)]
        self.steps.append(Step(name, operands, results=tuple(results)))
        return results

    def step(self, name: str, *operands: Operand) -> Slot:
        result = self._builder.new_slot(is_size=name in SIZE_STEPS)
        self.steps.append(Step(name, operands, results=(result,)))
        return result

    def guard(self, name: str, *operands: Operand) -> None:
        self.steps.append(Step(name, operands, is_guard=True))

    def term(self, x: Operand) -> Operand:
        """Returns an operand of an element-wise step. The steps' text has no booleans."""
        return self.step("full", [], x, torch.bool) if isinstance(x, bool) else x

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the node's result."""
        dtype = dtype_of(self.node)
        if dtype is None:
            raise NoNativeStep
        return dtype

    def shape(self, x: Node) -> tuple[Any, ...]:
        shape = shape_of(x)
        if shape is None:
            raise NoNativeStep
        return shape

    def rank(self, x: Node) -> int:
        return len(self.shape(x))

    def fixed_size(self, x: Node, axis: int) -> int:
        size = self.shape(x)[axis]
        need(is_fixed(size))
        return int(size)

    def need_axes(self) -> None:
        """Refuses a first argument that is known to have no axes, which ATen treats specially."""
        shape = shape_of(self.x)
        need(shape is None or len(shape))


# Adds a node's steps, and returns what stands for its value.
Rule = Callable[[Translation], Operand]


class Rules(dict[str, Rule]):
    """A table of rules, by the names of their ATen ops."""

    def of(self, names: str) -> Callable[[Rule], Rule]:
        """Returns a decorator that makes a function the rule of these ops."""

        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys(names.split(), rule))
            return rule

        return register


RULES = Rules()
