"""The calls that wait to be run together.

`note` runs for every op of every compiled call, and each Python call in it costs a small model
about 1%. So it is written out in one piece.
"""

import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from sys import getrefcount
from typing import Any, NamedTuple
from weakref import getweakrefcount

from torch import Tensor, is_grad_enabled, is_inference_mode_enabled

from graph_quant._support.calls import Args, Function, Kwargs, map_leaves
from graph_quant._support.compat import torch_dispatch
from graph_quant._support.compat.torch_dispatch import dispatch_mode_count, is_autocast_enabled
from graph_quant.engine.inputs import Inputs
from graph_quant.engine.layouts import (
    SELF_DESCRIBING,
    Layout,
    UnknownArgument,
    layout_of,
    signature,
)
from graph_quant.engine.lifting import Call, lifted
from graph_quant.engine.memo import Memo
from graph_quant.engine.pending import NOT_NOTED, Pending, deliver
from graph_quant.engine.trace import Trace
from graph_quant.ops import ops
from graph_quant.program.program import Slot

_EXPERTS = ops.experts.default
_MOST_CALLS = 20_000
# Calls this long after a product cannot fuse with it, so they run at once.
_MOST_CALLS_AFTER_A_PRODUCT = 96
_MOST_SPARE_TENSORS, _OWN_ATTRIBUTES = 8, 3
# Lifted calls, by a function and the signatures of its arguments.
_calls: Memo[Hashable, Call] = Memo(2**13)


def _references_to_an_unused_item() -> int:
    """Returns the reference count of `items[index]` if only the list holds the item.

    Callers count that way too, since a tracer may copy variables and so add references.
    """
    items = [object()]
    return getrefcount(items[0])


# Native code that holds a tensor counts as a reference too.
_UNUSED = _references_to_an_unused_item()


def as_layout(leaf: object) -> Any:
    if type(leaf) is Pending:
        return leaf.known
    return layout_of(leaf) if isinstance(leaf, Tensor) else leaf


def _lift(key: Hashable, function: Function, args: Args, kwargs: Kwargs | None) -> Call | None:
    if not torch_dispatch.is_torchs_own(function):
        return None
    call = lifted(function, *map_leaves(as_layout, (tuple(args), kwargs or {})))
    return call and _calls.keep(key, call)


class Rules(NamedTuple):
    """The modes and settings that hold for all the calls of one recording."""

    is_inference: bool
    # How many dispatch modes the recorder has itself.
    dispatch_modes: int
    # Whether ops may wait though gradients are on, since none of their inputs wants one.
    ignores_gradients: bool
    takes_indexing: bool


class Recording:
    """A list of deferred calls. Its inputs are numbered -1, -2, ... and its results 0, 1, ..."""

    def __init__(
        self, runner: Callable[["Recording", object], None], rules: Rules, inputs: Inputs
    ) -> None:
        self._runner, self.rules, self.inputs = runner, rules, inputs
        # Another thread may ask for a value while this one is still recording.
        self._lock = threading.RLock()
        self.has_run = False
        self.calls: list[Call] = []
        self._operands: list[int] = []
        self.result_count = 0
        self._calls_allowed = _MOST_CALLS_AFTER_A_PRODUCT
        # The numbers of the operands of the call that is being noted.
        self._numbers: list[int] = []
        # The tensors that were made for results: all of them, and the latest of each layout.
        self._tensors: list[Pending] = []
        self._spare: defaultdict[Layout, list[Pending]] = defaultdict(list)
        # For each result that is a view, the one in whose memory it lies.
        self._bases: dict[int, int] = {}

    def run(self, reason: object = None) -> None:
        """Runs the calls, unless they have run. `reason` is the function that needs a value."""
        with self._lock:
            if not self.has_run:
                self._runner(self, reason)

    @property
    def is_full(self) -> bool:
        return len(self.calls) >= _MOST_CALLS or self.inputs.are_too_large

    def _modes_differ(self) -> bool:
        return (
            (is_grad_enabled() and not self.rules.ignores_gradients)
            or dispatch_mode_count() != self.rules.dispatch_modes
            or is_inference_mode_enabled() != self.rules.is_inference
            or is_autocast_enabled()
        )

    def _describe(self, x: Tensor) -> Layout:
        """Returns a tensor's layout, and lists the tensor among the call's operands."""
        if type(x) is Pending and x.recording is self:
            layout, number = x.known, x.number
        else:
            layout, number = self.inputs.add(x)
        self._numbers.append(number)
        return layout

    def note_product(self, op: Callable[..., Tensor], args: Args) -> Any:
        """Defers a quantized layer's call as `note` would, but with one key for all its weights."""
        with self._lock:
            if self.has_run or self._modes_differ():
                return NOT_NOTED
            self._calls_allowed = len(self.calls) + _MOST_CALLS_AFTER_A_PRODUCT
            self._numbers = []
            numbers = self._numbers
            try:
                layout = self._describe(args[0])
                # Only experts have a second input, which is their indices.
                has_indices = op is _EXPERTS
                layer = self.inputs.add_layer(op, args[:-1] if has_indices else args, numbers)
                if has_indices:
                    layer = layer, self._describe(args[-1])
            except UnknownArgument:
                return NOT_NOTED
            call = _calls.get((layout, layer)) or _lift((layout, layer), op, args, None)
            return NOT_NOTED if call is None else self._add(call, numbers)

    def note(self, function: Function, args: Args, kwargs: Kwargs | None) -> Any:
        """Defers a call and returns its result, or returns NOT_NOTED if it must run now."""
        with self._lock:
            if self.has_run or self._modes_differ():
                return NOT_NOTED
            self._numbers = []
            numbers = self._numbers
            parts: list[Hashable] = [function, tuple(kwargs) if kwargs else None]
            try:
                for x in (*args, *kwargs.values()) if kwargs else args:
                    kind = type(x)
                    if kind is Pending and x.recording is self:
                        parts.append(x.known)
                        numbers.append(x.number)
                    elif kind in SELF_DESCRIBING:
                        parts.append(x)
                    else:
                        parts.append(signature(x, self._describe))
            except UnknownArgument:
                return NOT_NOTED
            key = tuple(parts)
            call = _calls.get(key) or _lift(key, function, args, kwargs)
            if call is None:
                return NOT_NOTED
            if not call.steps:
                return args[0] if type(call.result) is Slot else call.result
            if len(self.calls) >= self._calls_allowed:
                return NOT_NOTED
            if call.is_usual and (not call.views or min(numbers) >= 0):
                return self._add(call, numbers)
            return self._add_unusual(call, numbers, args)

    def _list(self, call: Call, numbers: list[int]) -> int:
        """Appends a call, and returns the offset from its own numbers of results to ours."""
        shift = self.result_count - call.operand_count
        self.result_count = len(call.layouts) + shift
        self.calls.append(call)
        self._operands += numbers
        for view, base in call.views:
            base = numbers[base] if base < call.operand_count else base + shift
            self._bases[view + shift] = self._bases.get(base, base)
        return shift

    def _add(self, call: Call, numbers: list[int]) -> Pending:
        number = call.result.index + self._list(call, numbers)
        layout = call.layouts[call.result.index]
        # Making a tensor costs as much as the rest of noting a call. So each layer takes over
        # those that the layer before has dropped.
        spare = self._spare[layout]
        for index in range(len(spare)):
            if getrefcount(spare[index]) == _UNUSED + 1:
                x = spare[index]
                if not getweakrefcount(x) and len(x.__dict__) == _OWN_ATTRIBUTES:
                    x.number = number
                    return x
        return self._new_tensor(number, layout)

    def _new_tensor(self, number: int, layout: Layout) -> Pending:
        x = torch_dispatch.without_memory(Pending, layout.shape, layout.strides, layout.dtype)
        x.recording, x.number, x.known = self, number, layout
        self._tensors.append(x)
        # A custom autograd function would leave its history on one.
        if not self.rules.ignores_gradients:
            self._spare[layout] = [x, *self._spare[layout][: _MOST_SPARE_TENSORS - 1]]
        return x

    def _add_unusual(self, call: Call, numbers: list[int], args: Args) -> Any:
        # A view of a real tensor must be one too.
        if any(numbers[index] < 0 for index in call.viewed_operands):
            return NOT_NOTED
        if call.has_indices and not self.rules.takes_indexing:
            return NOT_NOTED
        if call.is_in_place:
            if self._has_other_views(args[0]):
                return NOT_NOTED
            self._list(call, numbers)
            args[0].number = self.result_count - 1
            return args[0]
        if type(call.result) is Slot:
            return self._add(call, numbers)
        shift = self._list(call, numbers)
        items = [self._new_tensor(x.index + shift, call.layouts[x.index]) for x in call.result]
        return type(call.result)(items)

    def _has_other_views(self, x: Pending) -> bool:
        base = self._bases.get(x.number, x.number)
        if base == x.number == self.result_count - 1:
            return False
        others = (other for other in self.held_tensors() if other is not x)
        return any(self._bases.get(other.number, other.number) == base for other in others)

    def held_tensors(self) -> list[Pending]:
        """Returns the pending tensors that anything else refers to, ordered by their numbers."""
        held = []
        counts = [getrefcount(self._tensors[index]) for index in range(len(self._tensors))]
        for x, count in zip(self._tensors, counts, strict=True):
            if type(x) is Pending and x.recording is self:
                is_spare = id(x) in map(id, self._spare.get(x.known, ()))
                if count > _UNUSED + is_spare or getweakrefcount(x):
                    held.append(x)
        return sorted(held, key=operator.attrgetter("number"))

    def trace(self, held: list[Pending], *, is_last: bool, grows_caches: bool) -> Trace:
        return Trace(
            tuple(self.calls),
            tuple(self._operands),
            tuple(self.inputs.layouts),
            tuple(self.inputs.activation_indices),
            tuple([x.number for x in held]),
            is_last=is_last,
            grows_caches=grows_caches,
        )

    def finish(self, held: list[Pending], values: list[Tensor]) -> None:
        for x, value in zip(held, values, strict=True):
            deliver(x, value)
        self.has_run = True
        self._tensors.clear()
        self._spare.clear()
        self.inputs.release()
