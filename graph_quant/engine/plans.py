"""The plans of one compiled module, and what it runs eagerly."""

import logging
import sys
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from graph_quant._support.calls import leaves_of
from graph_quant._support.errors import first_line
from graph_quant._support.tensors import collector_paused
from graph_quant.config import Config
from graph_quant.engine.fusing import Plan, fuse, unfused
from graph_quant.engine.inputs import KnownWeights
from graph_quant.engine.memo import Memo
from graph_quant.engine.trace import Trace
from graph_quant.ops import LAYER_OPS, ops
from graph_quant.program.program import Program

_MOST_OUTLINES, _MOST_PLANS_OF_ONE, _MOST_TRACES, _MOST_NOTES = 256, 8, 512, 64
# Fusing a call takes about as long as running it 30 times. So beyond a first allowance, which
# covers the usual kinds of call, a model earns more as it runs.
_FREE_CALLS, _FREE_PLANS, _RUNS_FOR_EACH_FUSING = 10_000, 12, 100
_CALLS_TO_REST = 16
# Costs in microseconds, as measured on two Zen 3 cores.
_TO_CALL_AN_OP, _TO_NOTE_A_CALL, _TO_TAKE_A_STEP, _TO_RUN_A_RECORDING = 8, 14, 4, 150
_TO_WRITE_A_BYTE, _TO_MULTIPLY = 1 / 4000, 1 / 100_000
# A product of fewer rows takes as long, to read its weights.
_LEAST_ROWS = 4
_LEAST_LOSS, _LEAST_LOST_SHARE = 1000, 0.2
_log = logging.getLogger("graph_quant")


class Estimate(NamedTuple):
    """The time of a call in microseconds, with and without recording it.

    It comes from counts and not from a clock, so that a model decides the same way on every run.
    """

    uncompiled: float = 0
    compiled: float = 0

    def plus(self, other: "Estimate") -> "Estimate":
        return Estimate(self.uncompiled + other.uncompiled, self.compiled + other.compiled)

    @property
    def is_a_loss(self) -> bool:
        loss = self.compiled - self.uncompiled
        return loss > max(_LEAST_LOSS, _LEAST_LOST_SHARE * self.uncompiled)


def _estimate(trace: Trace, program: Program) -> Estimate:
    products = others = 0.0
    for call in trace.calls:
        result, first = call.layouts[-1], call.steps[0]
        if first.op in LAYER_OPS:
            rows = result.shape.numel() // max(result.shape[-1], 1)
            weight_bytes: float = call.layouts[1].nbytes
            if first.op is ops.experts.default:
                # A row meets only one expert's weights.
                *_, expert_count, _indices = first.args
                weight_bytes /= expert_count
            products += max(rows, _LEAST_ROWS) * weight_bytes * _TO_MULTIPLY
        elif not call.views:
            others += result.nbytes * _TO_WRITE_A_BYTE
    eager_ops = _TO_CALL_AN_OP * len(trace.calls) + others
    in_python = sum(not step.is_native for step in program.steps)
    recording = _TO_RUN_A_RECORDING + _TO_NOTE_A_CALL * len(trace.calls)
    left = eager_ops * min(in_python / len(trace.calls), 1) + _TO_TAKE_A_STEP * in_python
    return Estimate(products + eager_ops, products + recording + left)


def size_class(arguments: object) -> int:
    """Returns a number that is equal for calls whose tensors are about as large."""
    return sum(x.numel() for x in leaves_of(arguments) if type(x) is Tensor).bit_length()


class SizedPlan(NamedTuple):
    """A plan, with the sizes that one trace gives it."""

    plan: Plan
    sizes: list[int]
    cost: Estimate = Estimate()


class Plans:
    """A cache of plans by their traces, and the summary's notes on what runs eagerly.

    Threads share it without a lock. At worst two of them fuse the same trace.
    """

    def __init__(self, config: Config, *, native_steps: bool = True) -> None:
        self.config, self._native_steps = config, native_steps
        self.notes: Memo[str, None] = Memo(_MOST_NOTES)
        self._calls_to_rest = 0
        # None until the first call.
        self.has_float_convolutions: bool | None = None
        # The size classes of the calls that are better not recorded.
        self.losing_sizes: set[int] = set()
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
        sized = self._bind(trace, inputs)
        if sized is None:
            self.note("most calls, because the model keeps calling other ops or other numbers")
            self._calls_to_rest = _CALLS_TO_REST
            self._calls_run += _CALLS_TO_REST * len(trace.calls)
            return SizedPlan(unfused(trace), trace.sizes)
        sized = sized._replace(cost=_estimate(trace, sized.plan.program))
        # A copy, without the lists that the trace has worked out meanwhile.
        return self._by_trace.keep(replace(trace), sized)
