"""A recorded decoding step, as data, and its replay."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from graph_quant.engine.arguments import map_leaves
from graph_quant.engine.decoding.call_state import CallState
from graph_quant.engine.decoding.lengths import Growing
from graph_quant.engine.plan import Plan
from graph_quant.ops.run import Slot

# Stands for the call's own cache in a result.
THE_CACHE = object()


class Diverged(Exception):
    """At this token the model's Python would see something else than it saw then."""


class TensorAt(NamedTuple):
    """A tensor that a step expects, and the slot that it goes to."""

    slot: int
    shape: tuple[int, ...]
    # None if no axis grows.
    slopes: tuple[int, ...] | None
    dtype: object

    def shape_after(self, tokens: int) -> tuple[int, ...]:
        if self.slopes is None:
            return self.shape
        return tuple([x + tokens * slope for x, slope in zip(self.shape, self.slopes, strict=True)])


class Frame:
    """The tensors of one replay, by their slots."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self.tensors: dict[int, Tensor] = {}

    def fill(self, template: object) -> object:
        kind = type(template)
        if kind is Slot:
            return self.tensors[template.index]  # type: ignore[attr-defined]
        return template.after(self.tokens) if kind is Growing else template  # type: ignore[attr-defined]

    def accept(self, expected: Any, found: Any) -> bool:
        """Whether a value is as expected. A tensor then goes to its slot."""
        kind = type(expected)
        if kind is TensorAt:
            return (
                isinstance(found, Tensor)
                and found.shape == expected.shape_after(self.tokens)
                and found.dtype == expected.dtype
                and self.tensors.setdefault(expected.slot, found) is found
            )
        if kind is list:
            return len(found) == len(expected) and all(map(self.accept, expected, found))
        wanted = self.fill(expected)
        return found is wanted or (type(found) is type(wanted) and found == wanted)


@dataclass(frozen=True)
class Called:
    """A torch function that ran at once. Python saw its result's shape, or its value."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    expected: object
    # Whether it changes anything that outlives the step.
    has_effect: bool

    def replay(self, frame: Frame) -> None:
        kwargs = map_leaves(frame.fill, self.kwargs) if self.kwargs else self.kwargs
        result = self.function(*map_leaves(frame.fill, self.args), **kwargs)
        if not frame.accept(self.expected, result):
            raise Diverged


@dataclass(frozen=True)
class Planned:
    plan: Plan
    # The model's own tensors. The others are None here, and come from `slots` by their places.
    inputs: list[Any]
    slots: dict[int, int]
    sizes: list[Growing]
    outputs: list[int]
    has_effect = False

    def replay(self, frame: Frame) -> None:
        inputs = self.inputs.copy()
        for place, slot in self.slots.items():
            inputs[place] = frame.tensors[slot]
        results = self.plan.run(inputs, [size.after(frame.tokens) for size in self.sizes])
        frame.tensors.update(zip(self.outputs, results, strict=True))


@dataclass(frozen=True)
class DecodingStep:
    # The cache's length when it was recorded, and for how many more tokens it is right.
    position: int
    horizon: int
    skeleton: list[object]
    expected: list[object]
    actions: list[Called | Planned]
    # What the cache holds afterwards, by the places in a CallState.
    updates: dict[int, object]
    result_type: type
    result_fields: dict[str, object]

    def frame_for(self, state: CallState, position: int) -> Frame | None:
        """None if the step does not fit this call."""
        frame = Frame(position - self.position)
        if not 0 <= frame.tokens <= self.horizon or state.skeleton != self.skeleton:
            return None
        return frame if all(map(frame.accept, self.expected, state.values)) else None

    def replay(self, frame: Frame, state: CallState, cache: object) -> object:
        """If it raises Diverged, it has changed nothing."""
        has_had_effect = False
        try:
            for action in self.actions:
                action.replay(frame)
                has_had_effect |= action.has_effect
        except Exception as error:
            if has_had_effect:
                raise RuntimeError(f"a decoding step failed: {error!r}") from error
            # The model's own code then gives its own error.
            raise Diverged from error
        for place, template in self.updates.items():
            state.set(place, frame.fill(template))
        fields = map_leaves(
            lambda x: cache if x is THE_CACHE else frame.fill(x), self.result_fields
        )
        return self.result_type(**fields)
