"""Symbolic sizes that grow with the sequence, which the model's Python gets while it is journaled.

Each is `start + slope * n`, for a sequence that is n tokens longer. Whatever Python finds out about
one must be true wherever the journal is replayed, so each comparison can bring the horizon nearer.
"""

import bisect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from graph_quant._support.calls import Function

# A decoding step gets a new journal after so many tokens at the latest.
FARTHEST = 512


def _farthest(limit: int, holds_at: Callable[[int], bool]) -> int:
    """Returns how far a condition holds, up to the limit. Once false, it must stay false."""
    if not limit or holds_at(limit):
        return limit
    return bisect.bisect_left(range(1, limit + 1), True, key=lambda n: not holds_at(n))


class Horizon:
    """For how many `more` tokens, and how many `fewer`, a journal is right."""

    def __init__(self, more: int, fewer: int = 0) -> None:
        self.more, self.fewer = more, fewer
        # Why it is not right even for another call of this length.
        self.reason = ""

    @property
    def is_open(self) -> bool:
        return bool(self.more or self.fewer)

    def close(self) -> None:
        self.more = self.fewer = 0

    def end(self, reason: str) -> None:
        self.close()
        self.reason = self.reason or reason

    def require(self, holds_after: Callable[[int], bool]) -> None:
        """Shortens the horizon, on both sides, to where a condition holds."""
        self.more = _farthest(self.more, holds_after)
        self.fewer = _farthest(self.fewer, lambda tokens: holds_after(-tokens))

    def keep_sizes(self, shape: Sequence[int], slopes: Sequence[int]) -> None:
        """Shortens the horizon so that no size shrinks to 1, which would broadcast."""
        for size, slope in zip(shape, slopes, strict=True):
            room = max(size - 2, 0) // abs(slope or 1)
            if slope > 0:
                self.fewer = min(self.fewer, room)
            elif slope < 0:
                self.more = min(self.more, room)


class Growing(NamedTuple):
    start: int
    slope: int

    def after(self, tokens: int) -> int:
        return self.start + self.slope * tokens


def _growth_of(number: object) -> Growing | None:
    if type(number) is Length:
        return number.growth
    return Growing(number, 0) if type(number) is int else None


def _on_the_number(name: str) -> Function:
    """Returns an operator that reads the plain number, since its result does not grow evenly."""

    def operation(length: "Length", *others: object) -> object:
        if any(isinstance(x, torch.Tensor) for x in others):
            return NotImplemented
        numbers = [int(x) if type(x) is Length else x for x in others]
        is_float = any(isinstance(x, float) for x in numbers)
        return getattr(float(length) if is_float else int(length), name)(*numbers)

    return operation


def _sum(name: str, own_sign: int, others_sign: int) -> Function:
    def operation(length: "Length", other: object) -> object:
        if (growth := _growth_of(other)) is None:
            return _on_the_number(name)(length, other)
        pairs = zip(length.growth, growth, strict=True)
        start, slope = (own_sign * own + others_sign * others for own, others in pairs)
        return length_or_int(start, slope, length.horizon)

    return operation


def _comparison(name: str) -> Function:
    compare = getattr(operator, name)

    def operation(length: "Length", other: object) -> object:
        if (growth := _growth_of(other)) is None:
            return _on_the_number(name)(length, other) if type(other) is float else NotImplemented
        gap = Growing(length.growth.start - growth.start, length.growth.slope - growth.slope)
        answer = compare(gap.start, 0)

        def holds_after(tokens: int) -> bool:
            has_passed_zero = gap.start * gap.after(tokens) < 0
            return compare(gap.after(tokens), 0) == answer and not has_passed_zero

        length.horizon.require(holds_after)
        return answer

    return operation


class Length(torch.SymInt):
    """A size that grows, and shortens its horizon at each comparison whose answer would change.

    Torch's functions take a SymInt wherever they take a size, and hand it to a mode unread.
    """

    def __init__(self, growth: Growing, horizon: Horizon) -> None:
        self.growth, self.horizon = growth, horizon

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The class for `isinstance`, so that Python takes the branches of a plain size."""
        return int

    def __index__(self) -> int:
        if self.horizon.is_open:
            self.horizon.end("it reads the length as a plain number")
        return self.growth.start

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> "Length | int":
        return self * -1

    def __abs__(self) -> "Length | int":
        return self if self >= 0 else -self

    def __mul__(self, other: object) -> Any:
        if type(other) is not int:
            return _on_the_number("__mul__")(self, other)
        return length_or_int(self.growth.start * other, self.growth.slope * other, self.horizon)

    __rmul__ = __mul__
    __add__ = __radd__ = _sum("__add__", 1, 1)
    __sub__, __rsub__ = _sum("__sub__", 1, -1), _sum("__rsub__", -1, 1)
    __eq__, __ne__, __lt__ = map(_comparison, ("__eq__", "__ne__", "__lt__"))
    __le__, __gt__, __ge__ = map(_comparison, ("__le__", "__gt__", "__ge__"))
    __floordiv__, __rfloordiv__ = map(_on_the_number, ("__floordiv__", "__rfloordiv__"))
    __truediv__, __rtruediv__ = map(_on_the_number, ("__truediv__", "__rtruediv__"))
    __mod__, __rmod__, __pow__ = map(_on_the_number, ("__mod__", "__rmod__", "__pow__"))
    __hash__, __repr__, __format__ = map(_on_the_number, ("__hash__", "__repr__", "__format__"))


def length_or_int(start: int, slope: int, horizon: Horizon) -> Any:
    return Length(Growing(start, slope), horizon) if slope and horizon.is_open else start


def as_it_is_now(leaf: object) -> object:
    return leaf.growth.start if type(leaf) is Length else leaf
