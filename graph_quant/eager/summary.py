"""The summary of a model as it is now, since its code may have replaced quantized layers."""

import dataclasses

import torch
from torch import fx, nn

from graph_quant.eager.kinds import KINDS, is_unbuilt, kind_of, replacement_for
from graph_quant.eager.layers import QuantizedLayer
from graph_quant.eager.plan import unsupported_layer
from graph_quant.quant.table import float_record, quantized_record
from graph_quant.record import Layer, Summary, has_own_summary, summary

_ADDED = "it was added or replaced after the model was quantized"


def _float_layer(name: str, layer: nn.Module, recorded: Layer | None) -> Layer | None:
    kind = replacement_for(layer)
    if kind is None:
        found = unsupported_layer(name, layer)
        if found and recorded and recorded.reason:
            found.reason = recorded.reason
        return found
    if is_unbuilt(layer):
        return None
    if recorded is None or recorded.scheme or recorded.kind != KINDS[kind]:
        recorded = Layer(name, KINDS[kind], parameters=0, bytes=0, reason=_ADDED)
    # Reading a derived weight would compute it, and can move its state on.
    own = dict(layer.named_parameters(recurse=False))
    weights = [own[one] for one in kind.weight_names(layer) if one in own]
    return float_record(name, recorded.kind, weights, recorded.reason) if weights else recorded


def _is_within(name: str, parents: list[str]) -> bool:
    return any(not parent or name == parent or name.startswith(f"{parent}.") for parent in parents)


def current_summary(module: nn.Module) -> Summary:
    """Lists the layers of a quantized module, and why any stayed in float."""
    record = summary(module)
    owners = {name: part for name, part in module.named_modules() if has_own_summary(part)}
    # No code can replace a layer of a graph, a script or a program, so their records still hold.
    fixed = [
        name
        for name, part in owners.items()
        if isinstance(part, fx.GraphModule | torch.jit.ScriptModule)
        or hasattr(type(part), "graph_quant_is_program")
    ]
    layers = [layer for layer in record.layers if _is_within(layer.name, fixed)]
    parts = dict(module.named_modules(remove_duplicate=False))
    recorded = {parts[layer.name]: layer for layer in record.layers if layer.name in parts}
    for name, part in module.named_modules():
        if _is_within(name, fixed) or not _is_within(name, [*owners]):
            continue
        # A shared layer keeps the name that it was selected by.
        name = recorded[part].name if part in recorded else name
        if isinstance(part, QuantizedLayer):
            weights = [*part.quantized_weights().values()]
            layers.append(quantized_record(name, KINDS[kind_of(part)], weights))
        elif layer := _float_layer(name, part, recorded.get(part)):
            layers.append(layer)
    return dataclasses.replace(record, layers=layers)
