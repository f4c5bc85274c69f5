"""The plans of one compiled module, and what it runs eagerly."""

import logging
import sys
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from graph_quant._support.errors import first_line
from graph_quant._support.tensors import collector_paused
from graph_quant.config import Config
from graph_quant.engine.costs import is_worth_fusing
from graph_quant.engine.fusing import Plan, fuse, unfused
from graph_quant.engine.inputs import KnownWeights
from graph_quant.engine.memo import Memo
from graph_quant.engine.trace import Trace

_MOST_OUTLINES, _MOST_PLANS_OF_ONE, _MOST_TRACES, _MOST_NOTES = 256, 8, 512, 64
# Fusing a call takes about as long as running it 30 times. So beyond a first allowance, which
# covers the usual kinds of call, a model earns more as it runs.
_FREE_CALLS, _FREE_PLANS, _RUNS_FOR_EACH_FUSING = 10_000, 12, 100
_CALLS_TO_REST = 16
_log = logging.getLogger("graph_quant")


class SizedPlan(NamedTuple):
    """A plan, with the sizes that one trace gives it."""

    plan: Plan
    sizes: list[int]
    # Whether it is unfused because fusing would gain too little.
    is_a_loss: bool = False


class Plans:
    """A cache of plans by their traces, and the summary's notes on what runs eagerly.

    Threads share it without a lock. At worst two of them fuse the same trace.
    """

    def __init__(self, config: Config, *, native_steps: bool = True) -> None:
        self.config, self._native_steps = config, native_steps
        self.notes: Memo[str, None] = Memo(_MOST_NOTES)
        self._calls_to_rest = 0
        self.has_float_convolutions = False
        # Whether a trace is fused only if that saves more than recording it costs.
        self.weighs_costs = False
        # The weights that the last call used.
        self.weights: KnownWeights = {}
        self._by_outline: Memo[Hashable, list[Plan]] = Memo(_MOST_OUTLINES)
        self._by_trace: Memo[Trace, SizedPlan] = Memo(_MOST_TRACES)
        self._calls_fused = self._calls_run = self._longest_trace = 0

    def note(self, *notes: str) -> None:
        for note in notes:
            if note not in self.notes:
                _log.info("Runs eagerly: %s", note)
                self.notes.keep(note, None)

    def is_resting(self) -> bool:
        """Whether this call is one of those that are not worth recording."""
        if self._calls_to_rest <= 0:
            return False
        self._calls_to_rest -= 1
        return True

    def stop_recording(self, reason: str) -> None:
        self._calls_to_rest = sys.maxsize
        self.note(f"every call, because {reason}")

    def _can_afford(self, trace: Trace) -> bool:
        self._longest_trace = max(self._longest_trace, len(trace.calls))
        earned = self._calls_run // _RUNS_FOR_EACH_FUSING
        return self._calls_fused < _FREE_CALLS + _FREE_PLANS * self._longest_trace + earned

    def _fuse(self, trace: Trace, inputs: Sequence[Tensor]) -> SizedPlan:
        self._calls_fused += len(trace.calls)
        try:
            with collector_paused():
                plan = fuse(trace, inputs, self.config, native_steps=self._native_steps)
            sizes = plan.size_guards.sizes_for(trace.layouts, trace.sizes)
            assert sizes is not None, "a plan does not fit the call that it was made for"
        except Exception as error:
            why = f"of a fault in graph-quant: {first_line(error)}"
            _log.warning("A part of this model runs unfused, because %s.", why)
            _log.debug("It was raised here:", exc_info=True)
            self.note(f"a whole graph, because {why}")
            return SizedPlan(unfused(trace), trace.sizes)
        self.note(*plan.notes)
        return SizedPlan(plan, sizes)

    def _bind(self, trace: Trace, inputs: Sequence[Tensor]) -> SizedPlan | None:
        """Returns a known plan that fits the trace, or else a new one if the budget allows it."""
        outline = trace.outline()
        known = self._by_outline.get(outline, [])
        for plan in known:
            sizes = plan.size_guards.sizes_for(trace.layouts, trace.sizes)
            if sizes is not None and plan.takes(inputs):
                return SizedPlan(plan, sizes)
        if not self._can_afford(trace):
            return None
        sized = self._fuse(trace, inputs)
        self._by_outline.keep(outline, [sized.plan, *known][:_MOST_PLANS_OF_ONE])
        return sized

    def plan_for(self, trace: Trace, inputs: Sequence[Tensor]) -> SizedPlan:
        self._calls_run += len(trace.calls)
        sized = self._by_trace.get(trace)
        if sized is not None and sized.plan.takes(inputs):
            return sized
        if self.weighs_costs and not is_worth_fusing(trace):
            sized = SizedPlan(unfused(trace), trace.sizes, is_a_loss=True)
        else:
            sized = self._bind(trace, inputs)
        if sized is None:
            self.note("most calls, because the model keeps calling other ops or other numbers")
            self._calls_to_rest = _CALLS_TO_REST
            self._calls_run += _CALLS_TO_REST * len(trace.calls)
            return SizedPlan(unfused(trace), trace.sizes)
        # A copy, without the lists that the trace has worked out meanwhile.
        return self._by_trace.keep(replace(trace), sized)
