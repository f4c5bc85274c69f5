"""All that one call did, as data, and its replay."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graph_quant._support.calls import Args, Function, Kwargs
from graph_quant._support.locks import cached_property
from graph_quant.engine.layouts import leaves_of, map_leaves
from graph_quant.engine.plan import Plan
from graph_quant.engine.replay.call_state import CallState, members_of
from graph_quant.engine.replay.copies import Copies
from graph_quant.engine.replay.lengths import Growing
from graph_quant.ops.run import Slot


class Diverged(Exception):
    """In this call the model's Python would see something else than it saw then."""


class TensorAt(NamedTuple):
    """A tensor that a journal expects, and the slot that it goes to."""

    slot: int
    shape: tuple[int, ...]
    # None if no axis grows.
    slopes: tuple[int, ...] | None
    dtype: object


def slots_in(expected: object) -> list[int]:
    if isinstance(expected, list):
        return [slot for item in expected for slot in slots_in(item)]
    return [expected.slot] if type(expected) is TensorAt else []


@functools.lru_cache(256)
def grown_shape(shape: tuple[int, ...], slopes: tuple[int, ...], tokens: int) -> tuple[int, ...]:
    return tuple(size + tokens * slope for size, slope in zip(shape, slopes, strict=True))


class Given(NamedTuple):
    """One of the containers among the call's arguments, by its place in a CallState."""

    place: int


class Built(NamedTuple):
    """A container that the call makes."""

    kind: type
    items: dict[Hashable, object]


class Update(NamedTuple):
    """What the call puts into a container that it was given."""

    container: int
    key: object
    value: object


class Frame:
    """The tensors of one replay, by their slots."""

    def __init__(self, state: CallState, tokens: int) -> None:
        self.tokens, self._containers = tokens, state.containers
        self.tensors: dict[int, Tensor] = {}

    def fill(self, template: Any) -> Any:
        kind = type(template)
        if kind is Slot:
            return self.tensors[template.index]
        if kind is Growing:
            return template.after(self.tokens)
        if kind is Given:
            return self._containers[template.place]
        if kind is not Built:
            return template
        items = {key: self.fill(item) for key, item in template.items.items()}
        if template.kind in (list, tuple):
            return template.kind(items.values())
        if issubclass(template.kind, dict):
            return items if template.kind is dict else template.kind(**items)
        built: object = object.__new__(template.kind)
        vars(built).update(items)
        return built

    def accept(self, expected: Any, found: Any) -> bool:
        """Whether a value is as expected. A tensor then goes to its slot."""
        if found is expected:
            return True
        kind = type(expected)
        if kind is TensorAt:
            slot, shape, slopes, dtype = expected
            return (
                isinstance(found, Tensor)
                and found.shape
                == (shape if slopes is None else grown_shape(shape, slopes, self.tokens))
                and found.dtype is dtype
                and self.tensors.setdefault(slot, found) is found
            )
        if kind is list:
            return len(found) == len(expected) and all(map(self.accept, expected, found))
        wanted = self.fill(expected)
        return type(found) is type(wanted) and bool(found == wanted)


def _varies(template: object) -> bool:
    return any(type(leaf) in (Slot, Growing) for leaf in leaves_of(template))


@dataclass(frozen=True)
class Called:
    """A torch function that ran at once. Python saw its result's shape, or its value."""

    function: Function
    args: Args
    kwargs: Kwargs
    expected: object
    # Whether it changes anything that outlives the call.
    has_effect: bool

    @cached_property
    def _templates(self) -> list[int]:
        """The places of the arguments that differ between calls."""
        return [place for place, x in enumerate(self.args) if _varies(x)]

    @cached_property
    def _has_template_keywords(self) -> bool:
        return _varies(self.kwargs)

    def replay(self, frame: Frame) -> None:
        args, kwargs = list(self.args), self.kwargs
        for place in self._templates:
            x = args[place]
            args[place] = frame.tensors[x.index] if type(x) is Slot else map_leaves(frame.fill, x)
        if self._has_template_keywords:
            kwargs = map_leaves(frame.fill, kwargs)
        result = self.function(*args, **kwargs)
        if not frame.accept(self.expected, result):
            raise RuntimeError(f"{self.function} gave something else than before")


@dataclass(frozen=True)
class Planned:
    plan: Plan
    # Pairs of inputs that hold the same values. Whoever replays it must watch them.
    equal_inputs: list[tuple[int, int]]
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
class Journal:
    # The cache's length when it was made, and for how many more tokens it is right.
    position: int
    horizon: int
    # For each of a CallState's values.
    expected: list[object]
    actions: list[Called | Planned]
    updates: list[Update]
    result: object
    # By their slots, the tensors that no action makes, and the sources that those rely on.
    fixed: dict[int, Tensor] = field(default_factory=dict)
    copies: Copies = field(default_factory=Copies)

    def _run_actions(self, frame: Frame) -> None:
        has_had_effect = False
        try:
            for action in self.actions:
                action.replay(frame)
                has_had_effect |= action.has_effect
        except Exception as error:
            if has_had_effect:
                raise
            # The model's own code then gives its own error.
            raise Diverged from error

    def replay(self, state: CallState, position: int) -> object:
        """If it raises Diverged, it has changed nothing."""
        frame = Frame(state, position - self.position)
        is_in_reach = 0 <= frame.tokens <= self.horizon
        if not (is_in_reach and all(map(frame.accept, self.expected, state.values))):
            raise Diverged
        if not self.copies.are_unchanged():
            raise Diverged
        frame.tensors.update(self.fixed)
        with torch.no_grad():
            self._run_actions(frame)
        for container, key, value in self.updates:
            members_of(state.containers[container])[key] = frame.fill(value)
        return frame.fill(self.result)
