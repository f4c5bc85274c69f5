"""Refuses a PEFT adapter of which a quantized model would silently get only a part.

PEFT finds tied layers and the weights that `target_parameters` names through `named_parameters`,
which does not list a quantized weight.
"""

import traceback
from typing import Any

from torch import nn

from graph_quant._support.errors import GraphQuantError
from graph_quant.eager.layers import QuantizedLayer

_WAY_OUT = (
    "merge the adapter into the float model before you quantize, or leave that layer in float"
)


def _injection() -> tuple[nn.Module, Any] | None:
    """The model and the config, if this thread is in PEFT's `inject_adapter`. No hook has them."""
    for frame, _ in traceback.walk_stack(None):
        is_pefts = frame.f_globals.get("__name__", "").startswith("peft.")
        if is_pefts and frame.f_code.co_name == "inject_adapter":
            given = frame.f_locals
            if {"self", "model", "adapter_name"} <= set(given):
                return given["model"], given["self"].peft_config.get(given["adapter_name"])
    return None


def _needs_ties(config: object) -> bool:
    settings = ("trainable_token_indices", "token_indices", "ensure_weight_tying")
    return any(getattr(config, name, None) for name in settings)


def check_adapter_is_whole() -> None:
    """Called as PEFT builds a wrapper, which for the first one is before the model has changed."""
    model, config = _injection() or (nn.Module(), None)
    targets = tuple(f".{name}" for name in getattr(config, "target_parameters", None) or ())
    needs_ties = _needs_ties(config)
    for name, layer in model.named_modules() if targets or needs_ties else ():
        for part, matrix in layer.matrices().items() if isinstance(layer, QuantizedLayer) else ():
            weight = f"{name.replace('.base_layer', '')}.{part}"
            if f".{weight}".endswith(targets):
                raise GraphQuantError(
                    f"this adapter changes {weight} itself, which is quantized; {_WAY_OUT} with "
                    f"Config(skip=['*{name.rpartition('.')[2]}'])"
                )
            if needs_ties and matrix.is_tied:
                raise GraphQuantError(
                    f"this adapter trains {weight} together with the layers that are tied to it, "
                    f"which PEFT cannot find once they are quantized; {_WAY_OUT}, and those too, "
                    "with Config(skip=[...])"
                )
