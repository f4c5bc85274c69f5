"""Weights that a layer derives from others: weight_norm, spectral_norm, pruning."""

import torch
from torch import nn
from torch.nn.utils import parametrize

from graph_quant._support.compat import torch_modules


def has_derived_weights(layer: nn.Module) -> bool:
    return bool(torch_modules.weight_hooks(layer)) or parametrize.is_parametrized(layer)


def refresh_weights(layer: nn.Module) -> None:
    """Recomputes weights that hooks derive, which they do only when the layer is called."""
    training = layer.training
    layer.training = False
    try:
        for hook, _ in torch_modules.weight_hooks(layer):
            hook(layer, ())
    finally:
        layer.training = training


def fix_weights(layer: nn.Module) -> None:
    """Makes each derived weight a plain parameter with its current value."""
    for _, remove in torch_modules.weight_hooks(layer):
        remove()
    if parametrize.is_parametrized(layer):
        # Torch's own removal changes a class that the source model shares.
        with torch.no_grad():
            values = {name: getattr(layer, name) for name in layer.parametrizations}  # type: ignore[union-attr]
        layer.__class__ = parametrize.type_before_parametrizations(layer)
        del layer.parametrizations
        for name, value in values.items():
            layer.register_parameter(name, nn.Parameter(value, requires_grad=False))
