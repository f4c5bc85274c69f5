"""The calls that were noted since anything last ran, as plain data."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from graph_quant._support.calls import map_leaves
from graph_quant.engine.layouts import Layout
from graph_quant.engine.lifting import Call
from graph_quant.program.program import Slot, Step
from graph_quant_runtime.locks import cached_property


@dataclass(frozen=True)
class Trace:
    """The calls of one recording, which is the key of its plan.

    A recording gives its inputs the numbers -1, -2, ... and its results 0, 1, ... A plan gives each
    value an index, with the inputs first. `index_of` turns a number into an index.
    """

    calls: tuple[Call, ...]
    # The tensor arguments of each call in turn.
    operands: tuple[int, ...]
    inputs: tuple[Layout, ...]
    # The indices of the inputs that are neither parameters nor stored weights.
    activations: tuple[int, ...]
    # The results that Python still holds.
    held: tuple[int, ...]
    # Whether the model's call has ended, so that only its caller can read them.
    is_last: bool = False
    # Whether a cache may come back as a view of a larger buffer.
    grows_caches: bool = False

    def index_of(self, number: int) -> int:
        return -number - 1 if number < 0 else len(self.inputs) + number

    @cached_property
    def weights(self) -> list[int]:
        return sorted(set(range(len(self.inputs))).difference(self.activations))

    @cached_property
    def indices(self) -> list[list[int]]:
        """The indices of each call's values."""
        operands, count = [*map(self.index_of, self.operands)], len(self.inputs)
        found, first = [], 0
        for call in self.calls:
            last = first + call.operand_count
            made = len(call.layouts) - call.operand_count
            found.append([*operands[first:last], *range(count, count + made)])
            first, count = last, count + made
        return found

    @cached_property
    def layouts(self) -> list[Layout]:
        made = [x for call in self.calls for x in call.layouts[call.operand_count :]]
        return [*self.inputs, *made]

    @cached_property
    def sizes(self) -> list[int]:
        return [size for call in self.calls for size in call.sizes]

    @cached_property
    def bases(self) -> list[int]:
        """The index of the value in whose memory each value lies."""
        bases = list(range(len(self.layouts)))
        for call, indices in zip(self.calls, self.indices, strict=True):
            for view, base in call.views:
                bases[indices[view]] = bases[indices[base]]
        return bases

    @cached_property
    def outputs(self) -> list[int]:
        return [*map(self.index_of, self.held)]

    @cached_property
    def owners(self) -> list[int]:
        """The values whose memory the outputs lie in."""
        return [*dict.fromkeys(self.bases[index] for index in self.outputs)]

    @cached_property
    def steps(self) -> list[Step]:
        found, first_size = [], 0
        for call, indices in zip(self.calls, self.indices, strict=True):
            found += [_renumbered(step, indices, first_size) for step in call.steps]
            first_size += len(call.sizes)
        return found

    def outline(self) -> Hashable:
        """Returns a key that is equal for traces that differ only in their sizes."""
        return (
            tuple([call.outline for call in self.calls]),
            self.operands,
            tuple([(index, self.inputs[index].shape) for index in self.weights]),
            tuple([(index, self.bases[index]) for index in self.outputs]),
            tuple([tuple(self.layouts[index].order) for index in self.owners]),
            self.is_last,
            self.grows_caches,
        )


def _renumbered(step: Step, indices: list[int], first_size: int) -> Step:
    def moved(leaf: object) -> object:
        if not isinstance(leaf, Slot):
            return leaf
        if leaf.is_size:
            return Slot(first_size + leaf.index, is_size=True)
        return Slot(indices[leaf.index])

    args, kwargs = map_leaves(moved, (step.args, step.kwargs))
    return replace(step, args=args, kwargs=kwargs, results=map_leaves(moved, step.results))
