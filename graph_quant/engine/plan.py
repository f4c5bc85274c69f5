"""A plan: the steps that compute a recording's outputs. It holds no tensors of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from graph_quant._support.calls import Args, Function, Kwargs
from graph_quant._support.locks import cached_property
from graph_quant.engine.layouts import leaves_of, map_leaves
from graph_quant.ops import ops
from graph_quant.ops.run import Held, Slot


@dataclass(frozen=True)
class Step:
    """One call. A Slot among its arguments stands for a tensor or a size."""

    function: Function
    args: Args
    kwargs: Kwargs
    # Where its results go, and whether it gives them as a list.
    results: tuple[int, ...]
    gives_list: bool = False

    def reads(self) -> list[int]:
        leaves = leaves_of((self.args, self.kwargs))
        return [x.index for x in leaves if isinstance(x, Slot) and not x.is_size]

    @cached_property
    def _slot_places(self) -> list[int]:
        """Those of the arguments that have a Slot in them."""
        has_slot = (any(type(x) is Slot for x in leaves_of(given)) for given in self.args)
        return [place for place, has_one in enumerate(has_slot) if has_one]

    def call(self, values: list[Tensor], sizes: Sequence[int]) -> Any:
        def filled(x: Any) -> Any:
            return (sizes if x.is_size else values)[x.index] if type(x) is Slot else x

        args = list(self.args)
        for place in self._slot_places:
            x = args[place]
            args[place] = filled(x) if type(x) is Slot else [*map(filled, x)]
        kwargs = {name: filled(x) for name, x in self.kwargs.items()} if self.kwargs else {}
        return self.function(*args, **kwargs)

    def __str__(self) -> str:
        def shown(leaf: object) -> object:
            return f"{'#' if leaf.is_size else '%'}{leaf.index}" if type(leaf) is Slot else leaf

        given = [*map(str, map_leaves(shown, self.args))]
        given += [f"{name}={x}" for name, x in map_leaves(shown, self.kwargs).items()]
        name = getattr(self.function, "__name__", self.function)
        return f"{', '.join(f'%{x}' for x in self.results)} = {name}({', '.join(given)})"


@dataclass(frozen=True)
class Run:
    """A step of the `run` op, whose weights come last and can be bound once."""

    program: str
    tensors: list[int]
    sizes: list[Slot]
    weights: list[int]
    results: tuple[int, ...]
    held: Held | None = None
    gives_list = True

    def reads(self) -> list[int]:
        return [*self.tensors, *self.weights]

    def call(self, values: list[Tensor], sizes: Sequence[int]) -> Any:
        tensors = [*map(values.__getitem__, self.tensors + self.weights)]
        numbers = [(sizes if x.is_size else values)[x.index] for x in self.sizes]
        held = self.held.ready() if self.held else 0
        return ops.run.default(self.program, tensors, numbers, held)

    def __str__(self) -> str:
        names = [line.split()[1] for line in self.program.split(";")[1:-2]]
        return f"{', '.join(f'%{x}' for x in self.results)} = run({', '.join(names)})"


class Plan:
    """Its values are numbered: first the inputs, then each step's results."""

    def __init__(self, input_count: int, steps: Sequence[Step | Run], outputs: list[int]) -> None:
        self.input_count, self.outputs = input_count, outputs
        self.steps: list[Step | Run] = []
        # For each step, the values that nothing needs after it.
        self._last_reads: list[list[int]] = []
        needed = set(outputs)
        for step in reversed(steps):
            if needed.intersection(step.results):
                touched = {*step.reads(), *step.results}
                self.steps.append(step)
                self._last_reads.append([x for x in touched - needed if x >= input_count])
                needed |= touched
        self.steps.reverse()
        self._last_reads.reverse()
        self._blanks = [None] * (max(needed, default=0) + 1 - input_count)

    def run(self, inputs: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        values: list[Any] = [*inputs, *self._blanks]
        for step, last_reads in zip(self.steps, self._last_reads, strict=True):
            result = step.call(values, sizes)
            for index, item in zip(
                step.results, result if step.gives_list else [result], strict=True
            ):
                values[index] = item
            for index in last_reads:
                values[index] = None
        return [values[index] for index in self.outputs]

    def with_weights(self, inputs: Sequence[Tensor]) -> "Plan":
        """For many runs on the same weights, which the kernels then check only once."""

        def bound(step: Step | Run) -> Step | Run:
            if isinstance(step, Step):
                return step
            return replace(step, weights=[], held=Held([inputs[x] for x in step.weights]))

        return Plan(self.input_count, [*map(bound, self.steps)], self.outputs)

    def __str__(self) -> str:
        return "\n".join([*map(str, self.steps), f"return {[f'%{x}' for x in self.outputs]}"])
