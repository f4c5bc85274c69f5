"""A journal: all that one call did, as a program that later calls replay."""

import functools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graph_quant._support.tensors import identity, span_of
from graph_quant.engine.memo import Memo
from graph_quant.engine.replay.call_state import CallState, members_of
from graph_quant.engine.replay.lengths import Growing
from graph_quant.program.program import Program, Step, filled

# Of the values that a journal keeps for one length, and how many lengths it keeps them for.
MOST_KEPT_BYTES, _MOST_KEPT_LENGTHS = 2**20, 128


class Copies:
    """A copy of some of the model's tensors, which tells whether they have been written to.

    It compares bytes, since a write through `data` or NumPy leaves no other trace.
    """

    def __init__(self) -> None:
        self._origins: dict[Hashable, Tensor] = {}
        self._taken: tuple[list[Tensor], Tensor] | None = None

    def add(self, origins: Iterable[Tensor]) -> None:
        self._origins |= {identity(x): x for x in origins if x.numel()}

    def take(self) -> None:
        """Copies the tensors added so far into one, since a single comparison is the quickest."""
        views = [*map(bytes_of, self._origins.values())]
        self._taken = (views, torch.cat(views)) if views else None

    def are_unchanged(self) -> bool:
        if self._taken is None:
            return True
        views, copy = self._taken
        return bool(np.array_equal(torch.cat(views).numpy(), copy.numpy()))


def bytes_of(x: Tensor) -> Tensor:
    """Returns a view of a tensor's bytes, from its first value to its last."""
    count = len(span_of(x)) // x.element_size()
    return x.detach().as_strided((count,), (1,)).view(torch.uint8)


class Diverged(Exception):
    """The error for a replay in which the model's Python would see other values than before."""


@functools.lru_cache(4096)
def grown_shape(shape: tuple[int, ...], slopes: tuple[int, ...], tokens: int) -> tuple[int, ...]:
    return tuple(size + tokens * slope for size, slope in zip(shape, slopes, strict=True))


class TensorLike(NamedTuple):
    """The shape and dtype that a journal expects of a tensor."""

    shape: tuple[int, ...]
    # By how much each axis grows with a token. None if none does.
    slopes: tuple[int, ...] | None
    dtype: torch.dtype


class Expected(NamedTuple):
    """The values that the model's Python saw. Each is a TensorLike, a Growing or a constant."""

    values: list[object]


def _is_as_expected(found: Any, expected: Any, tokens: int) -> bool:
    if type(expected) is TensorLike:
        shape, slopes, dtype = expected
        shape = shape if slopes is None else grown_shape(shape, slopes, tokens)
        return isinstance(found, Tensor) and found.shape == shape and found.dtype is dtype
    wanted = expected.after(tokens) if type(expected) is Growing else expected
    return type(found) is type(wanted) and bool(found == wanted)


def expect(found: list[object], expected: Expected, tokens: int) -> None:
    """Guards that values are what the model's Python saw, that many tokens later."""
    for value, wanted in zip(found, expected.values, strict=True):
        if value is not wanted and not _is_as_expected(value, wanted, tokens):
            raise RuntimeError("a value is not what it was before")


def joined_guard(guards: Sequence[Step]) -> Step:
    """Returns one step that does the work of these calls of `expect`."""
    slots = [slot for guard in guards for slot in guard.args[0]]
    values = [value for guard in guards for value in guard.args[1].values]
    tokens = guards[0].args[2]
    return Step(expect, (slots, Expected(values), tokens), is_guard=True)


def expect_same(found: object, twin: object) -> None:
    if found is not twin:
        raise RuntimeError("two arguments are no longer the same tensor")


def new_container(kind: type, items: dict[Any, object]) -> object:
    """Makes a list, a tuple, a dict, a model's output or a cache."""
    if kind in (list, tuple):
        return kind(items.values())
    if issubclass(kind, dict):
        return dict(items) if kind is dict else kind(**items)
    container: object = object.__new__(kind)
    vars(container).update(items)
    return container


def store(containers: Sequence[object], index: int, key: object, value: object) -> None:
    members_of(containers[index])[key] = value


@dataclass(frozen=True)
class Journal:
    """A call's program. Its inputs are the number of added tokens, and a `CallState`'s contents."""

    program: Program
    # The sequence's length when it was made, and the lengths that it is right for.
    position: int
    lengths: range
    # The model's tensors whose values the program relies on.
    relied_on: list[Tensor]
    weights: list[Tensor] = field(default_factory=list)
    # If there is one, it makes the program's weights from the added tokens and those above.
    of_length: Program | None = None
    copies: Copies = field(default_factory=Copies)
    _by_length: Memo[int, list[Any]] = field(default_factory=lambda: Memo(_MOST_KEPT_LENGTHS))

    def _weights_after(self, tokens: int) -> list[Any]:
        if self.of_length is None:
            return self.weights
        weights = self._by_length.get(tokens)
        if weights is None:
            weights = self.of_length.run(tokens, *self.weights)
            if sum(x.nbytes for x in weights if isinstance(x, Tensor)) <= MOST_KEPT_BYTES:
                self._by_length.keep(tokens, weights)
        return weights

    def replay(self, state: CallState, position: int) -> object:
        """Returns the call's result. If it raises Diverged, it has changed nothing."""
        tokens = position - self.position
        if not (position in self.lengths and self.copies.are_unchanged()):
            raise Diverged
        has_had_effect = False
        try:
            with torch.no_grad():
                weights = self._weights_after(tokens)
                values = self.program.start(tokens, state.containers, *state.values, *weights)
                for step in self.program.execute(values):
                    has_had_effect |= step.has_effect
        except Exception as error:
            if has_had_effect:
                raise
            # The model's own code then gives its own error.
            raise Diverged from error
        return filled(self.program.outputs, values)
