"""Decides how each layer is stored. It reads no weight's values, so it runs on the meta device."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from graph_quant._support.compat import torch_modules
from graph_quant._support.errors import GraphQuantError
from graph_quant._support.tensors import identity
from graph_quant.config import HALF, TABLE, Config, Scheme, matches
from graph_quant.eager.derived import refresh_weights
from graph_quant.eager.kinds import BARE_WEIGHTS, KINDS, float_class, is_unbuilt, replacement_for
from graph_quant.eager.selection import Choice, select
from graph_quant.quant.rounding import check_weight, reason_to_stay_float
from graph_quant.quant.weight import QuantizedWeight
from graph_quant.record import NOT_A_PARAMETER, SKIPPED, Layer, byte_count

_OTHER_PRODUCTS = (nn.Conv3d, nn.ConvTranspose3d, nn.Bilinear)


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


@dataclass(eq=False)
class Job:
    """Holds no weight, so that each can be freed as soon as its layer is done."""

    layer: nn.Module
    record: Layer
    kind: Any = None
    choice: Choice = None
    # For each weight's name, something that is equal for tied weights.
    keys: dict[str, Any] = field(default_factory=dict)
    # None for a layer that stays in float. It is yet to be fitted to each weight.
    scheme: Scheme | None = None
    is_head: bool = False

    @property
    def is_derived(self) -> bool:
        """Whether the layer computes its weight from other parameters."""
        return bool(torch_modules.weight_hooks(self.layer)) or parametrize.is_parametrized(
            self.layer
        )

    @property
    def kernel_shape(self) -> tuple[int, ...]:
        layer: Any = self.layer
        return tuple(layer.weight.shape) if self.record.kind == "convolution" else ()

    def check(self, name: str, weight: Tensor) -> None:
        name = joined(self.record.name, name)
        check_weight(weight, name, self.scheme or TABLE)
        if self.scheme == HALF and not torch.stack(weight.aminmax()).half().isfinite().all():
            raise GraphQuantError(f"{name} is too large for float16; use dtype=torch.qint8")

    def matrix(self, weight: Any) -> Tensor:
        """From a weight that is laid out as the float layer has it."""
        matrix: Tensor = self.kind.as_matrix(self.layer, weight)
        return matrix

    def quantize(self, weight: Tensor) -> QuantizedWeight:
        """From a checked weight of the float layer."""
        assert self.scheme is not None
        matrix, transposed = self.matrix(weight), self.kind.weights_are_transposed
        stored = QuantizedWeight.of(matrix, self.scheme.fitted(matrix.shape[1]), transposed)
        return stored.with_form(taps=self.kind.taps_of(self.layer))


def unsupported_layer(name: str, layer: nn.Module) -> Layer | None:
    """The record of a module that has weight matrices of its own and no quantized class."""
    if isinstance(layer, _OTHER_PRODUCTS):
        kind, candidates = float_class(layer).__name__.lower(), [layer.weight]
    else:
        is_part = isinstance(layer, parametrize.ParametrizationList)
        kind, candidates = BARE_WEIGHTS, [] if is_part else list(layer.parameters(recurse=False))
    weights = [x for x in candidates if not nn.parameter.is_lazy(x) and x.dim() > 1]
    # A class token or a gain is a vector, whatever axes of 1 it has. A position table is not.
    weights = [x for x in weights if kind != BARE_WEIGHTS or x.numel() > max(x.shape)]
    if not weights:
        return None
    reason = f"quantize_dynamic has no int8 form of {float_class(layer).__name__}"
    return Layer(name, kind, sum(map(Tensor.numel, weights)), byte_count(weights), reason=reason)


def _job(name: str, layer: nn.Module, choice: Choice) -> Job | None:
    kind = replacement_for(layer)
    if kind is None:
        record = unsupported_layer(name, layer)
        return Job(layer, record) if record else None
    if is_unbuilt(layer):
        if not choice and KINDS[kind] == "convolution":
            return None
        raise GraphQuantError(f"{name or 'the model'} has no weights yet; run the model once first")
    refresh_weights(layer)
    names = kind.weight_names(layer)
    weights = [getattr(layer, one) for one in names]
    record = Layer(name, KINDS[kind], sum(map(Tensor.numel, weights)), byte_count(weights))
    reasons = (kind.reason_to_stay_float(layer), *map(reason_to_stay_float, weights))
    record.reason = next(filter(None, reasons), None)
    record.dtype = str(weights[0].dtype)
    if isinstance(choice, Config) and choice.skips(name):
        record.reason = record.reason or SKIPPED
    if not choice and record.kind == "convolution":
        record.reason = SKIPPED
    job = Job(layer, record, kind, choice)
    if not job.is_derived and not all(isinstance(weight, nn.Parameter) for weight in weights):
        is_named = isinstance(choice, Config) and any(matches(x, name) for x in choice.overrides)
        record.reason = record.reason or (None if is_named else NOT_A_PARAMETER)
    arrangement = kind.weights_are_transposed, kind.taps_of(layer), getattr(layer, "groups", 1)
    for one, weight in zip(names, weights, strict=True):
        # A derived weight is freed at once, and the next may get its address.
        job.keys[one] = object() if job.is_derived else (identity(weight), *arrangement)
    return job


def adapters_in(model: nn.Module) -> set[nn.Module]:
    """The layers that PEFT trains and saves, by the attribute that its wrappers list them in."""
    return {
        layer
        for wrapper in model.modules()
        for name in getattr(type(wrapper), "adapter_layer_names", ())
        if isinstance(adapter := getattr(wrapper, name, None), nn.Module)
        for layer in adapter.modules()
    }


def _choose_schemes(jobs: list[Job]) -> None:
    """An embedding that is tied to a linear reads that one's copy, asked for or not."""
    linears = [job for job in jobs if job.record.kind == "linear"]
    tables = {job.keys["weight"] for job in jobs if job.record.kind == "embedding"}
    able = [job for job in jobs if not job.record.reason]
    schemes: dict[Any, Scheme] = {}
    for job in able:
        if job.choice and job.record.kind != "embedding":
            is_last = bool(linears) and job is linears[-1]
            job.is_head = bool(tables) and (is_last or job.keys.get("weight") in tables)
            job.scheme = (
                job.choice.scheme_for(job.record.name, is_head=job.is_head)
                if isinstance(job.choice, Config)
                else job.choice
            ).for_layer(job.kind.taps_of(job.layer), job.kernel_shape)
            for key in job.keys.values():
                schemes.setdefault(key, job.scheme)
    in_float = {job.keys["weight"] for job in linears} - schemes.keys()
    for job in able:
        if job.record.kind == "embedding":
            own = TABLE if isinstance(job.choice, Config) else job.choice
            job.scheme = schemes.get(job.keys["weight"], own)
            if job.scheme and job.keys["weight"] in in_float:
                job.scheme, job.record.reason = None, "the model also reads its table in float"
        job.record.reason = None if job.scheme else job.record.reason or SKIPPED


def _refuse_unsupported(selected: list[tuple[str, nn.Module, Choice]]) -> None:
    asked = [layer for _, layer, choice in selected if choice and replacement_for(layer) is None]
    kinds = {float_class(layer).__name__ for layer in asked if not any(layer.children())}
    if kinds:
        raise GraphQuantError(
            f"quantize_dynamic cannot quantize {', '.join(sorted(kinds))}; it takes linear, "
            "attention, embedding and recurrent layers, and 1D and 2D convolutions"
        )


@torch.no_grad()
def plan(model: nn.Module, spec: Any, dtype: Any = torch.int8) -> list[Job]:
    """A job for each float layer that has weight matrices."""
    selected, adapters = list(select(model, spec, dtype)), adapters_in(model)
    jobs = [job for entry in selected if (job := _job(*entry))]
    for job in jobs:
        if job.layer in adapters:
            job.record.reason = "it belongs to a PEFT adapter"
    _choose_schemes(jobs)
    if not any(job.kind and job.choice for job in jobs):
        _refuse_unsupported(selected)
    return jobs


def ties_of(model: nn.Module) -> list[list[str]]:
    """Each group of names that lead to one parameter."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter) if nn.parameter.is_lazy(parameter) else identity(parameter)].append(
            name
        )
    return [group for group in names.values() if len(group) > 1]
