"""Stops transformers from saving quantized layers as if they were float.

A model of which only a part was given to `quantize_dynamic` has its stock `save_pretrained`. The
part does not know what holds it, so it finds out when it is asked for its state.
"""

import traceback

from torch import nn

from graph_quant._support.errors import GraphQuantError

_SAVER = ("transformers.modeling_utils", "save_pretrained")


def saves_adapter_alone(model: nn.Module) -> bool:
    """As `save_pretrained` does after `load_adapter` or `add_adapter`."""
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def refuse_save_as_float() -> None:
    for frame, _ in traceback.walk_stack(None):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) != _SAVER:
            continue
        model = frame.f_locals["self"]
        if getattr(model, "hf_quantizer", None) is None and not saves_adapter_alone(model):
            raise GraphQuantError(
                f"no weights were saved, since only a part of this {type(model).__name__} was "
                "given to quantize_dynamic, and the folder would not load. Pass the whole model "
                'and name the part, as in gq.quantize_dynamic(model, {"encoder"})'
            )
