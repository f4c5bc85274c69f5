"""The steps of one `generate`. Nothing that is learnt here outlives that call."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from graph_quant.engine.arguments import SELF_DESCRIBING, leaves_of, map_leaves
from graph_quant.engine.decoding.call_state import CallState, is_cache
from graph_quant.engine.decoding.lengths import Growing, Length, length_or_int
from graph_quant.engine.decoding.side_effects import ModelState, other_code_finder, tracing
from graph_quant.engine.decoding.step import THE_CACHE, DecodingStep, Diverged
from graph_quant.engine.decoding.step_recorder import StepRecorder
from graph_quant.engine.plans import Plans

# What `step` gives for a call that is to be recorded in the usual way.
NOT_A_STEP: Any = object()
_MOST_STEPS, _MOST_FAILURES = 16, 3
_CONSTANTS = (*SELF_DESCRIBING, bool, float)


def _position(cache: Any) -> int:
    """0 for a cache that does not grow."""
    with contextlib.suppress(Exception):
        length = cache.get_seq_length()
        return length if type(length) is int else 0
    return 0


class _StepInProgress:
    """One call of the model, with Lengths in place of the sizes that will grow."""

    def __init__(self, plans: Plans, kwargs: dict[str, Any], cache: Any) -> None:
        self.recorder, self._kwargs, self._cache = StepRecorder(plans), kwargs, cache
        self._before, self._position = CallState(kwargs), _position(cache)
        self.ran_other_code = False
        tokens = (kwargs.get(name) for name in ("decoder_input_ids", "input_ids", "inputs_embeds"))
        self._end = self._position + next((x.shape[1] for x in tokens if x is not None), 0)

    def _grows(self, x: Tensor, key: object, axis: int) -> bool:
        """A guess. If it is wrong, the step will not fit the next call."""
        if key in ("keys", "values"):
            return axis == 2 and x.shape[axis] == self._position
        is_for_encoder = key == "attention_mask" and "encoder_outputs" in self._kwargs
        return axis == x.dim() - 1 > 0 and x.shape[axis] == self._end and not is_for_encoder

    def _expect(self, place: int, value: Any) -> object:
        recorder, key = self.recorder, self._before.keys[place]
        if isinstance(value, Tensor):
            grows = [self._position and self._grows(value, key, i) for i in range(value.dim())]
            return recorder.tracker.tracked(value) or recorder.tracker.track(
                value, tuple(map(int, grows))
            )
        is_on_cache = self._before.holders[place] is not self._kwargs and isinstance(key, str)
        if type(value) is int and value == self._position > 0 and is_on_cache:
            self._before.set(place, length_or_int(value, 1, recorder.horizon))
            return Growing(value, 1)
        if type(value) not in _CONSTANTS and not hasattr(value, "model_type"):
            recorder.horizon.end(f"it is given a {type(value).__name__}")
        return value

    def _see_other_code(self, name: str) -> None:
        self.ran_other_code = True
        self.recorder.horizon.end(f"it calls {name}")

    def run(self, forward: Callable[..., Any]) -> Any:
        self._expected = [*map(self._expect, *zip(*enumerate(self._before.values), strict=True))]
        try:
            with tracing(other_code_finder(self._see_other_code)):
                return self.recorder.record(functools.partial(forward, **self._kwargs))
        finally:
            self._after = CallState(self._kwargs)
            for place, value in enumerate(self._after.values):
                if type(value) is Length:
                    self._after.set(place, value.growth.start)

    def undo(self) -> None:
        for place, value in enumerate(self._before.values):
            if self._before.holders[place][self._before.keys[place]] is not value:
                self._before.set(place, value)

    def as_step(self, result: Any) -> DecodingStep | None:
        recorder, before, after = self.recorder, self._before, self._after
        if after.skeleton != before.skeleton or not isinstance(result, dict):
            recorder.horizon.end("it adds to its cache's structure, or returns no ModelOutput")
            return None
        fields = map_leaves(
            lambda x: THE_CACHE if x is self._cache else recorder.tracker.template_of(x),
            dict(result),
        )
        if any(hasattr(x, "__dict__") and not isinstance(x, Tensor) for x in _objects_in(fields)):
            recorder.horizon.end("it returns an object of its own")
        changed = [place for place, x in enumerate(after.values) if x is not before.values[place]]
        if any(isinstance(after.holders[place], tuple) for place in changed):
            recorder.horizon.end("it keeps its cache in tuples")
        if not recorder.horizon.tokens:
            return None
        return DecodingStep(
            position=self._position,
            horizon=recorder.horizon.tokens,
            skeleton=before.skeleton,
            expected=self._expected,
            actions=recorder.actions,
            updates={place: recorder.tracker.template_of(after.values[place]) for place in changed},
            result_type=type(result),
            result_fields=fields,
        )


def _objects_in(fields: dict[str, object]) -> list[object]:
    return [x for x in leaves_of(fields) if type(x).__name__ != "Slot"]


class Loop:
    """`has_callbacks` says that the user's code runs between the steps."""

    def __init__(self, model: nn.Module, has_callbacks: bool) -> None:
        self.model, self._has_callbacks = model, has_callbacks
        self._caches: list[weakref.ref[Any]] = []
        self._steps: list[DecodingStep] = []
        self._model_state: ModelState | None = None
        self._failures = self._unused_steps = 0

    def _is_known(self, cache: object) -> bool:
        """The first call on a cache takes the prompt."""
        self._caches = [known for known in self._caches if known() is not None]
        if any(known() is cache for known in self._caches):
            return True
        self._caches.append(weakref.ref(cache))
        return False

    def _fail(self, plans: Plans, reason: str) -> None:
        self._failures += 1
        if self._failures >= _MOST_FAILURES:
            plans.note(f"the model's Python at each token, because {reason}")

    def _replay(self, plans: Plans, kwargs: dict[str, Any], cache: object) -> Any:
        if self._has_callbacks and self._model_state and not self._model_state.is_unchanged():
            self._steps, self._model_state = [], None
        state, position = CallState(kwargs), _position(cache)
        for step in self._steps:
            if frame := step.frame_for(state, position):
                try:
                    result = step.replay(frame, state, cache)
                except Diverged:
                    self._steps.remove(step)
                    self._fail(plans, "it branches on values that change")
                    break
                self._failures = self._unused_steps = 0
                return result
        return NOT_A_STEP

    def _record(self, plans: Plans, forward: Any, kwargs: dict[str, Any], cache: object) -> Any:
        model_state = self._model_state = self._model_state or ModelState(self.model)
        attempt = _StepInProgress(plans, kwargs, cache)
        try:
            result = attempt.run(forward)
        except Exception:
            if attempt.ran_other_code or attempt.recorder.has_had_effect:
                raise
            # Some code may take no Length. If the call itself is at fault, it will fail again.
            attempt.undo()
            self._failures = _MOST_FAILURES
            self._fail(plans, "its Python needs the length as a plain number")
            return NOT_A_STEP
        if not model_state.is_unchanged():
            attempt.recorder.horizon.end("it changes the model's attributes")
            self._steps, self._model_state = [], None
        if step := attempt.as_step(result):
            self._steps = [step, *self._steps][:_MOST_STEPS]
            self._unused_steps += 1
            if self._unused_steps >= _MOST_STEPS:
                self._fail(plans, "its inputs keep changing their shapes")
        else:
            self._fail(plans, attempt.recorder.horizon.reason)
        return result

    def step(self, plans: Plans, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        cache = next((x for x in kwargs.values() if is_cache(type(x))), None)
        if cache is None or not self._is_known(cache) or self._failures >= _MOST_FAILURES:
            return NOT_A_STEP
        result = self._replay(plans, kwargs, cache)
        return self._record(plans, forward, kwargs, cache) if result is NOT_A_STEP else result

    def release_caches(self) -> None:
        """While the loop runs, keys and values grow inside larger buffers. A cache that anyone
        still holds gets ordinary tensors."""
        for cache in filter(lambda x: x is not None, (known() for known in self._caches)):
            state = CallState(cache)
            for place, x in enumerate(state.values):
                is_cached = type(x) is Tensor and state.keys[place] in ("keys", "values")
                if is_cached and x.untyped_storage().nbytes() > x.nbytes:
                    state.set(place, x.clone(memory_format=torch.contiguous_format))


class _Thread(threading.local):
    loop: Loop | None = None


thread = _Thread()


@contextlib.contextmanager
def decoding(model: nn.Module, has_callbacks: bool) -> Iterator[None]:
    outer, loop = thread.loop, Loop(model, has_callbacks)
    try:
        thread.loop = loop
        yield
    finally:
        thread.loop = outer
        loop.release_caches()
