"""Takes out of a journal what is the same at every replay, such as a table of rotary angles."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import Tensor

from graph_quant._support.tensors import storage_of
from graph_quant.engine.inputs import has_plain_memory
from graph_quant.engine.layouts import leaves_of
from graph_quant.engine.replay.copies import Copies, bytes_of
from graph_quant.engine.replay.journal import Built, Called, Journal, Planned, slots_in
from graph_quant.engine.replay.lengths import Growing
from graph_quant.ops.run import Slot

# A model has a journal for each size of input, and each keeps its own values.
_MOST_KEPT_BYTES = 2**20
# Each replay compares this much of the model's tensors with a copy.
_MOST_COMPARED_BYTES = 2**22


@dataclass(frozen=True)
class Seen:
    """What the journaled call made and did."""

    # By their slots.
    tensors: list[Tensor]
    # By the places of the actions, the storages that each wrote to.
    writes: dict[int, set[int]]


def _read_slots(action: Called | Planned) -> list[int]:
    if isinstance(action, Planned):
        return [*action.slots.values()]
    return [x.index for x in leaves_of((action.args, action.kwargs)) if type(x) is Slot]


def _returned_slots(template: object) -> list[int]:
    if isinstance(template, Built):
        return [slot for item in template.items.values() for slot in _returned_slots(item)]
    return [template.index] if isinstance(template, Slot) else []


class _Folding:
    """One pass over the actions. It leaves alone the storages that are `changing`."""

    def __init__(self, journal: Journal, seen: Seen, changing: set[int]) -> None:
        self._seen, self._changing = seen, changing
        self.fixed: set[int] = set()
        # The storages that the fixed actions have made.
        self.made: set[int] = set()
        self.origins: list[Tensor] = []
        self.actions: list[Called | Planned] = []
        self.changed: set[int] = set()
        self._kept_bytes = self._compared_bytes = 0
        read_by_others: set[int] = set()
        for place, action in enumerate(journal.actions):
            written = seen.writes.get(place, set())
            is_private = written <= self.made - read_by_others
            if not (isinstance(action, Called) and is_private and self._fold(action)):
                self.actions.append(action)
                self.changed |= written
                read_by_others |= self.storages(_read_slots(action))

    def storages(self, slots: Iterable[int]) -> set[int]:
        tensors = (self._seen.tensors[slot] for slot in slots)
        return {storage_of(x) for x in tensors if has_plain_memory(x)}

    def _fold(self, call: Called) -> bool:
        leaves, slots = leaves_of((call.args, call.kwargs)), _read_slots(call)
        if call.has_effect or Growing in map(type, leaves) or not self.fixed.issuperset(slots):
            return False
        operands = [x for x in leaves if isinstance(x, Tensor)]
        operands += [self._seen.tensors[slot] for slot in slots]
        results = [self._seen.tensors[slot] for slot in slots_in(call.expected)]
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
        self.fixed.update(slots_in(call.expected))
        self.made.update(map(storage_of, new))
        self.origins += origins
        return True


def with_fixed_values(journal: Journal, seen: Seen) -> Journal:
    templates = [journal.result, *(update.value for update in journal.updates)]
    returned = [slot for template in templates for slot in _returned_slots(template)]
    changing: set[int] = set()
    while True:
        folding = _Folding(journal, seen, changing)
        # The caller may write to what it gets.
        changed = folding.changed | folding.storages(returned)
        if changed <= changing:
            break
        changing |= changed

    copies, actions = Copies(), folding.actions
    copies.add(folding.origins)
    for plan in (action for action in actions if isinstance(action, Planned)):
        copies.add(plan.inputs[place] for pair in plan.equal_inputs for place in pair)
    copies.take()
    needed = {slot for action in actions for slot in _read_slots(action)}
    fixed = {slot: seen.tensors[slot] for slot in needed & folding.fixed}
    return replace(journal, actions=actions, fixed=fixed, copies=copies)
