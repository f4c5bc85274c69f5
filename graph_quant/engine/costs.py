"""Whether recording a call costs more than fusing it saves.

It goes by counts and not by a clock, so that a model decides the same way each time it is run.
"""

from typing import NamedTuple

from torch import Tensor

from graph_quant.engine.arguments import leaves_of
from graph_quant.engine.inference import PRODUCTS
from graph_quant.engine.plan import Plan, Step
from graph_quant.engine.trace import Trace
from graph_quant.ops import ops

# In microseconds, as measured on two Zen 3 cores.
_TO_CALL_AN_OP, _TO_NOTE_A_CALL, _TO_TAKE_A_STEP, _TO_RUN_A_RECORDING = 8, 14, 4, 150
_TO_WRITE_A_BYTE, _TO_MULTIPLY = 1 / 4000, 1 / 100_000
# A product of fewer rows takes as long, to read its weights.
_LEAST_ROWS = 4
_LEAST_LOSS, _LEAST_LOST_SHARE = 1000, 0.2


class Estimate(NamedTuple):
    """In microseconds."""

    uncompiled: float = 0
    compiled: float = 0

    def plus(self, other: "Estimate") -> "Estimate":
        return Estimate(self.uncompiled + other.uncompiled, self.compiled + other.compiled)

    @property
    def is_a_loss(self) -> bool:
        loss = self.compiled - self.uncompiled
        return loss > max(_LEAST_LOSS, _LEAST_LOST_SHARE * self.uncompiled)


def estimate(trace: Trace, plan: Plan) -> Estimate:
    products = others = 0.0
    for call in trace.calls:
        result = call.layouts[-1]
        if call.steps[0].function in PRODUCTS:
            rows = result.shape.numel() // max(result.shape[-1], 1)
            experts = call.steps[0].args[-2] if call.steps[0].function is ops.experts.default else 1
            products += max(rows, _LEAST_ROWS) * call.layouts[1].nbytes / experts * _TO_MULTIPLY
        elif not call.views:
            others += result.nbytes * _TO_WRITE_A_BYTE
    eager_ops = _TO_CALL_AN_OP * len(trace.calls) + others
    unfused = sum(isinstance(step, Step) for step in plan.steps)
    recording = _TO_RUN_A_RECORDING + _TO_NOTE_A_CALL * len(trace.calls)
    left = eager_ops * min(unfused / len(trace.calls), 1) + _TO_TAKE_A_STEP * unfused
    return Estimate(products + eager_ops, products + recording + left)


def size_class(arguments: object) -> int:
    """Equal for calls whose tensors are about as large."""
    return sum(x.numel() for x in leaves_of(arguments) if type(x) is Tensor).bit_length()
