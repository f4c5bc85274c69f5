"""The steps of one `generate`. Nothing that is learnt here outlives that call."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from graph_quant.eager.libraries import has_users_hooks
from graph_quant.engine.decoding.call_state import CallState, cache_in, position_of
from graph_quant.engine.decoding.first_step import FirstStep
from graph_quant.engine.decoding.side_effects import ModelState
from graph_quant.engine.decoding.step import DecodingStep, Diverged
from graph_quant.engine.decoding.step_recorder import StepRecorder
from graph_quant.engine.plans import Plans

# What `step` gives for a call that is to be recorded in the usual way.
NOT_A_STEP: Any = object()
_MOST_STEPS, _MOST_FAILURES = 16, 4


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

    @functools.cached_property
    def _has_hooks(self) -> bool:
        return has_users_hooks(self.model)

    def may_grow(self, kwargs: dict[str, Any]) -> bool:
        """Whether the call's cache may grow in place. A hook could keep one of its tensors."""
        return cache_in(kwargs) is not None and not self._has_hooks

    def _fail(self, plans: Plans, reason: str) -> None:
        self._failures += 1
        if self._failures >= _MOST_FAILURES:
            plans.note(f"the model's Python at each token, because {reason}")

    def _replay(self, plans: Plans, kwargs: dict[str, Any], cache: object) -> Any:
        if self._has_callbacks and self._model_state and not self._model_state.is_unchanged():
            self._steps, self._model_state = [], None
        state, position = CallState(kwargs), position_of(cache)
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
        attempt = FirstStep(StepRecorder(plans, self.may_grow(kwargs)), kwargs, cache)
        try:
            result = attempt.run(forward)
        except Exception:
            if not attempt.undo():
                raise
            # Some code may take no Length. If the call itself is at fault, it will fail again.
            self._failures = _MOST_FAILURES
            self._fail(plans, "its Python needs the length as a plain number")
            return NOT_A_STEP
        if not model_state.is_unchanged():
            attempt.horizon.end("it changes the model's attributes")
            self._steps, self._model_state = [], None
        if step := attempt.as_step(result):
            self._steps = [step, *self._steps][:_MOST_STEPS]
            self._unused_steps += 1
            if self._unused_steps >= _MOST_STEPS:
                self._fail(plans, "its inputs keep changing their shapes")
        else:
            self._fail(plans, attempt.horizon.reason)
        return result

    def step(self, plans: Plans, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
        cache = cache_in(kwargs)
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
