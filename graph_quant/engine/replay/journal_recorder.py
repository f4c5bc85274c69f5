"""Runs one call, and writes down all that it did, so that it can be replayed."""

import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graph_quant._support.calls import Args, Function, Kwargs, leaves_of, map_leaves
from graph_quant._support.compat import torch_dispatch, torch_ops
from graph_quant._support.tensors import collector_paused, storage_of
from graph_quant._support.tracing import tracing
from graph_quant.eager.lazy_weight import ReadOnly
from graph_quant.engine import pending
from graph_quant.engine.layouts import layout_of
from graph_quant.engine.lifting import DESCRIPTIONS, name_of
from graph_quant.engine.pending import NOT_NOTED, Pending
from graph_quant.engine.plans import Plans, SizedPlan
from graph_quant.engine.recorder import Recorder, may_write_to
from graph_quant.engine.recording import Recording, Rules
from graph_quant.engine.replay.call_state import (
    CONSTANTS,
    CallState,
    Growth,
    is_container,
    members_of,
)
from graph_quant.engine.replay.growing_recording import (
    GrowingRecording,
    Slopes,
    Tracked,
    TrackedInputs,
    Tracker,
    grown,
)
from graph_quant.engine.replay.journal import (
    Journal,
    expect_same,
    new_container,
    store,
)
from graph_quant.engine.replay.lengths import Growing, Horizon, Length, as_it_is_now, length_or_int
from graph_quant.engine.replay.model_guard import Functions, function_tracer
from graph_quant.engine.trace import Trace
from graph_quant.graph.nodes import aten
from graph_quant.program.program import Slot, Step

_SIZE_READERS = frozenset({"shape", "size", "numel", "nelement", "__len__"})
# A cache's strides change as it grows.
_STRIDE_READERS = frozenset({"stride", "is_contiguous"})
_CASTS = frozenset({"to", "float", "long", "bool", "type_as"})
_VIEWS = frozenset(
    {"__getitem__", "expand", "permute", "squeeze", "transpose", "unsqueeze", "view"}
)
# With a quantized layer's weight, these come back through that layer.
_PRODUCTS = frozenset({"linear", "matmul", "mm", "addmm", "conv1d", "conv2d"})
_ABSENT = object()


class _Op(NamedTuple):
    """An op that ran, with its arguments."""

    op: torch_ops.OpOverload
    args: Args
    kwargs: Kwargs


def _changes_a_shape(call: _Op) -> bool:
    tags = getattr(call.op, "tags", ())
    return torch.Tag.inplace_view in tags and call.op is not aten.detach_.default


def _depends_on_values(call: _Op) -> bool:
    """Whether it gives Python a value, or a shape that comes from values."""
    if call.op is aten.index.Tensor:
        return any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in call.args[1])
    tags = getattr(call.op, "tags", ())
    return torch.Tag.data_dependent_output in tags or torch.Tag.dynamic_output_shape in tags


def _by_identity(leaf: object) -> object:
    return ("tensor", id(leaf)) if isinstance(leaf, Tensor) else leaf


def _tensors_in(result: object) -> list[Tensor]:
    items = result if isinstance(result, list | tuple) else [result]
    return [x for x in items if isinstance(x, Tensor)]


def _address(x: Tensor) -> int | None:
    return x.untyped_storage().data_ptr() if type(x) is Tensor and not x.is_sparse else None


class _Mode(TorchFunctionMode):
    def __init__(self, see: Callable[[Function, Sequence[type], Args, Kwargs], object]) -> None:
        super().__init__()
        self._see = see

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return self._see(torch_dispatch.unpatched(func), types, args, kwargs or {})


class JournalRecorder(Recorder):
    """A recorder that also adds each plan, and each function that runs at once, to a program."""

    recording: GrowingRecording | None
    # The barrier also shows the ops that no function accounts for.
    always_has_barrier = True

    def __init__(
        self,
        plans: Plans,
        horizon: Horizon,
        *,
        has_cache: bool,
        returns_to_caller: bool = False,
        owned_cache: Collection[int] | None = None,
    ) -> None:
        super().__init__(plans, returns_to_caller=returns_to_caller, owned_cache=owned_cache)
        self.modes.insert(0, _Mode(self._see))
        self._has_cache = has_cache
        self.tracker = Tracker(horizon)
        self.horizon = horizon
        # For each function that ran at once, the storages that it wrote to.
        self.writes: dict[Step, set[int]] = {}
        self.has_had_effect = False
        # The storages that the call has made.
        self._own_storages: set[int | None] = set()
        self._views: dict[object, Tracked] = {}
        # The ops of the function that is running at once.
        self._ops: list[_Op] | None = None

    def new_recording(self, rules: Rules) -> Recording:
        inputs = TrackedInputs(self.plans.weights, self.weights, self.uncopied, self.tracker)
        return GrowingRecording(self._run, rules, inputs)

    def open_recording(self) -> Recording | None:
        return None if self._ops is not None else super().open_recording()

    def _slopes_of(self, x: object) -> Slopes | None:
        return (self.recording or self.tracker).slopes_of(x)

    def _see(self, function: Function, types: Sequence[type], args: Args, kwargs: Kwargs) -> Any:
        name = name_of(function)
        if name in DESCRIPTIONS and args and isinstance(args[0], Tensor):
            if name in _SIZE_READERS and (slopes := self._slopes_of(args[0])):
                return self._read_size(name, slopes, *args, **kwargs)
            if name not in _STRIDE_READERS:
                return function(*args, **kwargs)
        if name in _PRODUCTS and any(issubclass(kind, ReadOnly) for kind in types):
            return function(*args, **kwargs)
        # An op on real tensors alone runs at once.
        result = NOT_NOTED
        if Pending in types and self.recording is not None:
            result = self.recording.note(function, args, kwargs)
        return self._run_now(function, args, kwargs) if result is NOT_NOTED else result

    def _read_size(self, name: str, slopes: Slopes, x: Tensor, dim: int | None = None) -> object:
        shape = x.known.shape if type(x) is Pending else x.shape
        sizes = [length_or_int(*axis, self.horizon) for axis in zip(shape, slopes, strict=True)]
        if name in ("shape", "size"):
            return torch.Size(sizes) if dim is None else sizes[dim]
        if name == "__len__":
            return int(sizes[0])
        return math.prod(sizes)

    def plan_for(self, trace: Trace, recording: Any, held: list[Pending]) -> SizedPlan:
        sized = super().plan_for(trace, recording, held)
        with tracing(None):
            recording.add_to_journal(trace, sized, held)
        return sized

    def after_run(self, held: list[Pending]) -> None:
        super().after_run(held)
        self._own_storages.update(_address(x) for x in held if type(x) is Tensor)

    def before_op(self, op: torch_ops.OpOverload, args: Args, kwargs: Kwargs) -> None:
        if self._ops is None:
            self.horizon.end("it calls TorchScript or other native code")
            self.has_had_effect = True
        else:
            self._ops.append(_Op(op, args, kwargs))
        super().before_op(op, args, kwargs)

    def _has_effect(self, call: _Op) -> bool:
        if call.op is aten.detach_.default:
            return False
        written = may_write_to(*call)
        if written is None or not self._own_storages.issuperset(map(_address, written)):
            return True
        return torch_ops.draws_random_numbers(call.op, lambda: torch_ops.named_arguments(*call))

    def _call_aside(self, function: Function, args: Args, kwargs: Kwargs) -> tuple[Any, list[_Op]]:
        """Calls a function without recording it. Returns the result, and the ops that made it."""
        ops: list[_Op] = []
        note = pending.thread.note
        try:
            self._ops, pending.thread.note = ops, None
            return pending.call_now(function, args, kwargs), ops
        finally:
            self._ops, pending.thread.note = None, note

    def _run_now(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Calls a function that cannot be deferred, and adds a step and a guard for it."""
        result, ops = self._call_aside(function, *map_leaves(as_it_is_now, (args, kwargs)))
        operands = [x for x in leaves_of((args, kwargs)) if isinstance(x, Tensor)]
        made = _tensors_in(result)
        new_storages = {*map(_address, made)} - {None, *map(_address, operands)}
        self._own_storages |= new_storages
        has_effect = any(self._has_effect(op) for op in ops)
        gives_values = bool(operands) and not (made or result is None)
        self._check(ops, has_effect=has_effect, gives_values=gives_values)
        is_idle_cast = (
            name_of(function) in _CASTS and result is args[0] and not kwargs.get("memory_format")
        )
        if self.horizon.reason or is_idle_cast or not (operands or made):
            return result
        templates = map_leaves(self.tracker.template_of, (args, kwargs))
        # Each layer takes the same views of a mask or of a table of positions.
        is_view = type(result) is Tensor and not new_storages and name_of(function) in _VIEWS
        key = (function, repr(map_leaves(_by_identity, templates))) if is_view else None
        if key in self._views:
            self.tracker.track_as(result, self._views[key])
            return result
        slopes = self._result_slopes(function, args, kwargs, made, has_effect=has_effect)
        args, kwargs = templates
        gives_list = isinstance(result, list | tuple) and bool(made)
        items = list(result) if gives_list else [result]
        slots = tuple(self.tracker.new_slot() for _ in items)
        step = Step(function, args, kwargs, slots, gives_list=gives_list, has_effect=has_effect)
        self.writes[step] = {storage_of(x) for op in ops for x in may_write_to(*op) or ()}
        self.tracker.steps.append(step)
        axes = iter(slopes)
        self.tracker.expect(
            slots, [self._expected(x, slot, axes) for x, slot in zip(items, slots, strict=True)]
        )
        if is_view and (tracked := self.tracker.tracked(result)):
            self._views[key] = tracked
        return result

    def _check(self, ops: list[_Op], *, has_effect: bool, gives_values: bool) -> None:
        """Ends the horizon if a function that ran these ops cannot be replayed."""
        has_gradients = torch.is_grad_enabled() and not self.ignores_gradients
        if has_gradients or torch_dispatch.is_autocast_enabled():
            self.horizon.end("it turns gradients or autocast on")
        if any(map(_changes_a_shape, ops)):
            self.horizon.end("it changes a tensor's shape in place")
        if has_effect and not self._has_cache:
            # Its order among the waiting ops would depend on which arguments share their memory.
            self.horizon.end("it writes to a tensor, or draws random numbers")
        self.has_had_effect |= has_effect
        if self.has_had_effect and (gives_values or any(map(_depends_on_values, ops))):
            # There would be no way back if the value were another.
            self.horizon.end("it reads a value after it has written to its cache")

    def _result_slopes(
        self,
        function: Function,
        args: Args,
        kwargs: Kwargs,
        made: list[Tensor],
        *,
        has_effect: bool,
    ) -> list[int]:
        """Returns the slopes of all the axes of `made`, by a call on longer stand-ins."""
        now = [size for x in made for size in x.shape]
        if not any(type(x) is Length or self._slopes_of(x) for x in leaves_of((args, kwargs))):
            return [0] * len(now)
        if has_effect or name_of(function).startswith("as_strided"):
            self.horizon.end("it writes to a tensor that grows, or reads its memory")

        def numbers_after(tokens: int) -> list[int] | None:
            def later(leaf: Any) -> object:
                if slopes := self._slopes_of(leaf):
                    return grown(layout_of(leaf), slopes, tokens).zeros()
                if self.tracker.tracked(leaf):
                    return leaf.clone()
                return leaf.growth.after(tokens) if type(leaf) is Length else leaf

            try:
                with torch_dispatch.without_dispatch_modes():
                    given = map_leaves(later, (args, kwargs))
                result, _ = self._call_aside(function, *given)
                return [size for x in _tensors_in(result) for size in x.shape]
            except (RuntimeError, IndexError):
                return None

        return self.tracker.even_slopes(now, numbers_after) if now else []

    def _expected(self, value: object, slot: Slot, slopes: Iterator[int]) -> object:
        """Returns what a replay must find in that slot."""
        if isinstance(value, Tensor):
            return self.tracker.track(value, tuple(next(slopes) for _ in value.shape), slot).like
        for leaf in leaves_of(value):
            if type(leaf) not in CONSTANTS:
                self.horizon.end(f"it turns a tensor into {type(leaf).__name__}")
        # The model may go on to change a list.
        return map_leaves(lambda leaf: leaf, value) if type(value) is list else value


def _items(holder: Any) -> list[tuple[Any, Any]]:
    return list(holder.items() if isinstance(holder, dict) else enumerate(holder))


def _with_numbers(value: Any) -> object:
    if type(value) not in (tuple, torch.Size):
        return as_it_is_now(value)
    items = [*map(_with_numbers, value)]
    return value if all(map(operator.is_, items, value)) else type(value)(items)


def _put_numbers_in(holder: Any) -> bool:
    """Replaces each `Length` in a dict or a list by its number. Returns whether there was one."""
    if isinstance(holder, tuple):
        return False
    plain = ((key, value, _with_numbers(value)) for key, value in _items(holder))
    changes = {key: number for key, value, number in plain if number is not value}
    for key, number in changes.items():
        holder[key] = number
    return bool(changes)


class JournaledCall:
    """One call under a `JournalRecorder`, in which each size that will grow is a `Length`."""

    def __init__(self, recorder: JournalRecorder, state: CallState, growth: Growth) -> None:
        self._recorder, self.state, self._growth = recorder, state, growth
        self._tracker, self.horizon = recorder.tracker, recorder.horizon
        self.functions: Functions = {}
        self.ran_other_code = False
        self._holders = [*map(members_of, state.containers)]
        self._before = [_items(holder) for holder in self._holders]
        slots = [self._tracker.add_input(str(key)) for key in state.keys]
        self._tracker.expect(
            slots, [self._expected(index, slot) for index, slot in enumerate(slots)]
        )
        self._after = self._before
        self._built: set[int] = set()

    def _expected(self, index: int, slot: Slot) -> object:
        """Returns what a replay must find as that value of the call's state."""
        value, key = self.state.values[index], self.state.keys[index]
        if twin := self._tracker.tracked(value):
            self._tracker.guard(expect_same, slot, twin.slot)
            return twin.like
        if isinstance(value, Tensor):
            growing = self._growth.axis_of(value, key)
            slopes = tuple(int(axis == growing) for axis in range(value.dim()))
            return self._tracker.track(value, slopes, slot).like
        if self._growth.counts_tokens(value, key):
            self.state.holders[index][key] = length_or_int(value, 1, self.horizon)
            return Growing(value, 1)
        return value

    def _see_other_code(self, name: str) -> None:
        self.ran_other_code = True
        self.horizon.end(f"it calls {name}")

    def run(self, model: nn.Module, record: Callable[[], object]) -> object:
        """Makes the call, and leaves no `Length` in the model, the arguments or the result."""
        tracer = function_tracer(self.functions, self._see_other_code)
        try:
            # The collector's callbacks and finalizers would count as the model's code.
            with collector_paused(), tracing(tracer):
                result = record()
        finally:
            self._after = [_items(holder) for holder in self._holders]
            for holder in self._holders:
                _put_numbers_in(holder)
            if [part for part in model.modules() if _put_numbers_in(vars(part))]:
                self.horizon.end("it changes the model")
        box = [result]
        if [x for x in CallState(box).containers if _put_numbers_in(members_of(x))]:
            self.horizon.end("it returns a length")
        return box[0]

    def undo(self) -> bool:
        """Puts the arguments back as they were. Returns False if the call may have done more."""
        if self.ran_other_code or self._recorder.has_had_effect or not self._growth.position:
            return False
        for holder, before in zip(self._holders, self._before, strict=True):
            if isinstance(holder, list):
                holder[:] = [value for _, value in before]
            elif isinstance(holder, dict):
                for key in holder.keys() - dict(before).keys():
                    dict.__delitem__(holder, key)
                for key, value in before:
                    if holder.get(key, _ABSENT) is not value:
                        holder[key] = value
        return True

    def _template(self, value: object) -> object:
        """Adds the steps that build a returned or stored value, and returns what stands for it."""
        kind: Any = type(value)
        for index, container in enumerate(self.state.containers):
            if value is container:
                return self._tracker.call(operator.getitem, self._tracker.containers, index)
        is_output = isinstance(value, dict) and hasattr(kind, "__dataclass_fields__")
        is_object = is_container(kind) and not isinstance(value, dict | list | tuple)
        if is_object and id(value) in self._built:
            self.horizon.end(f"it returns one {kind.__name__} in two places")
        elif kind in (dict, list, tuple) or is_output or is_object:
            self._built.add(id(value))
            items = _items(members_of(value))
            templates = {key: self._template(item) for key, item in items}
            return self._tracker.call(new_container, kind, templates)
        elif not (kind in CONSTANTS or kind is Length or isinstance(value, Tensor | type)):
            self.horizon.end(f"it makes a {kind.__name__}")
        return self._tracker.template_of(value)

    def _store_changes(self) -> None:
        """Adds a step for each value that the call has put into a container that it was given."""
        for index, holder in enumerate(self._holders):
            before, after = dict(self._before[index]), dict(self._after[index])
            keeps_keys = before.keys() <= after.keys()
            if not keeps_keys or (isinstance(holder, list) and len(before) != len(after)):
                self.horizon.end("it rebuilds one of its arguments")
            for key in (key for key, x in after.items() if x is not before.get(key, _ABSENT)):
                value = self._template(after[key])
                self._tracker.call(
                    store, self._tracker.containers, index, key, value, has_effect=True
                )

    def as_journal(self, result: object) -> Journal | None:
        """Returns the journal, or None if the call cannot be replayed. The horizon says why."""
        if self.horizon.reason:
            return None
        self._store_changes()
        outputs = self._template(result)
        if self.horizon.reason:
            return None
        program = self._tracker.build(outputs)
        position = self._growth.position
        lengths = range(position - self.horizon.fewer, position + self.horizon.more + 1)
        return Journal(program, position, lengths, self._tracker.relied_on)
