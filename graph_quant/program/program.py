"""`Program`: inputs, named weights, and the steps and guards that lead to the outputs."""

import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from graph_quant._support.calls import Args, Function, Kwargs, leaves_of, map_leaves
from graph_quant_runtime.locks import cached_property

# What a running program has computed, by the keys of the slots.
Values = dict[int, Any]


@dataclass(frozen=True)
class Slot:
    """The name of one of a program's values. Sizes are numbered apart from the other values."""

    index: int
    is_size: bool = False

    @property
    def key(self) -> int:
        return -1 - self.index if self.is_size else self.index

    def __repr__(self) -> str:
        return f"{'#' if self.is_size else '%'}{self.index}"


def slots_in(template: object) -> list[Slot]:
    return [leaf for leaf in leaves_of(template) if type(leaf) is Slot]


def filled(template: Any, values: Values) -> Any:
    """Returns nested arguments with each slot replaced by its value."""
    return map_leaves(lambda leaf: values[leaf.key] if type(leaf) is Slot else leaf, template)


def _reader(template: Any) -> Callable[[Values], Any]:
    """Returns a function that does what `filled` does, but faster for the usual arguments."""
    if type(template) is Slot:
        return operator.itemgetter(template.key)
    if type(template) is list and all(type(item) is Slot for item in template):
        keys = [slot.key for slot in template]
        return lambda values: [*map(values.__getitem__, keys)]
    return partial(filled, template)


def _shown(argument: object) -> str:
    def without_values(leaf: object) -> object:
        return f"tensor{list(leaf.shape)}" if isinstance(leaf, Tensor) else leaf

    return repr(map_leaves(without_values, argument))


@dataclass(frozen=True, eq=False)
class Step:
    """One call. Its op is the name of a native step, or a function that Python calls."""

    op: str | Function
    args: Args
    kwargs: Kwargs = field(default_factory=dict)
    results: tuple[Slot, ...] = ()
    # Whether a function returns its results as a list, even if there is only one.
    gives_list: bool = False
    # A guard raises if the program is not right for its inputs.
    is_guard: bool = False
    # A step with an effect runs even if nothing reads its results.
    has_effect: bool = False

    @property
    def is_native(self) -> bool:
        return isinstance(self.op, str)

    @cached_property
    def reads(self) -> list[Slot]:
        return slots_in((self.args, self.kwargs))

    @cached_property
    def _readers(self) -> list[tuple[int, Callable[[Values], Any]]]:
        """The position of each argument that has a slot in it, and the function that reads it."""
        return [(index, _reader(x)) for index, x in enumerate(self.args) if slots_in(x)]

    @cached_property
    def _has_keyword_slots(self) -> bool:
        return bool(slots_in(self.kwargs))

    @cached_property
    def _result_keys(self) -> list[int]:
        return [slot.key for slot in self.results]

    def run(self, values: Values) -> None:
        """Calls the function, and adds its results to the values."""
        assert not isinstance(self.op, str), "a native step is bundled before it runs"
        args = list(self.args)
        for index, read in self._readers:
            args[index] = read(values)
        kwargs = filled(self.kwargs, values) if self._has_keyword_slots else self.kwargs
        result = self.op(*args, **kwargs)
        if self.gives_list:
            values.update(zip(self._result_keys, result, strict=True))
        else:
            for key in self._result_keys:
                values[key] = result

    def __str__(self) -> str:
        keywords = [f"{name}={_shown(value)}" for name, value in self.kwargs.items()]
        name = self.op if self.is_native else f"python {getattr(self.op, '__name__', self.op)}"
        call = f"{name}({', '.join([*map(_shown, self.args), *keywords])})"
        assigned = f"{', '.join(map(repr, self.results))} = " if self.results else ""
        return f"{'guard ' if self.is_guard else ''}{assigned}{call}"


def needed_steps(steps: Sequence[Step], outputs: object) -> tuple[Step, ...]:
    """Returns the guards, the steps with effects, and the steps that those or the outputs need."""
    needed = set(slots_in(outputs))
    kept = []
    for step in reversed(steps):
        if step.is_guard or step.has_effect or not needed.isdisjoint(step.results):
            kept.append(step)
            needed.update(step.reads)
    return tuple(reversed(kept))


@dataclass(frozen=True, eq=False)
class Program:
    """A computation as plain data. It names its weights, and whoever runs it supplies them."""

    inputs: dict[Slot, str]
    weights: dict[Slot, str]
    # The guards are among the steps, since some can only check what earlier steps have computed.
    steps: tuple[Step, ...]
    # Slots, in any nest of lists, tuples and dicts.
    outputs: Any

    @property
    def guards(self) -> list[Step]:
        return [step for step in self.steps if step.is_guard]

    def with_steps(self, steps: Iterable[Step]) -> "Program":
        return dataclasses.replace(self, steps=tuple(steps))

    @cached_property
    def _given_keys(self) -> list[int]:
        return [slot.key for slot in (*self.inputs, *self.weights)]

    @cached_property
    def _last_uses(self) -> list[list[int]]:
        """The keys of the values that can be freed after each step."""
        needed = {*self._given_keys, *(slot.key for slot in slots_in(self.outputs))}
        last_uses = []
        for step in reversed(self.steps):
            unneeded = {slot.key for slot in (*step.reads, *step.results)} - needed
            last_uses.append([*unneeded])
            needed |= unneeded
        return last_uses[::-1]

    def start(self, *given: object) -> Values:
        """Returns the values before the first step. `given` is the inputs and then the weights."""
        return dict(zip(self._given_keys, given, strict=True))

    def execute(self, values: Values) -> Iterator[Step]:
        """Runs the steps, and yields each once it has run."""
        for step, last_uses in zip(self.steps, self._last_uses, strict=True):
            step.run(values)
            for key in last_uses:
                del values[key]
            yield step

    def run(self, *given: object) -> Any:
        """Returns the outputs. `given` is the inputs and then the weights."""
        values = self.start(*given)
        for _ in self.execute(values):
            pass
        return filled(self.outputs, values)

    def __str__(self) -> str:
        lines = [f"input {slot} = {name}" for slot, name in self.inputs.items()]
        lines += [f"weight {slot} = {name}" for slot, name in self.weights.items()]
        return "\n".join([*lines, *map(str, self.steps), f"return {_shown(self.outputs)}"])


class ProgramBuilder:
    """A program under construction, which gives each value a new slot."""

    def __init__(self, first_index: int = 0) -> None:
        self.inputs: dict[Slot, str] = {}
        self.weights: dict[Slot, str] = {}
        self.steps: list[Step] = []
        self._indices = itertools.count(first_index)

    def new_slot(self, *, is_size: bool = False) -> Slot:
        return Slot(next(self._indices), is_size=is_size)

    def add_input(self, name: str, *, is_size: bool = False) -> Slot:
        slot = self.new_slot(is_size=is_size)
        self.inputs[slot] = name
        return slot

    def add_weight(self, name: str) -> Slot:
        slot = self.new_slot()
        self.weights[slot] = name
        return slot

    def call(
        self, op: str | Function, *args: object, is_size: bool = False, has_effect: bool = False
    ) -> Slot:
        """Adds a step that has one result."""
        result = self.new_slot(is_size=is_size)
        self.steps.append(Step(op, args, results=(result,), has_effect=has_effect))
        return result

    def guard(self, check: Function, *args: object) -> None:
        self.steps.append(Step(check, args, is_guard=True))

    def build(self, outputs: object) -> Program:
        """Returns the program, without the steps that nothing needs."""
        return Program(self.inputs, self.weights, needed_steps(self.steps, outputs), outputs)
