"""Runs one call of a model's own Python, and notes its ops in place of computing them.

A quantized layer begins a recording, and every op on a pending tensor joins it. Ops on other
tensors run at once. The recording runs when a value is needed, and when the call ends.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graph_quant._support.calls import Args, Function, Kwargs, leaves_of
from graph_quant._support.compat import torch_dispatch, torch_ops, torch_trees
from graph_quant._support.compat.torch_ops import OpOverload
from graph_quant._support.errors import GraphQuantError
from graph_quant._support.tracing import tracing
from graph_quant.eager import deferral
from graph_quant.eager.gradients import has_wanted_leaf, stayed_in_float
from graph_quant.eager.libraries import has_users_hooks
from graph_quant.engine import pending
from graph_quant.engine.fusing import unfused
from graph_quant.engine.inputs import Inputs, KnownWeights, has_plain_memory
from graph_quant.engine.lifting import name_of
from graph_quant.engine.pending import NOT_NOTED, Pending, dispatch_now, has_gradient
from graph_quant.engine.plans import Plans, SizedPlan
from graph_quant.engine.recording import Recording, Rules
from graph_quant.engine.trace import Trace
from graph_quant.graph.nodes import aten
from graph_quant.ops import native

Result = TypeVar("Result")
NEEDS_GRADIENT = "calls that may need a gradient; use torch.no_grad()"
_READS_MEMORY = "native code in this model takes a tensor's memory without telling torch"
# These change their running statistics, which their schemas do not say.
_UNDECLARED_WRITERS = (aten.batch_norm, aten.native_batch_norm, aten.instance_norm)


def may_write_to(op: OpOverload, args: Args, kwargs: Kwargs) -> list[Tensor] | None:
    """Returns the tensors that an op may write to, or None if there is no telling."""
    if getattr(op, "namespace", None) not in ("aten", "prim", "graph_quant"):
        return None
    if op.overloadpacket in _UNDECLARED_WRITERS:
        given = torch_ops.named_arguments(op, args, kwargs)
        return None if given.get("training") or given.get("use_input_stats") else []
    written = torch_ops.written_arguments(op, lambda: torch_ops.named_arguments(op, args, kwargs))
    return [x for x in written if isinstance(x, Tensor)]


class _Barrier(torch_ops.OpWatcher):
    """A dispatch mode that calls `before_op` ahead of each op that runs at once.

    Most recordings copy their inputs, and need none. A journal and a cache that grows in place do.
    """

    def __init__(self, before_op: Callable[[OpOverload, Args, Kwargs], None] | None) -> None:
        self.before_op = before_op

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Makes a part of the model that is under `torch.compile` run as it is."""
        return False

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        with torch_dispatch.without_function_modes():
            if self.before_op:
                self.before_op(op, args, kwargs)
            return dispatch_now(op, args, kwargs) if Pending in types else op(*args, **kwargs)

    def close(self) -> None:
        torch_dispatch.pop_dispatch_mode(self)
        self.before_op = None


class _Declining:
    """The recorder of a call that runs eagerly, which keeps the call's parts from recording."""

    def note_product(self, op: Callable[..., Tensor], args: tuple[object, ...]) -> None:
        return None

    def note_rows(self, rows: Tensor) -> None:
        return None


class _FloatConvolutions(TorchFunctionMode):
    """A mode that lets a float `conv2d` begin a recording, since a CNN often starts with one."""

    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        is_first = func is torch.conv2d and Pending not in types
        if is_first and not any(x.requires_grad for x in args[:1]):
            with torch_dispatch.without_function_modes():
                recording = self._recorder.open_recording()
                result = NOT_NOTED if recording is None else recording.note(func, args, kwargs)
            if result is not NOT_NOTED:
                return result
        return func(*args, **(kwargs or {}))


DECLINING = _Declining()


def call_eagerly(function: Callable[[], Result]) -> Result:
    try:
        deferral.thread.recorder = DECLINING
        return function()
    finally:
        deferral.thread.recorder = None


def is_inside_a_call() -> bool:
    """Whether this thread is inside a compiled module, or something that follows its ops."""
    return deferral.thread.recorder is not None or torch_dispatch.has_watcher()


def is_switched_off() -> bool:
    """Whether compiled models run uncompiled. Without the kernels, fusing would only cost time."""
    return os.environ.get("TORCH_COMPILE_DISABLE") == "1" or native.current_path() == native.FLOAT


def can_record(plans: Plans) -> bool:
    """Whether the call that is about to begin may be recorded."""
    if is_switched_off():
        return False
    if torch_dispatch.is_autocast_enabled():
        plans.note("calls under autocast; load the model in bfloat16 instead")
        return False
    return not plans.is_resting()


class Recorder:
    """The recorder of one call, which begins and runs its recordings.

    `returns_to_caller` says that no more of the model's code reads the call's results.
    `owned_cache` has the addresses of a KV cache's tensors, if the caller owns that cache. They are
    not copied, and grow in place.
    """

    always_has_barrier = False

    def __init__(
        self,
        plans: Plans,
        *,
        returns_to_caller: bool = False,
        owned_cache: Collection[int] | None = None,
    ) -> None:
        self.plans, self._returns_to_caller = plans, returns_to_caller
        self._grows_caches = owned_cache is not None
        self.uncopied = owned_cache or ()
        self.recording: Recording | None = None
        # Whether ops may wait though gradients are on, since none of their inputs wants one.
        self.ignores_gradients = False
        self._has_ended = self._is_interrupted = False
        # These see every torch function that the call makes, the last of them first.
        self.modes: list[TorchFunctionMode] = []
        if plans.has_float_convolutions:
            self.modes.append(_FloatConvolutions(self))
        self.has_fused = False
        # After recordings that were a loss, ever more layers run before the next one begins.
        self._losses_in_a_row = self._layers_to_skip = 0
        self.weights: KnownWeights = {}
        has_barrier = self.always_has_barrier or self.uncopied
        self._barrier = _Barrier(self.before_op) if has_barrier else None
        self._unsettled: list[Pending] = []

    def call(self, function: Callable[[], Result]) -> Result:
        try:
            try:
                self._open()
                result = function()
            finally:
                self._close()
            self._has_ended = True
            self._end()
        except BaseException as error:
            # Again, since an interrupt may have cut the first short.
            self._close()
            self._has_ended = False
            self._is_interrupted = not isinstance(error, Exception)
            # A hook or a cache may have kept a tensor. If that fails too, so does its next use.
            with contextlib.suppress(Exception):
                self._end()
            if torch_dispatch.needs_real_tensors(error):
                self.plans.stop_recording(_READS_MEMORY)
                raise GraphQuantError(
                    f"{_READS_MEMORY}. The model now runs uncompiled, so call it again"
                ) from error
            raise
        return result

    def _open(self) -> None:
        deferral.thread.recorder = self
        if self._barrier:
            torch_dispatch.push_dispatch_mode(self._barrier)
        for mode in self.modes:
            torch_dispatch.push_function_mode(mode)

    def _close(self) -> None:
        for mode in reversed(self.modes):
            torch_dispatch.pop_function_mode(mode)
        if self._barrier:
            self._barrier.close()
        pending.thread.note = deferral.thread.recorder = None

    def _end(self) -> None:
        if (recording := self.recording) is not None:
            recording.run()
        for x in self._unsettled:
            if type(x) is Pending:
                pending.settle(x)
        self._unsettled.clear()
        self.plans.weights = self.weights

    def before_op(self, op: OpOverload, args: Args, kwargs: Kwargs) -> None:
        """Runs the recording first, if this op may write to one of its inputs."""
        if (recording := self.recording) is None:
            return
        written = may_write_to(op, args, kwargs)
        # `numpy()` and `data` detach a tensor, and then give its memory away.
        if op is aten.detach.default and has_plain_memory(args[0]):
            written = [x for x in args[:1] if x.data_ptr() in self.uncopied]
        is_harmless = written is not None and all(
            has_plain_memory(x) and not recording.inputs.share_memory_with(x) for x in written
        )
        if not is_harmless:
            recording.run(op)

    def new_recording(self, rules: Rules) -> Recording:
        return Recording(self._run, rules, Inputs(self.plans.weights, self.weights, self.uncopied))

    def _begin(self) -> Recording | None:
        """Begins a recording, or returns None if no op may be deferred here."""
        own_modes = int(self._barrier is not None)
        has_other_mode = torch_dispatch.dispatch_mode_count() != own_modes
        wants_gradients = torch.is_grad_enabled() and not self.ignores_gradients
        if wants_gradients or torch_dispatch.is_transformed() or has_other_mode:
            return None
        rules = Rules(
            is_inference=torch.is_inference_mode_enabled(),
            dispatch_modes=own_modes,
            ignores_gradients=self.ignores_gradients,
            # To see which positions a model reads, though an index's error then comes late.
            takes_indexing=self.plans.config.skip_padding,
        )
        self.recording = self.new_recording(rules)
        pending.thread.note = self.recording.note
        return self.recording

    def open_recording(self) -> Recording | None:
        """Returns the recording that a quantized layer is to join, and begins one if needed."""
        if self.recording is not None and self.recording.is_full:
            self.recording.run()
        if self._layers_to_skip:
            self._layers_to_skip -= 1
            return None
        return self.recording or self._begin()

    def note_product(self, op: Callable[..., Tensor], args: Args) -> Tensor | None:
        with torch_dispatch.without_function_modes():
            recording = self.open_recording()
            result = NOT_NOTED if recording is None else recording.note_product(op, args)
        return None if result is NOT_NOTED else result

    def note_rows(self, rows: Tensor) -> Tensor | None:
        with torch_dispatch.without_function_modes():
            recording = self.open_recording()
            if recording is None:
                return None
            # Nothing else holds the rows, and the passes drop this clone.
            recording.inputs.uncopied.add(address := rows.data_ptr())
            result = recording.note(torch.clone, (rows,), None)
            recording.inputs.uncopied.discard(address)
        return None if result is NOT_NOTED else result

    def plan_for(self, trace: Trace, recording: Recording, held: list[Pending]) -> SizedPlan:
        # What the passes call is not the model's code.
        with tracing(None):
            return self.plans.plan_for(trace, recording.inputs.tensors)

    def after_run(self, held: list[Pending]) -> None:
        self._unsettled += [x for x in held if type(x) is Pending]

    def _run(self, recording: Recording, reason: object) -> None:
        """Computes a recording's held tensors. Any thread may call it, from inside any op."""
        with (
            torch_dispatch.inference_mode(recording.rules.is_inference),
            torch_dispatch.without_function_modes(),
            torch_dispatch.without_dispatch_modes(),
            torch_dispatch.without_autocast(),
        ):
            held = recording.held_tensors()
            values = []
            if held:
                trace = recording.trace(
                    held,
                    is_last=self._has_ended and self._returns_to_caller,
                    grows_caches=self._has_ended and self._grows_caches,
                )
                if self._is_interrupted:
                    sized = SizedPlan(unfused(trace), trace.sizes)
                else:
                    sized = self.plan_for(trace, recording, held)
                self.has_fused |= not sized.is_a_loss
                self._losses_in_a_row = self._losses_in_a_row + 1 if sized.is_a_loss else 0
                self._layers_to_skip = 2**self._losses_in_a_row // 4
                values = sized.plan.run(recording.inputs.tensors, sized.sizes)
            recording.finish(held, values)
            self.recording = None
            self.after_run(held)
        if reason is not None:
            is_native = getattr(reason, "namespace", None) == "prim"
            self.plans.note(f"the plan breaks at {'native code' if is_native else name_of(reason)}")


def _wants_gradient(x: object) -> bool:
    return isinstance(x, Tensor) and has_gradient(x) and not stayed_in_float(x)


def may_be_trained(model: nn.Module, arguments: object) -> bool:
    """Whether the model has hooks, or it or the arguments have a tensor that wants a gradient.

    Such a call is not recorded at all, so that the layers before the trained tensor get their
    gradients too.
    """
    given = torch_trees.tree_flatten(arguments)[0]
    return has_users_hooks(model) or any(map(_wants_gradient, (*given, *model.parameters())))


def without_unwanted_gradients(model: nn.Module, result: object) -> object:
    """Detaches the result of an uncompiled call wherever a recorded one would have no gradient."""
    if type(result) is Tensor and not result.requires_grad:
        return result
    leaves = torch_trees.tree_flatten(result)[0]
    attached = [x for x in leaves if isinstance(x, Tensor) and x.grad_fn]
    if not attached or any(map(has_wanted_leaf, attached)):
        return result
    if has_users_hooks(model) or torch_dispatch.has_watcher():
        return result
    return torch_trees.tree_map(lambda x: x.detach() if isinstance(x, Tensor) else x, result)


class _GradientWatch(TorchFunctionMode):
    """A mode that finds a trained tensor which comes from elsewhere, such as a global."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        func = torch_dispatch.unpatched(func)
        kwargs, recorder = kwargs or {}, self._recorder
        tensors = [x for x in leaves_of((args, kwargs)) if isinstance(x, Tensor)]
        trained = [x for x in tensors if has_gradient(x)] if recorder.ignores_gradients else []
        if not all(map(stayed_in_float, trained)):
            recorder.ignores_gradients = False
            if recorder.recording is not None:
                recorder.recording.run()
            recorder.plans.note(NEEDS_GRADIENT)
        elif trained and torch.is_grad_enabled():
            with torch.no_grad():
                result = func(*args, **kwargs)
            # A view of a parameter requires a gradient even so.
            is_view = type(result) is Tensor and result.requires_grad
            return result.detach() if is_view else result
        return func(*args, **kwargs)


def record_watching_gradients(recorder: Recorder, function: Callable[[], Result]) -> Result:
    if torch.is_grad_enabled():
        recorder.ignores_gradients = True
        recorder.modes.append(_GradientWatch(recorder))
    return recorder.call(function)
