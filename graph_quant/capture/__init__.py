"""Captures a model as an FX graph that has the model's signature and refuses what it cannot do."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from graph_quant._support import compat
from graph_quant._support.copying import copy_sharing_parameters, set_eval
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant.capture import probes
from graph_quant.capture.assembly import Assembly
from graph_quant.capture.call import Call
from graph_quant.capture.export import export
from graph_quant.capture.opaque import skip_packed_checks
from graph_quant.capture.signature import describe_example, example_inputs
from graph_quant.capture.unsafe_sizes import guard_unsafe_sizes
from graph_quant.graph.constants import origin_of
from graph_quant.graph.editing import graphs_of
from graph_quant.graph.module import CapturedModule
from graph_quant.graph.origins import Origin, origins_in
from graph_quant.record import Summary, attach_summary, summary

_MOST_ATTEMPTS = 4


def inference_copy(model: Any) -> nn.Module:
    """The model as a module in eval mode that can be run without changing the original."""
    if isinstance(model, torch.export.ExportedProgram):
        with compat.ignore_warnings():
            model = model.module()
    if isinstance(model, torch.jit.ScriptModule) or not isinstance(model, nn.Module):
        raise GraphQuantError(
            "the model must be a torch.nn.Module that is not scripted, an fx.GraphModule or an "
            f"ExportedProgram, not {type(model).__name__}"
        )
    duplicate = copy_sharing_parameters(model)
    set_eval(duplicate)
    return duplicate


def assemble(model: nn.Module, call: Call, tensors: Sequence[torch.Tensor]) -> Assembly:
    """Exports the model, and runs nothing on real values."""
    traced = copy_sharing_parameters(model)
    skip_packed_checks(traced)
    origins = origins_in(traced)
    graph = Assembly(export(traced, call, tensors), call, origins)
    record = summary(model)
    record.example = describe_example(call, list(tensors))
    record.unused = _unused_keys(origins, graph.module)
    attach_summary(graph.module, record)
    return graph


def recapture(model: nn.Module, record: Summary) -> CapturedModule:
    """The graph that `capture` gave when it made the record, from a model with any values."""
    assert record.example is not None
    call = Call(model, *example_inputs(record.example))
    return assemble(model, call, call.tensors).module


def _unused_keys(listed: dict[str, Origin], module: CapturedModule) -> list[str]:
    read = {
        origin_of(x).place
        for part in graphs_of(module)
        for x in part.graph.find_nodes(op="get_attr")
    }
    return [name for name, origin in listed.items() if origin.place not in read]


def capture(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CapturedModule:
    """The float graph of the model in eval mode. Its constants share the model's memory."""
    model = inference_copy(model)
    call = Call(model, args, kwargs)
    expected = probes.outcome(model, call, call.tensors)
    if isinstance(expected, GraphQuantError):
        raise expected
    if isinstance(expected, Exception):
        raise GraphQuantError(
            f"the model itself fails on the example inputs: {first_line(expected)}"
        ) from expected

    # As many sizes as possible are dynamic, as long as the graph is right on the example.
    groups = probes.growable_groups(model, call)
    choices = (c for n in range(len(groups), 0, -1) for c in itertools.combinations(groups, n))
    for grown in [*itertools.islice(choices, _MOST_ATTEMPTS), ()]:
        tensors = probes.widened(call, grown)
        try:
            graph = assemble(model, call, tensors)
        except GraphQuantError:
            if grown:
                continue
            raise
        guard_unsafe_sizes(graph, model, call, tensors)
        if probes.agree(expected, probes.outcome(graph.module, call, call.tensors)):
            return graph.module
    raise GraphQuantError(
        "the captured graph does not give the model's outputs on the example, as happens when a "
        "model keeps state or draws random numbers in Python. "
        "Use graph_quant.quantize_dynamic, which needs no capture."
    )
