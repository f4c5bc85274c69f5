"""The last line of defence: the quantized graph against the float model, on the example."""

from torch import Tensor, fx

from graph_quant._support.copying import Isolation
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.tensors import axis_order, is_dense
from graph_quant.capture import Captured
from graph_quant.capture.floor import check_floor
from graph_quant.capture.growth import widened
from graph_quant.capture.running import outcome
from graph_quant.graph.module import with_own_state


def _fault(what: str) -> GraphQuantError:
    return GraphQuantError(
        f"the quantized graph {what} on the example, which is a fault in graph-quant. "
        "Try Config(fuse=False), or use graph_quant.quantize_dynamic."
    )


def _mismatch(expected: object, found: object, varies: bool) -> str | None:
    if not (isinstance(expected, Tensor) and isinstance(found, Tensor)):
        return None if type(expected) is type(found) else "type"
    if expected.dtype != found.dtype:
        return "dtype"
    if expected.shape != found.shape:
        return None if varies else "shape"
    return "strides" if is_dense(expected) and not is_dense(found, axis_order(expected)) else None


def check_result(module: fx.GraphModule, captured: Captured, floor_db: float | None) -> None:
    expected, call = captured.expected, captured.call
    trial = with_own_state(module)
    found = outcome(trial, call, widened(call.tensors, ()), Isolation(trial, shares=False))
    if found.error:
        raise _fault(f"fails ({first_line(found.error)})") from found.error
    if found.structure != expected.structure:
        raise _fault("returns another structure than the model")
    pairs = list(zip(expected.leaves, found.leaves, strict=True))
    for index, (pair, varies) in enumerate(zip(pairs, captured.varying, strict=True)):
        if what := _mismatch(*pair, varies):
            raise _fault(f"differs from the model in the {what} of output {index}")
    check_floor(pairs, call.tensors, floor_db)
