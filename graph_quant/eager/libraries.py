"""Ties quantized models to the libraries that hold them, and imports none that is not in use."""

import functools
import importlib
import logging
import sys
from types import ModuleType
from typing import Any, NoReturn

from torch import nn

from graph_quant._support.compat import torch_modules
from graph_quant._support.copying import Model
from graph_quant._support.errors import GraphQuantError
from graph_quant._support.forks import import_without_forks
from graph_quant._support.pickling import pickled_as
from graph_quant._support.version import transformers_problem
from graph_quant.eager.adapters import check_adapter_is_whole
from graph_quant.eager.adoption import adopt_states
from graph_quant.eager.kinds import has_quantized_class
from graph_quant.eager.layers import QuantizedLayer
from graph_quant.eager.swapping import dequantize

_HOLDS_TRAINED_COPIES = "graph_quant_holds_trained_copies"
# What PEFT's wrappers call the layer that they wrap.
_WRAPPED = ("base_layer", "original_module")
_EMBEDDERS = "sentence_transformers"
# Their `from_pretrained` builds a float model, and has no hook through which it could take ours.
_FLOAT_ONLY_SAVERS = ("diffusers", "huggingface_hub")
# These modules of sentence-transformers load through `load_state_dict`, or hold ones that do.
# The others hand the stored tensors to their constructors, or save a shared layer only in part.
_ADOPTING_MODULES = ("Dense", "CNN", "LSTM", "Router")


def library_of(kind: object) -> str:
    return str(getattr(kind, "__module__", "")).partition(".")[0]


def has_users_hooks(model: nn.Module) -> bool:
    """transformers collects hidden states through hooks of its own."""
    hooks = (hook for part in model.modules() for hook in torch_modules.forward_hooks(part))
    has_global_ones = any(torch_modules.global_forward_hooks())
    return has_global_ones or any(library_of(hook) != "transformers" for hook in hooks)


def _is_from(module: nn.Module, library: str) -> bool:
    return any(library_of(kind) == library for kind in type(module).__mro__)


def _is_pretrained(module: nn.Module) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(module, base)


def is_embedder(module: nn.Module) -> bool:
    """A whole model of sentence-transformers, such as a SentenceTransformer or a CrossEncoder."""
    return isinstance(module, nn.Sequential) and _is_from(module, _EMBEDDERS)


def _has_quantized_layers(module: nn.Module) -> bool:
    return any(isinstance(part, QuantizedLayer) for part in module.modules())


def _saves_quantized_layers_itself(module: nn.Module) -> bool:
    """Those of a transformers model inside it are that model's to save."""
    children = [child for child in module.children() if not _is_pretrained(child)]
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
    if _is_pretrained(part):
        if problem := transformers_problem():
            return _refuse(part, "save_pretrained", problem)
        importlib.import_module("graph_quant.hf.saving").keep_quantized_when_saved(part)
    elif is_embedder(part):
        if problem := transformers_problem():
            return _refuse(part, "save", problem)
        importlib.import_module("graph_quant.hf.saving").save_embedder_in_one_step(part)
    elif _is_from(part, _EMBEDDERS):
        adopts = type(part).__name__ in _ADOPTING_MODULES
        if hasattr(type(part), "save") and not adopts and _saves_quantized_layers_itself(part):
            _refuse(part, "save")
    elif hasattr(type(part), "save_pretrained") and _has_quantized_layers(part):
        savers = (kind for kind in type(part).__mro__ if "save_pretrained" in vars(kind))
        if library_of(next(savers, None)) in _FLOAT_ONLY_SAVERS:
            _refuse(part, "save_pretrained")


def note_own_loop(model: nn.Module, reason: object) -> None:
    """Says in a compiled model's summary why `generate` does not take the native loop."""
    vars(model)["forward"].plans.note(f"the library's own loop in generate, because {reason}")


def note_unknown_release(model: nn.Module, error: Exception) -> None:
    """As `note_own_loop`, for a name that the native loop expects of transformers."""
    logging.getLogger("graph_quant").debug("transformers lacks a name here:", exc_info=error)
    note_own_loop(model, f"this transformers lacks a name that the native one needs ({error})")


def _part_of_the_loop(model: nn.Module, name: str) -> ModuleType | None:
    if not _is_pretrained(model) or transformers_problem():
        return None
    try:
        return import_without_forks(f"graph_quant.hf.loop.{name}")
    except (ImportError, AttributeError) as error:
        note_unknown_release(model, error)
        return None


def with_native_loop(model: nn.Module) -> nn.Module:
    """What to call a compiled model's `generate` on."""
    methods = _part_of_the_loop(model, "methods")
    twin: nn.Module = methods.with_native_loop(model) if methods else model
    return twin


@pickled_as("generate_batch")
def generate_batch(model: nn.Module, /, *args: object, **kwargs: object) -> object:
    """That of a compiled model."""
    owner: Any = _part_of_the_loop(model, "many_prompts") or type(model)
    return owner.generate_batch(model, *args, **kwargs)


def connect_libraries(model: Model) -> Model:
    watch_new_modules()
    for part in model.modules():
        _connect(part)
    return model


def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    library = library_of(type(parent))
    # A second adapter only adds to the dicts of the first one's wrappers.
    is_wrapping = library == "peft" and name in _WRAPPED
    if is_wrapping or (type(parent) is nn.ModuleDict and "peft" in sys.modules):
        check_adapter_is_whole()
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
