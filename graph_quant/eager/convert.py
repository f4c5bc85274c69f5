"""`quantize_dynamic`: quantizes layers where they stand, so the model keeps its class and code."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from graph_quant._support import compat
from graph_quant._support.copying import Model, copy_sharing_parameters, set_eval
from graph_quant._support.errors import GraphQuantError
from graph_quant.config import Config, Scheme
from graph_quant.eager.derived import fix_weights, refresh_weights
from graph_quant.eager.kinds import BARE_WEIGHTS, KINDS, float_class, replacement_for
from graph_quant.eager.layers import quantized_class
from graph_quant.eager.matrices import HalfMatrix, Matrix, PackedMatrix, Table
from graph_quant.eager.selection import HALF, Choice, select
from graph_quant.graph.constants import identity
from graph_quant.quant.rounding import (
    check_weight,
    quantize_table,
    quantize_weight,
    reason_to_stay_float,
)
from graph_quant.record import (
    SKIPPED,
    Layer,
    attach_summary,
    byte_count,
    log_surprises,
    own_summary,
    summary,
)

_OTHER_PRODUCTS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Bilinear),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_QINT8 = getattr(torch, "qint8", torch.int8)


@dataclass
class _Job:
    """Holds no weight, so that each can be freed as soon as its layer is done."""

    layer: nn.Module
    replacement: Any
    choice: Choice
    record: Layer
    # Equal for tied weights.
    keys: list[Any]


def _unsupported(name: str, layer: nn.Module) -> Layer | None:
    """The record of a module that has weight matrices of its own and no quantized class."""
    if isinstance(layer, _OTHER_PRODUCTS):
        kind, candidates = float_class(layer).__name__.lower(), [layer.weight]
    else:
        is_part = isinstance(layer, parametrize.ParametrizationList)
        kind, candidates = BARE_WEIGHTS, [] if is_part else list(layer.parameters(recurse=False))
    weights = [x for x in candidates if not nn.parameter.is_lazy(x) and x.dim() > 1]
    # Position tables and class tokens have a leading axis of 1.
    weights = [x for x in weights if kind != BARE_WEIGHTS or len(x) > 1]
    if not weights:
        return None
    reason = f"quantize_dynamic has no int8 form of {float_class(layer).__name__}"
    return Layer(name, kind, sum(map(Tensor.numel, weights)), byte_count(weights), reason=reason)


def _plan(name: str, layer: nn.Module, choice: Choice) -> _Job | None:
    replacement = replacement_for(layer)
    if replacement is None:
        record = _unsupported(name, layer)
        return _Job(layer, None, None, record, []) if record else None
    if any(map(nn.parameter.is_lazy, layer.parameters())):
        raise GraphQuantError(f"{name or 'the model'} has no weights yet; run the model once first")
    refresh_weights(layer)
    weights = list(replacement.float_weights(layer).values())
    record = Layer(name, KINDS[replacement], sum(map(Tensor.numel, weights)), byte_count(weights))
    reasons = (replacement.reason_to_stay_float(layer), *map(reason_to_stay_float, weights))
    record.reason = next(filter(None, reasons), None)
    if isinstance(choice, Config) and choice.skips(name):
        record.reason = record.reason or SKIPPED
    # A derived weight is freed at once, and the next may get its address.
    is_derived = compat.weight_hooks(layer) or float_class(layer) is not type(layer)
    keys = [object() if is_derived else identity(weight) for weight in weights]
    return _Job(layer, replacement, choice, record, keys)


def _check(job: _Job) -> None:
    for part, weight in job.replacement.float_weights(job.layer).items():
        name = f"{job.record.name}.{part}".lstrip(".")
        check_weight(weight, name)
        if job.choice == HALF and not torch.stack(weight.aminmax()).half().isfinite().all():
            raise GraphQuantError(f"{name} is too large for float16; use dtype=torch.qint8")


def _choose_jobs(jobs: list[_Job]) -> list[_Job]:
    """Linears first: an embedding that is tied to one reads its copy, asked for or not."""
    able = [job for job in jobs if not job.record.reason]
    tables = [job for job in able if job.record.kind == "embedding"]
    others = [job for job in able if job.choice and job.record.kind != "embedding"]
    choices = {key: job.choice for job in others for key in job.keys}
    in_float = {
        key for job in jobs if job.record.kind == "linear" for key in job.keys
    } - choices.keys()
    for job in tables:
        job.choice = job.choice or next((choices.get(key) for key in job.keys), None)
        if job.choice and in_float.intersection(job.keys):
            job.choice, job.record.reason = None, "the model also reads its table in float"
    for job in able:
        job.record.reason = None if job.choice else job.record.reason or SKIPPED
    return others + [job for job in tables if job.choice]


def _store(weight: Tensor, form: Scheme | str) -> Matrix:
    shape, dtype = tuple(weight.shape), weight.dtype
    if isinstance(form, Scheme):
        return PackedMatrix(shape, dtype, quantize_weight(weight, form), form.activation_group)
    if form == HALF:
        values = weight.to(torch.float16, copy=True, memory_format=torch.contiguous_format)
        return HalfMatrix(shape, dtype, values=values)
    codes, scale = quantize_table(weight)
    return Table(shape, dtype, codes=codes, scale=scale, blocks=None)


def _convert(job: _Job, is_head: bool, stored: dict[Any, dict[Any, Matrix]]) -> None:
    layer: Any = job.layer
    fix_weights(layer)
    is_table, matrices = job.record.kind == "embedding", {}
    form: Any = job.choice
    if isinstance(form, Config):
        form = "int8 by row" if is_table else form.scheme_for(job.record.name, is_head=is_head)
    for key, (part, weight) in zip(
        job.keys, job.replacement.float_weights(layer).items(), strict=True
    ):
        forms = stored.setdefault(key, {})
        form = next(iter(forms), form) if is_table else form
        if form in forms:
            forms[form].is_tied = True
        else:
            forms[form] = _store(weight, form)
        matrices[part] = forms[form]
    layer.__class__ = quantized_class(job.replacement, layer.__class__)
    layer.adopt(matrices)
    job.record.scheme = str(form)
    job.record.bytes = byte_count(x for one in matrices.values() for x in one.stored().values())


def _heads(jobs: list[_Job]) -> set[int]:
    """In a model with an embedding: the linears tied to one, and the last."""
    tables = {key for job in jobs if job.record.kind == "embedding" for key in job.keys}
    linears = [job for job in jobs if job.record.kind == "linear"]
    return {id(job) for job in linears if tables and (job is linears[-1] or tables & {*job.keys})}


def quantize_dynamic(
    model: Model,
    qconfig_spec: Any = None,
    dtype: torch.dtype = _QINT8,
    mapping: Any = None,
    inplace: bool = False,
) -> Model:
    """Replaces `torch.ao.quantization.quantize_dynamic`. docs/migrating.md has the differences.

    `qconfig_spec` is a set or dict of layer types and module names, or a `Config`.
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise GraphQuantError(
            f"the model must be a torch.nn.Module that is not scripted, not {type(model).__name__}"
        )
    if mapping:
        raise GraphQuantError("mapping is not supported: layers keep their classes; leave it out")
    if not inplace:
        model = copy_sharing_parameters(model)
        set_eval(model)
    with torch.no_grad():
        selected = list(select(model, qconfig_spec, dtype))
        jobs = [job for entry in selected if (job := _plan(*entry))]
        chosen, heads = _choose_jobs(jobs), _heads(jobs)
        if not chosen:
            _refuse_unsupported(selected)
        # Every refusal comes before the first change.
        for job in chosen:
            _check(job)
        set_eval(model)
        stored: dict[Any, dict[Any, Matrix]] = {}
        for job in chosen:
            _convert(job, id(job) in heads, stored)
    compat.disable_transformer_fast_paths(model)
    if not inplace:
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
    record = own_summary(model)
    earlier = [layer for layer in record.layers if layer.scheme]
    record.layers = earlier + [job.record for job in jobs]
    if isinstance(qconfig_spec, Config):
        record.config = dataclasses.asdict(qconfig_spec)
    attach_summary(model, record)
    log_surprises(summary(model), qconfig_spec if isinstance(qconfig_spec, Config) else Config())
    return model


def _refuse_unsupported(selected: list[tuple[str, nn.Module, Choice]]) -> None:
    asked = [layer for _, layer, choice in selected if choice and replacement_for(layer) is None]
    kinds = {float_class(layer).__name__ for layer in asked if not any(layer.children())}
    if kinds:
        raise GraphQuantError(
            f"quantize_dynamic cannot quantize {', '.join(sorted(kinds))}; it takes linear, "
            "attention, embedding and recurrent layers"
        )
