"""Sizes that were observed in one call, and that may differ in the next.

A pass compares them as it would numbers. Each equality that it finds, and each number that it
reads, becomes a guard, and the graph that it leaves is right wherever those hold. No pass
relies on two sizes being different.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch.fx import Node


class Source(NamedTuple):
    """An axis of a value, or with no axis, a number that an op was given."""

    value_index: int
    axis: int | None


class Equalities:
    """Groups of sizes that must be equal. A group's leader is a fixed number, if it has one."""

    def __init__(self) -> None:
        self._parents: dict[Source, Source | int] = {}

    def leader(self, member: Source | int) -> Source | int:
        while isinstance(member, Source) and member in self._parents:
            member = self._parents[member]
        return member

    def join(self, a: Source | int, b: Source | int) -> None:
        a, b = self.leader(a), self.leader(b)
        if a == b:
            return
        if isinstance(b, Source):
            self._parents[b] = a
        elif isinstance(a, Source):
            self._parents[a] = b

    def pairs(self) -> list[tuple[Source, Source | int]]:
        return [(member, self.leader(member)) for member in self._parents]


def _on_numbers(operation: Callable[[Any, Any], Any]) -> Callable[["Size", Any], Any]:
    return lambda size, other: operation(int(size), other)


def _on_swapped_numbers(operation: Callable[[Any, Any], Any]) -> Callable[["Size", Any], Any]:
    return lambda size, other: operation(other, int(size))


class Size:
    """An observed size, whose uses become guards. An empty axis is a plain 0 instead."""

    __slots__ = ("_equalities", "observed", "source")

    def __init__(self, observed: int, source: Source, equalities: Equalities) -> None:
        self.observed, self.source, self._equalities = observed, source, equalities

    def __eq__(self, other: object) -> bool:
        if self.observed != _observed_number(other):
            return False
        partner = other.source if isinstance(other, Size) else self.observed
        self._equalities.join(self.source, partner)
        return True

    def __index__(self) -> int:
        self._equalities.join(self.source, self.observed)
        return self.observed

    def __hash__(self) -> int:
        return hash(self.observed)

    def __repr__(self) -> str:
        return f"size{tuple(self.source)}"

    __add__ = __radd__ = _on_numbers(operator.add)
    __mul__ = __rmul__ = _on_numbers(operator.mul)
    __floordiv__ = _on_numbers(operator.floordiv)
    __rfloordiv__ = _on_swapped_numbers(operator.floordiv)
    __mod__ = _on_numbers(operator.mod)
    __rmod__ = _on_swapped_numbers(operator.mod)


def _observed_number(size: object) -> object:
    """Reads a size without adding a guard."""
    return size.observed if isinstance(size, Size) else size


class Shape(tuple[Size | int, ...]):
    """A tuple of sizes. Two that differ add no guard for the axes in which they happen to agree."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, tuple) or len(self) != len(other):
            return False
        agrees = [*map(_observed_number, self)] == [*map(_observed_number, other)]
        return agrees and all(map(operator.eq, self, other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return Shape(item) if isinstance(index, slice) else item

    def __add__(self, other: Iterable[Any]) -> "Shape":
        return Shape((*self, *other))

    __hash__ = tuple.__hash__


class Observer(Protocol):
    def infer(self, node: Node) -> object:
        """Returns the value of a node that a pass has added, or None if it is unknown."""


class Observed(NamedTuple):
    """The value that a recorded graph's node has in place of a fake tensor."""

    shape: Shape
    dtype: torch.dtype
    # How its axes lay in memory. None if it was not dense.
    order: list[int] | None
    value_index: int
    observer: Observer
