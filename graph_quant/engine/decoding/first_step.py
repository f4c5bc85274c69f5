"""The call of the model from which a decoding step is made."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from graph_quant.engine.arguments import SELF_DESCRIBING, leaves_of, map_leaves
from graph_quant.engine.decoding.call_state import CallState, position_of
from graph_quant.engine.decoding.lengths import Growing, Length, length_or_int
from graph_quant.engine.decoding.side_effects import other_code_finder, tracing
from graph_quant.engine.decoding.step import THE_CACHE, DecodingStep
from graph_quant.engine.decoding.step_recorder import StepRecorder
from graph_quant.ops.run import Slot

_CONSTANTS = (*SELF_DESCRIBING, bool, float)


class FirstStep:
    """The model's Python gets a Length for each size that will grow. Which those are is a guess.
    If it is wrong, the step will not fit the next call."""

    def __init__(self, recorder: StepRecorder, kwargs: dict[str, Any], cache: object) -> None:
        self._recorder, self._kwargs, self._cache = recorder, kwargs, cache
        self._tracker, self.horizon = recorder.tracker, recorder.horizon
        self._before = self._after = CallState(kwargs)
        self._position = position_of(cache)
        tokens = (kwargs.get(name) for name in ("decoder_input_ids", "input_ids", "inputs_embeds"))
        self._end = self._position + next((x.shape[1] for x in tokens if x is not None), 0)
        self._ran_other_code = False
        self._expected = [self._expect(place) for place in range(len(self._before.values))]

    def _grows(self, x: Tensor, key: object, axis: int) -> bool:
        if key in ("keys", "values"):
            return axis == 2 and x.shape[axis] == self._position
        is_for_encoder = key == "attention_mask" and "encoder_outputs" in self._kwargs
        return axis == x.dim() - 1 > 0 and x.shape[axis] == self._end and not is_for_encoder

    def _expect(self, place: int) -> object:
        value, key = self._before.values[place], self._before.keys[place]
        if isinstance(value, Tensor):
            axes = range(value.dim()) if self._position else ()
            slopes = tuple(int(self._grows(value, key, axis)) for axis in axes)
            return self._tracker.tracked(value) or self._tracker.track(value, slopes)
        if key == "cumulative_length" and type(value) is int and value == self._position > 0:
            self._before.set(place, length_or_int(value, 1, self.horizon))
            return Growing(value, 1)
        is_config = hasattr(value, "model_type")
        if type(value) not in _CONSTANTS and not is_config:
            self.horizon.end(f"it is given a {type(value).__name__}")
        return value

    def _see_other_code(self, name: str) -> None:
        self._ran_other_code = True
        self.horizon.end(f"it calls {name}")

    def run(self, forward: Callable[..., Any]) -> Any:
        try:
            with tracing(other_code_finder(self._see_other_code)):
                return self._recorder.record(functools.partial(forward, **self._kwargs))
        finally:
            self._after = CallState(self._kwargs)
            for place, value in enumerate(self._after.values):
                if type(value) is Length:
                    self._after.set(place, value.growth.start)

    def undo(self) -> bool:
        """Puts the cache back as it was. False if the call may have done more than change that."""
        if self._ran_other_code or self._recorder.has_had_effect:
            return False
        before = self._before
        for place, value in enumerate(before.values):
            if before.holders[place][before.keys[place]] is not value:
                before.set(place, value)
        return True

    def _result_template(self, leaf: object) -> object:
        return THE_CACHE if leaf is self._cache else self._tracker.template_of(leaf)

    def as_step(self, result: Any) -> DecodingStep | None:
        """None if it cannot be replayed. The horizon then says why."""
        before, after = self._before, self._after
        if after.skeleton != before.skeleton or not isinstance(result, dict):
            self.horizon.end("it rebuilds its cache, or returns no ModelOutput")
            return None
        fields = map_leaves(self._result_template, dict(result))
        known_types = (*_CONSTANTS, Slot, Growing, Tensor)
        if any(type(x) not in known_types and x is not THE_CACHE for x in leaves_of(fields)):
            self.horizon.end("it returns an object of its own")
        changed = [place for place, x in enumerate(after.values) if x is not before.values[place]]
        if any(isinstance(after.holders[place], tuple) for place in changed):
            self.horizon.end("it keeps its cache in tuples")
        if not self.horizon.tokens:
            return None
        return DecodingStep(
            position=self._position,
            horizon=self.horizon.tokens,
            skeleton=before.skeleton,
            expected=self._expected,
            actions=self._recorder.actions,
            updates={place: self._tracker.template_of(after.values[place]) for place in changed},
            result_type=type(result),
            result_fields=fields,
        )
