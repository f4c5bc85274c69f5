"""Support for transformers, sentence-transformers and PEFT. It imports none that is not in use."""

import functools
import sys
import traceback
from typing import Any, NoReturn

from torch import nn

from graph_quant._support.calls import Function
from graph_quant._support.compat import torch_modules
from graph_quant._support.copying import Model
from graph_quant._support.errors import GraphQuantError
from graph_quant._support.hooks import Hook
from graph_quant._support.pickling import pickled_as
from graph_quant._support.version import transformers_problem
from graph_quant.eager.adoption import adopt_states
from graph_quant.eager.kinds import dequantize, has_quantized_class
from graph_quant.eager.layers import QuantizedLayer

_WAY_OUT = (
    "merge the adapter into the float model before you quantize, or leave that layer in float"
)
_SETTINGS_THAT_NEED_TIES = ("trainable_token_indices", "token_indices", "ensure_weight_tying")
_HOLDS_TRAINED_COPIES = "graph_quant_holds_trained_copies"
# What PEFT's wrappers call the layer that they wrap.
_WRAPPED = ("base_layer", "original_module")
_EMBEDDERS = "sentence_transformers"
# Their `from_pretrained` builds a float model, and has no hook through which it could take ours.
_FLOAT_ONLY_SAVERS = ("diffusers", "huggingface_hub")
# These modules of sentence-transformers load through `load_state_dict`, or hold ones that do.
# The others hand the stored tensors to their constructors, or save a shared layer only in part.
_ADOPTING_MODULES = ("Dense", "CNN", "LSTM", "Router")
# Returns the function that replaces "save_pretrained" or "save", and keeps quantized weights.
quantized_saver: Hook[[str], Function] = Hook()


def _injection() -> tuple[nn.Module, Any] | None:
    """Returns the model and config of a running `inject_adapter` of PEFT, which no hook gets."""
    for frame, _ in traceback.walk_stack(None):
        is_pefts = frame.f_globals.get("__name__", "").startswith("peft.")
        if is_pefts and frame.f_code.co_name == "inject_adapter":
            given = frame.f_locals
            if {"self", "model", "adapter_name"} <= set(given):
                return given["model"], given["self"].peft_config.get(given["adapter_name"])
    return None


def _check_adapter_is_whole() -> None:
    """Refuses an adapter that PEFT would apply only in part, before the model has changed.

    PEFT finds tied layers, and the weights that `target_parameters` names, through
    `named_parameters`, which does not list a quantized weight.
    """
    model, config = _injection() or (nn.Module(), None)
    targets = tuple(f".{name}" for name in getattr(config, "target_parameters", None) or ())
    needs_ties = any(getattr(config, name, None) for name in _SETTINGS_THAT_NEED_TIES)
    if not (targets or needs_ties):
        return
    layers = {name: x for name, x in model.named_modules() if isinstance(x, QuantizedLayer)}
    for name, layer in layers.items():
        for part, matrix in layer.matrices().items():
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


def library_of(kind: object) -> str:
    return str(getattr(kind, "__module__", "")).partition(".")[0]


def has_users_hooks(model: nn.Module) -> bool:
    """Whether any forward hook is set, but for those with which transformers collects outputs."""
    hooks = (hook for part in model.modules() for hook in torch_modules.forward_hooks(part))
    has_global_ones = any(torch_modules.global_forward_hooks())
    return has_global_ones or any(library_of(hook) != "transformers" for hook in hooks)


def _is_from(module: nn.Module, library: str) -> bool:
    return any(library_of(kind) == library for kind in type(module).__mro__)


def is_pretrained(module: nn.Module) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(module, base)


def is_embedder(module: nn.Module) -> bool:
    """Whether the module is a whole model of sentence-transformers, such as a CrossEncoder."""
    return isinstance(module, nn.Sequential) and _is_from(module, _EMBEDDERS)


def _has_quantized_layers(module: nn.Module) -> bool:
    return any(isinstance(part, QuantizedLayer) for part in module.modules())


def _saves_quantized_layers_itself(module: nn.Module) -> bool:
    """Whether the module has quantized layers outside any transformers model inside it."""
    children = [child for child in module.children() if not is_pretrained(child)]
    return isinstance(module, QuantizedLayer) or any(map(_saves_quantized_layers_itself, children))


@pickled_as("refuse_save")
def refuse_save(why: str, /, *_args: object, **_kwargs: object) -> NoReturn:
    raise GraphQuantError(
        f"nothing was saved, since {why}. Use gq.save(q, 'model.safetensors'), and "
        "gq.load('model.safetensors', model=float_model)"
    )


def _refuse(module: nn.Module, method: str, why: str | None = None) -> None:
    why = why or f"{type(module).__name__} could not load its quantized weights again"
    vars(module)[method] = functools.partial(refuse_save, why)


def _connect(part: nn.Module) -> None:
    """Makes the module's own method of saving keep its quantized weights, or else refuse."""
    if is_pretrained(part) or is_embedder(part):
        method = "save_pretrained" if is_pretrained(part) else "save"
        if problem := transformers_problem():
            _refuse(part, method, problem)
        else:
            vars(part)[method] = functools.partial(quantized_saver(method), part)
    elif _is_from(part, _EMBEDDERS):
        adopts = type(part).__name__ in _ADOPTING_MODULES
        if hasattr(type(part), "save") and not adopts and _saves_quantized_layers_itself(part):
            _refuse(part, "save")
    elif hasattr(type(part), "save_pretrained") and _has_quantized_layers(part):
        savers = (kind for kind in type(part).__mro__ if "save_pretrained" in vars(kind))
        if library_of(next(savers, None)) in _FLOAT_ONLY_SAVERS:
            _refuse(part, "save_pretrained")


def connect_libraries(model: Model) -> Model:
    watch_new_modules()
    for part in model.modules():
        _connect(part)
    return model


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Follows PEFT and sentence-transformers as they add a submodule to any module."""
    if child is None:
        return
    library = library_of(type(parent))
    # A second adapter only adds to the dicts of the first one's wrappers.
    is_wrapping = library == "peft" and name in _WRAPPED
    if is_wrapping or (type(parent) is nn.ModuleDict and "peft" in sys.modules):
        _check_adapter_is_whole()
    if library == _EMBEDDERS and has_quantized_class(child):
        # It builds its own small layers in float, and then loads their states.
        adopt_states(child)
    elif library == "peft" and name == "modules_to_save":
        vars(child)[_HOLDS_TRAINED_COPIES] = True
    elif _HOLDS_TRAINED_COPIES in vars(parent):
        # PEFT trains these copies, and saves them with the adapter.
        for layer in [x for x in child.modules() if isinstance(x, QuantizedLayer)]:
            dequantize(layer)
    elif is_embedder(parent) and _has_quantized_layers(child):
        _connect(parent)


@functools.cache
def watch_new_modules() -> None:
    nn.modules.module.register_module_module_registration_hook(_on_new_child)
