"""Estimates whether recording a call pays.

It counts and never times, so that a model decides the same way on every run.
"""

import contextlib

from torch import Tensor

from graph_quant._support.calls import Args, Kwargs, leaves_of
from graph_quant.engine.trace import Trace
from graph_quant.ops import LAYER_OPS

# In microseconds: what recording costs beyond the eager ops, and what fusing saves for each byte
# that an op writes. Each is from the measured CPU on which it favours fusing least.
_TO_RUN_A_RECORDING, _TO_NOTE_A_CALL, _TO_WRITE_A_BYTE = 150, 6, 1 / 25_000
# Torch takes this many times as long over each byte of these ops.
_SLOWNESS = {"scaled_dot_product_attention": 12, "gelu": 2, "layer_norm": 2, "softmax": 2}


def is_worth_fusing(trace: Trace) -> bool:
    """Whether fusing these ops saves more than it costs to record them at every call."""
    saved = 0.0
    for call in trace.calls:
        op = call.steps[-1].op
        if op not in LAYER_OPS and not call.views:
            name = getattr(op, "__name__", "").partition(".")[0]
            saved += _SLOWNESS.get(name, 1) * call.layouts[-1].nbytes * _TO_WRITE_A_BYTE
    return saved > _TO_RUN_A_RECORDING + _TO_NOTE_A_CALL * len(trace.calls)


def size_class(args: Args, kwargs: Kwargs) -> int:
    """Returns a number that is equal for calls whose tensors are about as large."""
    count = 0
    for x in (*args, *kwargs.values()) if kwargs else args:
        if type(x) is Tensor:
            count += x.numel()
        elif isinstance(x, tuple | list | dict):
            # An argument may nest very deeply, or contain itself.
            with contextlib.suppress(RecursionError):
                count += sum(leaf.numel() for leaf in leaves_of(x) if type(leaf) is Tensor)
    return count.bit_length()
