"""A recording that also works out how each of its sizes grows with the sequence."""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from graph_quant._support.calls import Args, Function, Kwargs, map_leaves
from graph_quant._support.tracing import tracing
from graph_quant.engine.inputs import Inputs, KnownWeights
from graph_quant.engine.layouts import Layout, UnknownArgument, signature
from graph_quant.engine.lifting import Call, lifted
from graph_quant.engine.pending import NOT_NOTED, Pending
from graph_quant.engine.plans import SizedPlan
from graph_quant.engine.recording import Recording, Rules, as_layout
from graph_quant.engine.replay.journal import Expected, TensorLike, expect, grown_shape
from graph_quant.engine.replay.lengths import Growing, Horizon, Length, as_it_is_now
from graph_quant.engine.trace import Trace
from graph_quant.program.program import ProgramBuilder, Slot, Step

# By how much each axis grows with a token.
Slopes = tuple[int, ...]


def grown(layout: Layout, slopes: Slopes | None, tokens: int) -> Layout:
    if slopes is None or tokens == 0:
        return layout
    return layout.resized(grown_shape(layout.shape, slopes, tokens))


def _slopes_toward(
    step: int, now: Sequence[int], numbers_after: Callable[[int], Sequence[int] | None]
) -> list[int] | None:
    """Returns the numbers' slopes from a sequence that is one token longer, or one shorter."""
    near = numbers_after(step)
    if near is None or len(near) != len(now):
        return None
    return [(b - a) * step for a, b in zip(now, near, strict=True)]


class Tracked(NamedTuple):
    slot: Slot
    like: TensorLike


class Tracker(ProgramBuilder):
    """The builder of a journal's program, with a slot for each tensor that the call gets or makes.

    Any other tensor is the model's own, and stands in the program as it is.
    """

    def __init__(self, horizon: Horizon) -> None:
        super().__init__()
        self.horizon = horizon
        self.tokens = self.add_input("tokens", is_size=True)
        self.containers = self.add_input("containers")
        # What each slot held in the journaled call.
        self.tensors: dict[Slot, Tensor] = {}
        self.relied_on: list[Tensor] = []
        # By the tensors' ids, which stay theirs while they are held here.
        self._tracked: dict[int, tuple[Tensor, Tracked]] = {}
        self._sizes: dict[Growing, Slot] = {}

    def track(self, x: Tensor, slopes: Slopes | None, slot: Slot | None = None) -> Tracked:
        known = x.known if type(x) is Pending else x
        grows = slopes is not None and any(slopes)
        if slopes is not None:
            self.horizon.keep_sizes(known.shape, slopes)
        like = TensorLike(tuple(known.shape), slopes if grows else None, known.dtype)
        tracked = Tracked(slot or self.new_slot(), like)
        self.tensors[tracked.slot] = x
        self.track_as(x, tracked)
        return tracked

    def track_as(self, x: Tensor, twin: Tracked) -> None:
        self._tracked[id(x)] = x, twin

    def tracked(self, x: object) -> Tracked | None:
        known = self._tracked.get(id(x))
        return known and known[1]

    def slopes_of(self, x: object) -> Slopes | None:
        known = self.tracked(x)
        return known and known.like.slopes

    def size(self, growth: Growing) -> Slot | int:
        if growth.slope and growth not in self._sizes:
            self._sizes[growth] = self.call(Growing.after, growth, self.tokens, is_size=True)
        return self._sizes.get(growth, growth.start)

    def template_of(self, leaf: object) -> object:
        if type(leaf) is Length:
            return self.size(leaf.growth)
        return known.slot if (known := self.tracked(leaf)) else leaf

    def expect(self, slots: Sequence[Slot], expected: list[object]) -> None:
        self.guard(expect, list(slots), Expected(expected), self.tokens)

    @tracing(None)
    def even_slopes(
        self, now: Sequence[int], numbers_after: Callable[[int], Sequence[int] | None]
    ) -> list[int]:
        """Returns how much each number grows with a token, and shortens the horizon to match.

        A size is a sum, a product, a minimum or a maximum of others. If it lies on one line now,
        after one token and at the horizon, then so it does in between.
        """
        horizon = self.horizon
        slopes = _slopes_toward(1, now, numbers_after) if horizon.more else None
        if slopes is None:
            horizon.more = 0
            slopes = _slopes_toward(-1, now, numbers_after) if horizon.fewer else None
        if slopes is None:
            horizon.close()
            return [0] * len(now)

        def is_even(tokens: int) -> bool:
            expected = [x + slope * tokens for x, slope in zip(now, slopes, strict=True)]
            return numbers_after(tokens) == expected

        horizon.require(is_even)
        return slopes


class _GrowingLayout(NamedTuple):
    layout: Layout
    slopes: Slopes | None


def _after(leaf: object, tokens: int) -> object:
    if isinstance(leaf, _GrowingLayout):
        return grown(*leaf, tokens)
    return leaf.after(tokens) if isinstance(leaf, Growing) else leaf


def _numbers_in(call: Call) -> list[int]:
    results = call.layouts[call.operand_count :]
    return [*call.sizes, *(size for layout in results for size in layout.shape)]


class TrackedInputs(Inputs):
    """Inputs with, by their indices, the `slots` of those that are not the model's own."""

    def __init__(
        self, earlier: KnownWeights, used: KnownWeights, uncopied: Collection[int], tracker: Tracker
    ) -> None:
        super().__init__(earlier, used, uncopied)
        self.tracker = tracker
        self.slots: dict[int, Slot] = {}
        # The slopes of the inputs and of the results, by their numbers.
        self.slopes: dict[int, Slopes] = {}

    def add_layer(self, op: Callable[..., Tensor], args: Args, numbers: list[int]) -> object:
        bias = args[4]
        if type(bias) is Tensor and self.tracker.tracked(bias):
            raise UnknownArgument
        return super().add_layer(op, args, numbers)

    def add_activation(self, x: Tensor, layout: Layout, name: object = None) -> int:
        known = self.tracker.tracked(x)
        # Two slots that share their memory now may not at the next token.
        number = super().add_activation(x, layout, known and known.slot)
        if known is None:
            return number
        self.slots[-number - 1] = known.slot
        # A journal needs the whole step in one plan.
        self.are_too_large = False
        if known.like.slopes:
            self.slopes[number] = known.like.slopes
        return number


class GrowingRecording(Recording):
    inputs: TrackedInputs

    def __init__(
        self, runner: Callable[[Recording, object], None], rules: Rules, inputs: TrackedInputs
    ) -> None:
        super().__init__(runner, rules, inputs)
        self._tracker, self._slopes = inputs.tracker, inputs.slopes
        # The slopes of a trace's sizes, by their indices.
        self._size_slopes: dict[int, int] = {}
        self._checked: dict[Hashable, tuple[Call, list[int]]] = {}
        self._met_growth = self._allows_growth = False

    def slopes_of(self, x: object) -> Slopes | None:
        if type(x) is Pending and x.recording is self:
            return self._slopes.get(x.number)
        return self._tracker.slopes_of(x)

    def _describe(self, x: Tensor) -> Layout:
        if not self._allows_growth and (type(x) is Length or self.slopes_of(x)):
            self._met_growth = True
            raise UnknownArgument
        return super()._describe(x)

    def note(self, function: Function, args: Args, kwargs: Kwargs | None) -> Any:
        self._met_growth = False
        for x in (*args, *kwargs.values()) if kwargs else args:
            self._met_growth |= type(x) is Pending and x.number in self._slopes
        result = NOT_NOTED if self._met_growth else super().note(function, args, kwargs)
        if not self._met_growth:
            return result
        now = map_leaves(as_it_is_now, (args, kwargs))
        return self._note_growing(
            function, args, kwargs or {}, partial(super().note, function, *now)
        )

    def note_product(self, op: Callable[..., Tensor], args: Args) -> Any:
        note = partial(super().note_product, op, args)
        return self._note_growing(op, args, {}, note) if self.slopes_of(args[0]) else note()

    def _as_growing(self, leaf: object) -> object:
        if isinstance(leaf, Tensor):
            return _GrowingLayout(as_layout(leaf), self.slopes_of(leaf))
        return leaf.growth if type(leaf) is Length else leaf

    def _note_growing(
        self, function: Function, args: Args, kwargs: Kwargs, note: Callable[[], object]
    ) -> Any:
        """Defers a call through `note`, and works out how its results grow."""
        # Before the call, which may give a tensor another number.
        given = map_leaves(self._as_growing, (tuple(args), kwargs))
        try:
            self._allows_growth = True
            result = note()
        finally:
            self._allows_growth = False
        if result is NOT_NOTED:
            return result

        # Each layer repeats the call, and the horizon only comes nearer.
        key = function, signature(given, lambda leaf: leaf)
        if key not in self._checked:
            self._checked[key] = self._call_and_slopes(function, given)
        call, slopes = self._checked[key]
        if call.steps:
            self._keep_slopes(call, slopes)
        return result

    def _call_and_slopes(self, function: Function, given: object) -> tuple[Call, list[int]]:
        def call_after(tokens: int) -> Any:
            return lifted(function, *map_leaves(lambda leaf: _after(leaf, tokens), given))

        def numbers_after(tokens: int) -> list[int] | None:
            then = call_after(tokens)
            is_alike = then and (then.outline, then.result) == (call.outline, call.result)
            return _numbers_in(then) if is_alike else None

        call = call_after(0)
        return call, self._tracker.even_slopes(_numbers_in(call), numbers_after)

    def _keep_slopes(self, call: Call, slopes: list[int]) -> None:
        """Stores the last call's slopes, which come in the order of `_numbers_in`."""
        size_slopes = slopes[: len(call.sizes)]
        rest = iter(slopes[len(call.sizes) :])
        if any(size_slopes):
            first = sum(len(earlier.sizes) for earlier in self.calls[:-1])
            self._size_slopes.update(enumerate(size_slopes, first))
        results = call.layouts[call.operand_count :]
        for number, layout in enumerate(results, self.result_count - len(results)):
            if any(its_slopes := tuple(next(rest) for _ in layout.shape)):
                self._slopes[number] = its_slopes
                self._tracker.horizon.keep_sizes(layout.shape, its_slopes)

    def _growing_sizes(self, trace: Trace, sized: SizedPlan) -> list[Growing]:
        def sizes_after(tokens: int) -> list[int] | None:
            layouts, sizes = list(trace.layouts), list(trace.sizes)
            for number, slopes in self._slopes.items():
                index = trace.index_of(number)
                layouts[index] = grown(layouts[index], slopes, tokens)
            for index, slope in self._size_slopes.items():
                sizes[index] += slope * tokens
            return sized.plan.size_guards.sizes_for(layouts, sizes)

        slopes = [0] * len(sized.sizes)
        if self._slopes or self._size_slopes:
            slopes = self._tracker.even_slopes(sized.sizes, sizes_after)
        return [*map(Growing, sized.sizes, slopes)]

    def add_to_journal(self, trace: Trace, sized: SizedPlan, held: list[Pending]) -> None:
        """Adds a step that runs the recording's plan."""
        tracker, plan, tensors = self._tracker, sized.plan, self.inputs.originals
        sizes = [*map(tracker.size, self._growing_sizes(trace, sized))]
        results = tuple(tracker.track(x, self._slopes.get(x.number)).slot for x in held)
        if tracker.horizon.reason:
            return
        operands = [self.inputs.slots.get(index, x) for index, x in enumerate(tensors)]
        inputs = tuple(plan.inputs_among(operands, sizes))
        tracker.steps.append(
            Step(plan.with_weights(tensors), inputs, results=results, gives_list=True)
        )
        tracker.relied_on += [tensors[index] for pair in plan.equal_inputs for index in pair]
