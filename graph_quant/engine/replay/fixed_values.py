"""Takes out of a journal what is the same at every replay, such as a table of rotary angles."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from graph_quant._support.calls import leaves_of
from graph_quant._support.tensors import storage_of
from graph_quant.engine.inputs import has_plain_memory
from graph_quant.engine.replay.journal import (
    Copies,
    Journal,
    bytes_of,
    expect,
    joined_guard,
    new_container,
    store,
)
from graph_quant.program.program import Slot, Step, slots_in

# A model has a journal for each size of input, and each keeps its own values.
_MOST_KEPT_BYTES = 2**20
# Each replay compares this much of the model's tensors with a copy.
_MOST_COMPARED_BYTES = 2**22


@dataclass(frozen=True)
class Seen:
    """The tensors that the journaled call made, and the storages that it wrote to."""

    tensors: dict[Slot, Tensor]
    # For each step that calls one of torch's functions, the storages that it wrote to.
    writes: dict[Step, set[int]]

    def tensors_at(self, slots: Iterable[Slot]) -> list[Tensor]:
        return [self.tensors[slot] for slot in slots if slot in self.tensors]

    def storages(self, slots: Iterable[Slot]) -> set[int]:
        return {storage_of(x) for x in self.tensors_at(slots) if has_plain_memory(x)}


class _Folding:
    """One pass of constant folding over the steps, which leaves `changing` storages alone."""

    def __init__(self, steps: Iterable[Step], seen: Seen, changing: set[int]) -> None:
        self._seen, self._changing = seen, changing
        self.fixed: set[Slot] = set()
        # The storages that the fixed steps have made.
        self.made: set[int] = set()
        self.origins: list[Tensor] = []
        self.steps: list[Step] = []
        self.changed: set[int] = set()
        self._kept_bytes = self._compared_bytes = 0
        read_by_others: set[int] = set()
        for step in steps:
            checked = [slot for slot in step.reads if not slot.is_size]
            if step.is_guard and self.fixed.issuperset(checked):
                continue
            written = seen.writes.get(step, set())
            is_private = written <= self.made - read_by_others
            if not (step in seen.writes and is_private and self._fold(step)):
                self.steps.append(step)
                self.changed |= written
                read_by_others |= seen.storages(step.reads)

    def _fold(self, step: Step) -> bool:
        if step.has_effect or not self.fixed.issuperset(step.reads):
            return False
        operands = [x for x in leaves_of((step.args, step.kwargs)) if isinstance(x, Tensor)]
        operands += self._seen.tensors_at(step.reads)
        results = self._seen.tensors_at(step.results)
        if not all(has_plain_memory(x) and x.is_cpu for x in operands + results):
            return False
        if self._changing.intersection(map(storage_of, operands + results)):
            return False
        new = [x for x in results if storage_of(x) not in map(storage_of, operands)]
        # A view follows the model's tensor by itself.
        is_view = bool(results) and not new and storage_of(results[0]) not in self.made
        origins = [] if is_view else [x for x in operands if storage_of(x) not in self.made]
        kept = self._kept_bytes + sum(x.untyped_storage().nbytes() for x in new)
        compared = self._compared_bytes + sum(len(bytes_of(x)) for x in origins if x.numel())
        if kept > _MOST_KEPT_BYTES or compared > _MOST_COMPARED_BYTES:
            return False
        self._kept_bytes, self._compared_bytes = kept, compared
        self.fixed.update(step.results)
        self.made.update(map(storage_of, new))
        self.origins += origins
        return True


def _with_joined_guards(steps: Iterable[Step], seen: Seen) -> Iterator[Step]:
    """Checks the shapes that a row of torch's functions gives in one guard, which is quicker.

    None of those functions has an effect, so a wrong shape can do no harm before it is found.
    """
    waiting: list[Step] = []
    made: set[Slot] = set()
    for step in steps:
        is_function = step in seen.writes and not step.has_effect
        if step.op is expect and made.issuperset(step.args[0]):
            waiting.append(step)
            continue
        if waiting and not (is_function or step.is_guard):
            yield joined_guard(waiting)
            waiting = []
        if is_function:
            made.update(slot for slot in step.results if slot in seen.tensors)
        yield step
    if waiting:
        yield joined_guard(waiting)


def with_fixed_values(journal: Journal, seen: Seen) -> Journal:
    """Returns a journal whose program has those values as weights."""
    program = journal.program
    handing_over = [step for step in program.steps if step.op in (new_container, store)]
    returned = slots_in([program.outputs, *(step.args for step in handing_over)])
    changing: set[int] = set()
    while True:
        folding = _Folding(program.steps, seen, changing)
        # The caller may write to what it gets.
        changed = folding.changed | seen.storages(returned)
        if changed <= changing:
            break
        changing |= changed
    copies = Copies()
    copies.add(folding.origins + journal.relied_on)
    copies.take()
    reads = (slot for step in folding.steps for slot in step.reads)
    names = {slot: f"fixed_{slot.index}" for slot in reads if slot in folding.fixed}
    folded = replace(program, weights=names, steps=tuple(_with_joined_guards(folding.steps, seen)))
    return replace(journal, program=folded, weights=seen.tensors_at(names), copies=copies)
