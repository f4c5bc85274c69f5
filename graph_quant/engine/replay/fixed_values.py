"""Takes out of a journal what is the same at every replay, or at every replay of one length.

Rotary angles and a sliding window's mask are such values.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from graph_quant._support.calls import leaves_of
from graph_quant._support.tensors import storage_of
from graph_quant.engine.inputs import has_plain_memory
from graph_quant.engine.replay.journal import (
    MOST_KEPT_BYTES,
    Copies,
    Journal,
    bytes_of,
    expect,
    joined_guard,
    new_container,
    store,
)
from graph_quant.engine.replay.lengths import Growing
from graph_quant.program.program import Program, Slot, Step, slots_in

# Each replay compares this much of the model's tensors with a copy. A lookup by position costs less
# than comparing its table, so the second limit is for what depends on the length.
_MOST_COMPARED_BYTES, _MOST_COMPARED_FOR_A_LENGTH = 2**22, 2**16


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


class _Known(NamedTuple):
    """The slots that count as fixed from the start, and the storages that were made for them."""

    slots: set[Slot]
    made: set[int]
    most_compared_bytes: int


class _Folding:
    """One pass of constant folding over the steps, which leaves `changing` storages alone."""

    def __init__(
        self, steps: Iterable[Step], seen: Seen, known: _Known, changing: set[int]
    ) -> None:
        self._seen, self._changing = seen, changing
        self._most_compared_bytes = known.most_compared_bytes
        self.fixed = set(known.slots)
        # The storages that the fixed steps have made.
        self.made = set(known.made)
        self.folded: list[Step] = []
        self.origins: list[Tensor] = []
        self.steps: list[Step] = []
        self.changed: set[int] = set()
        self._kept_bytes = self._compared_bytes = 0
        read_by_others: set[int] = set()
        for step in steps:
            checked = [slot for slot in step.reads if not slot.is_size]
            written = seen.writes.get(step, set())
            is_private = written <= self.made - read_by_others
            is_foldable = (step in seen.writes and is_private) or step.op is Growing.after
            if (step.is_guard and self.fixed.issuperset(checked)) or (
                is_foldable and self._fold(step)
            ):
                self.folded.append(step)
            else:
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
        if kept > MOST_KEPT_BYTES or compared > self._most_compared_bytes:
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


def _fold(steps: Sequence[Step], outputs: object, seen: Seen, known: _Known) -> _Folding:
    handing_over = [step for step in steps if step.op in (new_container, store)]
    returned = slots_in([outputs, *(step.args for step in handing_over)])
    changing: set[int] = set()
    while True:
        folding = _Folding(steps, seen, known, changing)
        # The caller may write to what it gets.
        changed = folding.changed | seen.storages(returned)
        if changed <= changing:
            return folding
        changing |= changed


def _names_of(slots: set[Slot], steps: Iterable[Step]) -> dict[Slot, str]:
    """Names those of the slots that the steps read."""
    return {slot: f"fixed_{slot.index}" for step in steps for slot in step.reads if slot in slots}


def with_fixed_values(journal: Journal, seen: Seen, *, repeats_lengths: bool = False) -> Journal:
    """Returns a journal whose program has those values as weights.

    `repeats_lengths` says that a length may come again, which a KV cache's does not.
    """
    program = journal.program
    always = _fold(program.steps, program.outputs, seen, _Known(set(), set(), _MOST_COMPARED_BYTES))
    steps, origins = always.steps, always.origins + journal.relied_on
    constants = names = _names_of(always.fixed, steps)
    of_length = None
    if repeats_lengths:
        tokens = next(iter(program.inputs))
        known = _Known({tokens, *always.fixed}, always.made, _MOST_COMPARED_FOR_A_LENGTH)
        folding = _fold(steps, program.outputs, seen, known)
        steps, origins = folding.steps, origins + folding.origins
        names = _names_of(folding.fixed - {tokens}, steps)
        of_length = Program({tokens: "tokens"}, constants, tuple(folding.folded), [*names])
    copies = Copies()
    copies.add(origins)
    copies.take()
    folded = replace(program, weights=names, steps=tuple(_with_joined_guards(steps, seen)))
    weights = seen.tensors_at(constants)
    return replace(journal, program=folded, weights=weights, of_length=of_length, copies=copies)
