"""Captures a model as an FX graph that has the model's signature and refuses what it cannot do."""

import contextlib
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from graph_quant._support.compat import torch_dynamo, torch_shapes, torch_trees
from graph_quant._support.copying import Isolation, eval_copy, isolated, script_copy
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.locks import expect_tracing
from graph_quant._support.quiet import quietly
from graph_quant._support.tensors import axis_order, is_dense
from graph_quant.capture.assembly import Assembly
from graph_quant.capture.call import Arguments, Call, Outcome, agree, outcome, perturbed
from graph_quant.capture.scripted.frozen import Frozen
from graph_quant.capture.scripted.interpreter import interpreted
from graph_quant.capture.signature import (
    describe_example,
    describe_inputs,
    example_inputs,
    ignore_keywords,
)
from graph_quant.capture.sizes import growable_groups, widened
from graph_quant.capture.state import State, find_state
from graph_quant.capture.variants import size_rules
from graph_quant.eager.encoder import leave_fast_paths
from graph_quant.graph.constants import origin_of
from graph_quant.graph.editing import graphs_of
from graph_quant.graph.module import CapturedModule, copy_graph, with_own_state
from graph_quant.graph.nodes import shape_of
from graph_quant.record import CaptureRecord, Summary, attach_summary, describe_source, summary

_MOST_ATTEMPTS = 4


@dataclass
class Captured:
    # The float graph of the model in eval mode. Its constants share the model's memory.
    module: CapturedModule
    call: Call
    # What the model gives on the example, and which outputs have sizes that depend on values.
    expected: Outcome
    varying: list[bool]
    # The copy of the model whose memory the constants lie in.
    model: nn.Module


# Each capture with its model and example, which must stay alive for their ids to be its key.
_KEPT: ContextVar[dict[Hashable, tuple[Captured, object]] | None] = ContextVar("kept", default=None)


def as_module(model: object) -> nn.Module:
    if isinstance(model, torch.export.ExportedProgram):
        with quietly():
            model = model.module()
    if isinstance(model, torch.jit.ScriptModule):
        with quietly():
            frozen = Frozen(model)
        if lost := frozen.beyond_one_graph:
            raise GraphQuantError(
                f"this ScriptModule has {lost}, which only graph_quant.quantize can keep"
            )
        return interpreted(frozen)
    if not isinstance(model, nn.Module):
        raise GraphQuantError(
            "the model must be a torch.nn.Module, a ScriptModule or an "
            f"ExportedProgram, not {type(model).__name__}"
        )
    return model


def inference_copy(model: nn.Module, isolation: Isolation) -> nn.Module:
    duplicate = eval_copy(model, isolation)
    torch_dynamo.uncompile(duplicate)
    leave_fast_paths(duplicate)
    return duplicate


def runnable_copy(
    model: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]
) -> nn.Module:
    """Returns a copy in eval mode, on which such calls leave the original unchanged."""
    if isinstance(model, torch.jit.ScriptModule):
        return script_copy(model)
    source = as_module(model)

    def make(isolation: Isolation) -> nn.Module:
        duplicate = inference_copy(source, isolation)
        trial = isolation.copy(duplicate)
        with torch.no_grad(), isolation.watch():
            Arguments(tuple(args), dict(kwargs)).run(trial)
        return duplicate

    return isolated(source, make)


def _assemble(model: nn.Module, call: Call, tensors: Sequence[Tensor], state: State) -> Assembly:
    """Exports again if the export shows more state: real runs miss a change to an equal value."""
    graph = Assembly(model, call, tensors, state)
    if also_changed := graph.exported.also_changed:
        return Assembly(model, call, tensors, state.hiding(also_changed))
    return graph


def _attach_record(graph: Assembly, facts: CaptureRecord) -> None:
    record = summary(graph.model)
    record.capture = facts
    record.example = describe_example(graph.call, graph.tensors)
    record.inputs = describe_inputs(graph.module.graph)
    describe_source(record, graph.model)
    parts = graphs_of(graph.module)
    read = {origin_of(x).place for part in parts for x in part.graph.find_nodes(op="get_attr")}
    record.unused = [name for name, x in graph.source_origins.items() if x.place not in read]
    attach_summary(graph.module, record)


def _output_order(
    example: object, wide: object, shape: Sequence[object] | None
) -> list[int] | None:
    """Returns the memory order of an output's axes, if it is known and fits the graph's `shape`.

    The example alone cannot tell where an axis of size 1 lies, so the widened call decides.
    """
    if not (isinstance(example, Tensor) and is_dense(example)):
        return None
    if shape is None or len(shape) != example.dim():
        return None
    if not isinstance(wide, Tensor) or wide.dim() != example.dim():
        return axis_order(example) if example.is_contiguous() else None
    return axis_order(wide if is_dense(example, axis_order(wide)) else example)


class _Capture:
    def __init__(
        self,
        source: nn.Module,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        isolation: Isolation,
    ) -> None:
        self.isolation = isolation
        self.model = inference_copy(source, isolation)
        self.call = Call(self.model, args, kwargs)
        self.example = widened(self.call.tensors, ())
        self.expected = self._cold_outcome(self.example)
        if isinstance(error := self.expected.error, GraphQuantError):
            raise error
        if error:
            raise GraphQuantError(
                f"the model itself fails on the example inputs: {first_line(error)}"
            ) from error

    def _cold_outcome(self, tensors: Sequence[Tensor]) -> Outcome:
        return outcome(self.isolation.copy(self.model), self.call, tensors, self.isolation)

    def _matches_model(self, module: CapturedModule, *, has_state: bool) -> bool:
        """Whether the graph agrees with the model over two calls, which shows any missed state."""
        model = self.isolation.copy(self.model)
        trial = with_own_state(module)
        for tensors in (perturbed(self.example, integers_too=has_state), self.example):
            expected = outcome(model, self.call, tensors, self.isolation)
            if expected.error and tensors is not self.example:
                model = self.isolation.copy(self.model)
            elif not agree(expected, outcome(trial, self.call, tensors, self.isolation)):
                return False
        return True

    def _attempt(self, tensors: list[Tensor]) -> Captured | None:
        model, state, wide = find_state(self.model, self.call, tensors, self.isolation)
        graph = _assemble(model, self.call, tensors, state)
        rules = size_rules(graph)
        shapes = [*map(shape_of, graph.leaves)]
        if not len(shapes) == len(self.expected.leaves) <= len(wide.leaves):
            return None
        orders = [*map(_output_order, self.expected.leaves, wide.leaves, shapes)]
        graph.finish(rules, orders)
        has_state = graph.exported.state.is_any
        if not self._matches_model(graph.module, has_state=has_state):
            return None
        _attach_record(graph, CaptureRecord(rules=rules, orders=orders, has_state=has_state))
        varying = [any(map(torch_shapes.depends_on_values, shape or ())) for shape in shapes]
        return Captured(graph.module, self.call, self.expected, varying, model)

    def run(self) -> Captured:
        """Captures with as many dynamic sizes as leave the graph right on the example."""
        groups = growable_groups(self.example, lambda wide: not self._cold_outcome(wide).error)
        choices = (c for n in range(len(groups), 0, -1) for c in itertools.combinations(groups, n))
        for grown in [*itertools.islice(choices, _MOST_ATTEMPTS), ()]:
            try:
                if captured := self._attempt(widened(self.example, grown)):
                    return captured
            except GraphQuantError:
                if not grown:
                    raise
        raise GraphQuantError(
            "the captured graph does not give the model's outputs on the example, as happens when "
            "a model keeps state outside itself, acts differently on its first call, or draws "
            "random numbers in Python. Use graph_quant.quantize_dynamic, which needs no capture."
        )


@contextlib.contextmanager
def reusing_captures() -> Iterator[None]:
    """Captures a model once for each example in the block, which must change neither."""
    token = _KEPT.set({})
    try:
        yield
    finally:
        _KEPT.reset(token)


def capture_call(model: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Captured:
    kept = _KEPT.get()
    if kept is None:
        return _capture_anew(model, args, kwargs)
    leaves, structure = torch_trees.tree_flatten((tuple(args), dict(kwargs)))
    given = [model, *leaves]
    key = str(structure), *map(id, given)
    if key not in kept:
        kept[key] = _capture_anew(model, args, kwargs), given
    captured, _ = kept[key]
    return replace(captured, module=copy_graph(captured.module))


def _capture_anew(model: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Captured:
    expect_tracing()
    source = as_module(model)
    return isolated(source, lambda isolation: _Capture(source, args, kwargs, isolation).run())


def capture(
    model: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]
) -> CapturedModule:
    return capture_call(model, args, kwargs).module


def recapture(model: nn.Module, record: Summary) -> CapturedModule:
    """Rebuilds the graph of a record from an inference copy, whose values do not matter."""
    assert record.example is not None
    expect_tracing()
    args, kwargs = example_inputs(record.example)
    if record.capture is None:
        return capture(model, args, kwargs)
    call = Call(model, args, kwargs)
    state = State()
    if record.capture["has_state"]:
        model, state, _ = find_state(model, call, call.tensors, Isolation(model, shares=False))
    graph = _assemble(model, call, call.tensors, state)
    if len(graph.leaves) != len(record.capture["orders"]):
        raise GraphQuantError("the model returns other outputs than the one that was saved")
    graph.finish(record.capture["rules"], record.capture["orders"])
    _attach_record(graph, record.capture)
    ignore_keywords(graph.module, record.ignored)
    return graph.module
