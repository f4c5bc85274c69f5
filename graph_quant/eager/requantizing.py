"""Refuses to give a layer that is quantized already another scheme. Its float weights are gone."""

import dataclasses

import torch
from torch import fx, nn

from graph_quant._support.errors import GraphQuantError
from graph_quant.config import Config, Scheme
from graph_quant.eager.layers import QuantizedLayer
from graph_quant.eager.plan import joined, weights_of
from graph_quant.eager.selection import Spec, select
from graph_quant.quant.table import Choice
from graph_quant.record import own_summary


def _refusal(name: str, stored: object) -> GraphQuantError:
    return GraphQuantError(
        f"the layer {name!r} is quantized already, as {stored}, and cannot get another scheme; "
        "start from the float model"
    )


def _without_scaling(scheme: Scheme) -> Scheme:
    """Fitting decides whether the inputs of a layer that is not rotated are scaled."""
    return dataclasses.replace(scheme, rotation=scheme.rotation if scheme.rotation > 1 else 0)


def _check_layer(name: str, layer: QuantizedLayer, choice: Choice) -> None:
    for weight in weights_of(name, layer, {}):
        asked, stored = choice, weight.form.scheme
        if asked is None or weight.is_lookup or (isinstance(asked, Config) and asked.skips(name)):
            continue
        if isinstance(asked, Config):
            asked = weight.asked_scheme(asked).fitted(weight.form.in_features)
        if _without_scaling(asked) != _without_scaling(stored):
            raise _refusal(name, stored)


def _check_graph(name: str, graph: nn.Module, config: Config) -> None:
    record = own_summary(graph)
    earlier = Config(**record.config or {})
    for layer in record.quantized:
        path = joined(name, layer.name)
        if not config.skips(path) and config.scheme_for(path) != earlier.scheme_for(layer.name):
            raise _refusal(path, layer.scheme)


def refuse_other_schemes(model: nn.Module, spec: Spec, dtype: torch.dtype = torch.int8) -> None:
    """Raises if a layer of the model is quantized otherwise than the spec asks."""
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
