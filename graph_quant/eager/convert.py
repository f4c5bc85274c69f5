"""Quantizes layers where they stand, so the model keeps its class and code."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from graph_quant._support.copying import Model, eval_copy, isolated, set_eval
from graph_quant._support.errors import GraphQuantError, is_out_of_memory
from graph_quant._support.interrupts import uninterrupted
from graph_quant._support.placement import guard_placement
from graph_quant._support.tensors import is_dense
from graph_quant.config import Config
from graph_quant.eager.adoption import adopt_states
from graph_quant.eager.derived import fix_weights
from graph_quant.eager.encoder import leave_fast_paths
from graph_quant.eager.gradients import LeftOvers
from graph_quant.eager.libraries import connect_libraries
from graph_quant.eager.matrices import Matrix, matrix_of
from graph_quant.eager.plan import Job, adapters_in, plan, ties_of
from graph_quant.eager.swapping import make_quantized
from graph_quant.quant.weight import QuantizedWeight, describe_schemes
from graph_quant.record import (
    Summary,
    attach_summary,
    describe_source,
    log_surprises,
    own_summary,
    summary,
)

_STOPPED = "quantize_dynamic was stopped before this layer"
# That of torch's own allocator, in bytes.
_ALIGNMENT = 64


@torch.no_grad()
def check_jobs(jobs: list[Job]) -> None:
    for job in jobs:
        for name in job.keys if job.scheme else ():
            job.check(name, getattr(job.layer, name))


@torch.no_grad()
def fill(jobs: list[Job], weight_for: Callable[[Job, str], QuantizedWeight]) -> None:
    """Converts one layer at a time. Tied weights of one scheme are asked for once."""
    stored: dict[Any, Matrix] = {}
    for job in (job for job in jobs if job.scheme):
        with uninterrupted():
            fix_weights(job.layer)
        matrices = {}
        for name, key in job.keys.items():
            if (key, job.scheme) in stored:
                stored[key, job.scheme].is_tied = True
            else:
                stored[key, job.scheme] = matrix_of(weight_for(job, name))
            matrices[name] = stored[key, job.scheme]
        weights = [one.quantized_weight() for one in matrices.values()]
        with uninterrupted():
            make_quantized(job.layer, matrices)
            adopt_states(job.layer)
            job.record.scheme, job.record.reason = describe_schemes(weights), None
            job.record.bytes = sum(weight.nbytes for weight in weights)


def ready(model: nn.Module) -> None:
    """What the whole model needs because of its quantized layers."""
    leave_fast_paths(model)
    adopt_states(model)
    guard_placement(model)
    trained = {id(x) for layer in adapters_in(model) for x in layer.parameters()}
    left_over = (x for x in model.parameters() if id(x) not in trained)
    vars(model)["graph_quant_left_overs"] = LeftOvers(left_over)


def record_jobs(model: nn.Module, jobs: list[Job]) -> Summary:
    ready(model)
    record = own_summary(model)
    record.layers = [*record.quantized, *(job.record for job in jobs)]
    attach_summary(model, record)
    return record


def _align_mapped_matrices(model: nn.Module) -> None:
    """A float weight that is mapped from a file may start anywhere. BLAS then sums in another
    order, so a reloaded model would give other bits. A lookup in a table sums nothing."""
    multiplied = (x for x in model.modules() if not isinstance(x, nn.Embedding))
    for weight in (x for module in multiplied for x in module.parameters(recurse=False)):
        is_matrix = type(weight) is nn.Parameter and weight.dim() > 1 and is_dense(weight)
        is_mapped = is_matrix and not weight.untyped_storage().resizable()
        if is_mapped and weight.data_ptr() % _ALIGNMENT:
            weight.data = weight.data.clone()


def finish(
    model: nn.Module, jobs: list[Job], ties: list[list[str]], spec: Any, notes: Any = ()
) -> None:
    _align_mapped_matrices(model)
    record = record_jobs(model, jobs)
    describe_source(record, model)
    record.notes += notes
    record.ties += [names for names in ties if names not in record.ties]
    if isinstance(spec, Config):
        record.config = dataclasses.asdict(spec)
    attach_summary(model, record)
    log_surprises(summary(model), spec if isinstance(spec, Config) else Config())


def _finish_in_part(model: nn.Module, jobs: list[Job], ties: list[list[str]], spec: Any) -> str:
    """Makes a model usable whose conversion has stopped between two layers. Says how it is."""
    wanted = [job for job in jobs if job.scheme]
    waiting = [job for job in wanted if not job.record.scheme]
    if len(waiting) == len(wanted):
        return "No layer of the model was quantized."
    for job in waiting:
        job.record.reason = _STOPPED
    finish(model, jobs, ties, spec)
    connect_libraries(model)
    return (
        f"The model is usable, with {len(wanted) - len(waiting)} of {len(wanted)} layers quantized "
        "in place. Call quantize_dynamic again to finish."
    )


def quantize_layers(
    model: Model, spec: Any, dtype: torch.dtype, inplace: bool, fitter: Any = None
) -> Model:
    """`fitter` gives the weights that data has a say in, from the model and its jobs."""
    if not inplace:
        model = isolated(model, functools.partial(eval_copy, model))
    jobs, ties = plan(model, spec, dtype), ties_of(model)
    # Every refusal comes before the first change.
    check_jobs(jobs)
    fitted = fitter and fitter(model, jobs)

    def weight_for(job: Job, name: str) -> QuantizedWeight:
        found = fitted and fitted.weights.get((job.keys[name], job.scheme))
        return found or job.quantize(getattr(job.layer, name))

    notes = fitted.notes if fitted else ()
    if not inplace:
        fill(jobs, weight_for)
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
        finish(model, jobs, ties, spec, notes)
        return connect_libraries(model)

    is_finished = False
    try:
        set_eval(model)
        fill(jobs, weight_for)
        with uninterrupted():
            finish(model, jobs, ties, spec, notes)
            connect_libraries(model)
            is_finished = True
    except BaseException as error:
        if is_finished:
            raise
        with uninterrupted():
            state = _finish_in_part(model, jobs, ties, spec)
        if is_out_of_memory(error):
            raise GraphQuantError(f"there is not enough memory to go on. {state}") from error
        logging.getLogger("graph_quant").warning("quantize_dynamic was stopped. %s", state)
        raise
    return model
