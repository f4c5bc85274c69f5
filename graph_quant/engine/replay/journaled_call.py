"""One call of the model, from which a journal is made."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from graph_quant._support.memory import collector_paused
from graph_quant.engine.replay.call_state import (
    CONSTANTS,
    CallState,
    Growth,
    is_container,
    members_of,
)
from graph_quant.engine.replay.journal import Built, Given, Journal, Update
from graph_quant.engine.replay.journal_recorder import JournalRecorder
from graph_quant.engine.replay.lengths import Growing, Length, length_or_int
from graph_quant.engine.replay.other_code import Functions, function_tracer, tracing

_ABSENT = object()


def _items(holder: Any) -> list[tuple[Any, Any]]:
    return list(holder.items() if isinstance(holder, dict) else enumerate(holder))


class JournaledCall:
    """The model's Python gets a Length for each size that will grow."""

    def __init__(self, recorder: JournalRecorder, state: CallState, growth: Growth) -> None:
        self._recorder, self.state, self._growth = recorder, state, growth
        self._tracker, self.horizon = recorder.tracker, recorder.horizon
        self.functions: Functions = {}
        self.ran_other_code = False
        self._holders = [*map(members_of, state.containers)]
        self._before = [_items(holder) for holder in self._holders]
        self._expected = [self._expect(place) for place in range(len(state.values))]
        self._after = self._before
        self._built: set[int] = set()

    def _expect(self, place: int) -> object:
        value, key = self.state.values[place], self.state.keys[place]
        if isinstance(value, Tensor):
            growing = self._growth.axis_of(value, key)
            slopes = tuple(int(axis == growing) for axis in range(value.dim()))
            return self._tracker.tracked(value) or self._tracker.track(value, slopes)
        if self._growth.counts_tokens(value, key):
            self.state.set(place, length_or_int(value, 1, self.horizon))
            return Growing(value, 1)
        return value

    def _see_other_code(self, name: str) -> None:
        self.ran_other_code = True
        self.horizon.end(f"it calls {name}")

    def run(self, record: Callable[[], object]) -> object:
        tracer = function_tracer(self.functions, self._see_other_code)
        try:
            # The collector's callbacks and finalizers would count as the model's code.
            with collector_paused(), tracing(tracer):
                return record()
        finally:
            self._after = [_items(holder) for holder in self._holders]
            for holder, items in zip(self._holders, self._after, strict=True):
                for key, value in items:
                    if type(value) is Length:
                        holder[key] = value.growth.start

    def undo(self) -> bool:
        """Puts the cache back as it was. False if the call may have done more than change that."""
        if self.ran_other_code or self._recorder.has_had_effect or not self._growth.position:
            return False
        for holder, before, after in zip(self._holders, self._before, self._after, strict=True):
            if len(before) != len(after):
                return False
            for key, value in before:
                if holder[key] is not value:
                    holder[key] = value
        return True

    def _template(self, value: object) -> object:
        kind: Any = type(value)
        for index, container in enumerate(self.state.containers):
            if value is container:
                return Given(index)
        is_output = isinstance(value, dict) and hasattr(kind, "__dataclass_fields__")
        is_object = is_container(kind) and not isinstance(value, dict | list | tuple)
        if is_object and id(value) in self._built:
            self.horizon.end(f"it returns one {kind.__name__} in two places")
        elif kind in (dict, list, tuple) or is_output or is_object:
            self._built.add(id(value))
            items = _items(members_of(value))
            return Built(kind, {key: self._template(item) for key, item in items})
        elif not (kind in CONSTANTS or kind is Length or isinstance(value, Tensor | type)):
            self.horizon.end(f"it makes a {kind.__name__}")
        return self._tracker.template_of(value)

    def _updates(self) -> list[Update]:
        updates = []
        for index, holder in enumerate(self._holders):
            before, after = dict(self._before[index]), dict(self._after[index])
            keeps_keys = before.keys() <= after.keys()
            if not keeps_keys or (isinstance(holder, list) and len(before) != len(after)):
                self.horizon.end("it rebuilds one of its arguments")
            changed = (key for key, x in after.items() if x is not before.get(key, _ABSENT))
            updates += [Update(index, key, self._template(after[key])) for key in changed]
        return updates

    def as_journal(self, result: object) -> Journal | None:
        """None if it cannot be replayed. The horizon then says why."""
        if self.horizon.reason:
            return None
        updates, template = self._updates(), self._template(result)
        if self.horizon.reason:
            return None
        actions, position = self._recorder.actions, self._growth.position
        return Journal(position, self.horizon.tokens, self._expected, actions, updates, template)
