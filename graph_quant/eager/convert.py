"""`quantize_dynamic`: quantizes layers where they stand, so the model keeps its class and code."""

import contextlib
import dataclasses
import functools
import logging
import signal
import threading
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import fx, nn

from graph_quant._support.copying import Model, eval_copy, isolated, set_eval
from graph_quant._support.errors import GraphQuantError, is_out_of_memory
from graph_quant._support.placement import guard_placement
from graph_quant._support.tensors import HeapTrimmer, is_dense, is_mapped
from graph_quant.config import Config, Scheme
from graph_quant.eager.adoption import adopt_states
from graph_quant.eager.encoder import leave_fast_paths
from graph_quant.eager.gradients import FloatParameters
from graph_quant.eager.kinds import Matrices, fix_weights, make_quantized
from graph_quant.eager.layers import QuantizedLayer
from graph_quant.eager.libraries import connect_libraries
from graph_quant.eager.plan import ModelPlan, ModuleWeight, adapters_in, joined, plan, weights_of
from graph_quant.eager.selection import Spec, select
from graph_quant.quant.table import Choice, WeightTable, quantized_record
from graph_quant.record import (
    NOT_BY_DEFAULT,
    SKIPPED,
    Summary,
    attach_summary,
    describe_source,
    log_surprises,
    own_summary,
    summary,
)

_STOPPED = "quantize_dynamic was stopped before this layer"
# The alignment that torch's own allocator gives, in bytes.
_ALIGNMENT = 64
# Refines a table of the model's weights, and returns notes for the summary.
Fitter = Callable[[nn.Module, WeightTable[ModuleWeight]], list[str]]


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends. Only the main thread gets signals."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            signal.raise_signal(signal.SIGINT)


def _refusal(name: str, stored: object) -> GraphQuantError:
    return GraphQuantError(
        f"the layer {name!r} is quantized already, as {stored}, and cannot get another scheme; "
        "start from the float model"
    )


def _without_scaling(scheme: Scheme) -> Scheme:
    """Drops a scheme's channel scaling, which fitting decides on where there is no rotation."""
    return dataclasses.replace(scheme, rotation=scheme.rotation if scheme.rotation > 1 else 0)


def _check_layer(name: str, layer: QuantizedLayer, choice: Choice) -> None:
    if choice is None or (isinstance(choice, Config) and choice.skips(name)):
        return
    for weight in weights_of(name, layer, ties={}):
        asked, stored = choice, weight.form.scheme
        if isinstance(asked, Config):
            asked = weight.asked_scheme(asked).fitted(weight.form.in_features)
        if not weight.is_lookup and _without_scaling(asked) != _without_scaling(stored):
            raise _refusal(name, stored)


def _check_graph(name: str, graph: nn.Module, config: Config) -> None:
    record = own_summary(graph)
    earlier = Config(**record.config or {})
    for layer in record.quantized:
        path = joined(name, layer.name)
        if not config.skips(path) and config.scheme_for(path) != earlier.scheme_for(layer.name):
            raise _refusal(path, layer.scheme)


def refuse_other_schemes(model: nn.Module, spec: Spec, dtype: torch.dtype = torch.int8) -> None:
    """Raises if a layer is already quantized with another scheme than the spec asks for."""
    if isinstance(spec, Config):
        for name, part in model.named_modules():
            if isinstance(part, fx.GraphModule | torch.jit.ScriptModule):
                _check_graph(name, part, spec)
    if not any(isinstance(part, QuantizedLayer) for part in model.modules()):
        return
    recorded = own_summary(model).config
    earlier = Config(**recorded) if recorded else None
    for name, layer, choice in select(model, spec, dtype):
        # A head, and a layer that fitting has widened, have more bits than their config asks.
        asked = choice.scheme_for(name) if isinstance(choice, Config) else choice
        is_as_before = earlier is not None and earlier.scheme_for(name) == asked
        if isinstance(layer, QuantizedLayer) and not is_as_before:
            _check_layer(name, layer, choice)


@torch.no_grad()
def fill(planned: ModelPlan) -> None:
    """Converts one layer at a time, so that each float weight can be freed before the next."""
    matrices = Matrices()
    trimmer = HeapTrimmer()
    for layer in planned.layers:
        if not layer.entries:
            continue
        with _uninterrupted():
            fix_weights(layer.module)
        stored = {name: matrices.of(entry) for name, entry in layer.entries.items()}
        values = [entry.quantized() for entry in layer.entries.values()]
        with _uninterrupted():
            make_quantized(layer.module, stored)
            adopt_states(layer.module)
            layer.record = quantized_record(layer.record.name, layer.record.kind, values)
        trimmer.after(sum(value.form.size for value in values))


def ready(model: nn.Module) -> None:
    """Prepares the whole model to run, load and move with quantized layers in it."""
    leave_fast_paths(model)
    adopt_states(model)
    guard_placement(model)
    trained = {id(x) for layer in adapters_in(model) for x in layer.parameters()}
    in_float = (x for x in model.parameters() if id(x) not in trained)
    vars(model)["graph_quant_left_overs"] = FloatParameters(in_float)


def record_layers(model: nn.Module, planned: ModelPlan) -> Summary:
    """Readies the model, and lists the planned layers in its summary."""
    ready(model)
    record = own_summary(model)
    record.layers = [*record.quantized, *(layer.current_record() for layer in planned.layers)]
    attach_summary(model, record)
    return record


def _align_mapped_matrices(model: nn.Module) -> None:
    """Copies each float matrix that is mapped from a file at an unaligned address.

    BLAS would sum it in another order, so a reloaded model would give other bits. A lookup in a
    table sums nothing.
    """
    multiplied = (x for x in model.modules() if not isinstance(x, nn.Embedding))
    for weight in (x for module in multiplied for x in module.parameters(recurse=False)):
        is_matrix = type(weight) is nn.Parameter and weight.dim() > 1 and is_dense(weight)
        if is_matrix and is_mapped(weight) and weight.data_ptr() % _ALIGNMENT:
            weight.data = weight.data.clone()


def finish(model: nn.Module, planned: ModelPlan, spec: Spec, notes: Sequence[str] = ()) -> None:
    """Readies a filled model, completes its summary and logs what the caller may not expect."""
    _align_mapped_matrices(model)
    record = record_layers(model, planned)
    for layer in record.layers:
        if spec is None and layer.reason == SKIPPED and layer.kind in ("convolution", "embedding"):
            layer.reason = NOT_BY_DEFAULT
    describe_source(record, model)
    record.notes += notes
    record.ties += [names for names in planned.ties if names not in record.ties]
    if isinstance(spec, Config):
        record.config = dataclasses.asdict(spec)
    attach_summary(model, record)
    log_surprises(summary(model), spec if isinstance(spec, Config) else Config())


def _finish_in_part(model: nn.Module, planned: ModelPlan, spec: Spec) -> str:
    """Makes a model usable whose conversion stopped between two layers, and describes its state."""
    wanted = [layer for layer in planned.layers if layer.entries]
    waiting = [layer for layer in wanted if not layer.record.scheme]
    if len(waiting) == len(wanted):
        return "No layer of the model was quantized."
    for layer in waiting:
        layer.record.reason = _STOPPED
    finish(model, planned, spec)
    connect_libraries(model)
    return (
        f"The model is usable, with {len(wanted) - len(waiting)} of {len(wanted)} layers quantized "
        "in place. Call quantize_dynamic again to finish."
    )


def _fit_in_eval_mode(model: nn.Module, planned: ModelPlan, fitter: Fitter) -> list[str]:
    """Runs the fitter after `eval`, which may change weights, as when it merges an adapter."""
    modes = {part: part.training for part in model.modules()}
    if any(modes.values()):
        set_eval(model)
    try:
        return fitter(model, planned.table)
    except BaseException:
        if modes[model]:
            model.train()
        for part, is_training in modes.items():
            part.training = is_training
        raise


def quantize_layers(
    model: Model, spec: Spec, dtype: torch.dtype, fitter: Fitter, *, inplace: bool
) -> Model:
    refuse_other_schemes(model, spec, dtype)
    if not inplace:
        model = isolated(model, functools.partial(eval_copy, model))
    planned = plan(model, spec, dtype)
    # Every refusal comes before the first change.
    planned.table.check()
    notes = _fit_in_eval_mode(model, planned, fitter)
    if not inplace:
        fill(planned)
        # Until now the copy has shared its float parameters with the source.
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
        finish(model, planned, spec, notes)
        return connect_libraries(model)

    is_finished = False
    try:
        fill(planned)
        with _uninterrupted():
            finish(model, planned, spec, notes)
            connect_libraries(model)
            is_finished = True
    except BaseException as error:
        if is_finished:
            raise
        with _uninterrupted():
            state = _finish_in_part(model, planned, spec)
        if is_out_of_memory(error):
            raise GraphQuantError(f"there is not enough memory to go on. {state}") from error
        logging.getLogger("graph_quant").warning("quantize_dynamic was stopped. %s", state)
        raise
    return model
