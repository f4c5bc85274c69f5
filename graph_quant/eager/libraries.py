"""Ties quantized models to the libraries that hold them, and imports none that is not in use."""

import importlib
import sys

from torch import nn

from graph_quant._support.copying import Model
from graph_quant.eager.adoption import adopt_states
from graph_quant.eager.kinds import kind_of
from graph_quant.eager.layers import QuantizedLayer
from graph_quant.eager.swapping import dequantize

_HOLDS_TRAINED_COPIES = "graph_quant_holds_trained_copies"


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    library = type(parent).__module__.partition(".")[0]
    if library == "sentence_transformers" and kind_of(child):
        # It builds its own small layers in float, and then loads their states.
        adopt_states(child)
    elif library == "peft" and name == "modules_to_save":
        vars(child)[_HOLDS_TRAINED_COPIES] = True
    elif _HOLDS_TRAINED_COPIES in vars(parent):
        # PEFT trains these copies, and saves them with the adapter.
        for layer in [x for x in child.modules() if isinstance(x, QuantizedLayer)]:
            dequantize(layer)


def watch_new_modules() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_new_child)


def connect_libraries(model: Model) -> Model:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for part in model.modules():
        if isinstance(part, base):
            importlib.import_module("graph_quant.hf.saving").keep_quantized_when_saved(part)
            importlib.import_module("graph_quant.hf.generation").narrow_logits_processors(part)
    return model
