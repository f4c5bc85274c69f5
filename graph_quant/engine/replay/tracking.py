"""The tensors that a call was given or has made, and how their sizes grow."""

from collections.abc import Callable, Sequence

from torch import Tensor

from graph_quant.engine.layouts import Layout
from graph_quant.engine.pending import Pending
from graph_quant.engine.replay.journal import TensorAt, grown_shape
from graph_quant.engine.replay.lengths import Horizon, Length
from graph_quant.ops.run import Slot

# By how much each axis grows with a token.
Slopes = tuple[int, ...]


def grown(layout: Layout, slopes: Slopes | None, tokens: int) -> Layout:
    if slopes is None or tokens == 0:
        return layout
    return layout.resized(grown_shape(layout.shape, slopes, tokens))


def as_it_is_now(leaf: object) -> object:
    return leaf.growth.start if type(leaf) is Length else leaf


class Tracker:
    """Each such tensor has a slot. Any other is the model's own."""

    def __init__(self, farthest: int) -> None:
        self.horizon = Horizon(farthest)
        # By the tensors' ids, which stay theirs while `tensors` holds them.
        self._tracked: dict[int, TensorAt] = {}
        # By their slots.
        self.tensors: list[Tensor] = []

    def track(self, x: Tensor, slopes: Slopes | None) -> TensorAt:
        shape = x.known.shape if type(x) is Pending else x.shape
        dtype = x.known.dtype if type(x) is Pending else x.dtype
        slopes = slopes if slopes and any(slopes) else None
        self._tracked[id(x)] = TensorAt(len(self.tensors), tuple(shape), slopes, dtype)
        self.tensors.append(x)
        return self._tracked[id(x)]

    def track_as(self, x: Tensor, twin: TensorAt) -> None:
        self._tracked[id(x)] = twin
        self.tensors.append(x)

    def tracked(self, x: object) -> TensorAt | None:
        return self._tracked.get(id(x))

    def slopes_of(self, x: object) -> Slopes | None:
        known = self._tracked.get(id(x))
        return known and known.slopes

    def template_of(self, leaf: object) -> object:
        if type(leaf) is Length:
            return leaf.growth
        return Slot(known.slot) if (known := self.tracked(leaf)) else leaf

    def even_slopes(
        self, now: Sequence[int], numbers_after: Callable[[int], Sequence[int] | None]
    ) -> list[int]:
        """A size is a sum, a product, a least or a greatest of others. If it lies on one line
        now, after one token and at the horizon, then so it does in between."""
        following = numbers_after(1) if self.horizon.tokens else None
        if following is None or len(following) != len(now):
            self.horizon.tokens = 0
            return [0] * len(now)
        slopes = [b - a for a, b in zip(now, following, strict=True)]

        def is_even(tokens: int) -> bool:
            expected = [x + slope * tokens for x, slope in zip(now, slopes, strict=True)]
            return numbers_after(tokens) == expected

        self.horizon.require(is_even)
        return slopes
