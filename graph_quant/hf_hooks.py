"""The hooks through which lower layers use `hf/`, which is imported only on first use.

Importing it needs transformers, and takes seconds.
"""

from types import ModuleType
from typing import Any

from torch import nn

from graph_quant._support import pickling
from graph_quant._support.calls import Function
from graph_quant._support.locks import import_without_forks
from graph_quant._support.version import transformers_problem
from graph_quant.eager import libraries
from graph_quant.engine import compiled


def _saving() -> ModuleType:
    return import_without_forks("graph_quant.hf.saving")


def _loop_module(model: nn.Module, name: str) -> ModuleType | None:
    """Imports a module of the native loop. Returns None if the loop cannot serve this model."""
    if not libraries.is_pretrained(model) or transformers_problem():
        return None
    try:
        return import_without_forks(f"graph_quant.hf.loop.{name}")
    except (ImportError, AttributeError) as error:
        compiled.note_unknown_release(model, error)
        return None


@pickling.register_transformers_names.provide
def _register_names() -> None:
    _saving()


@libraries.quantized_saver.provide
def _quantized_saver(method: str) -> Function:
    return _saving().SAVERS[method]


@compiled.with_native_loop.provide
def _with_native_loop(model: nn.Module) -> nn.Module:
    methods = _loop_module(model, "methods")
    return methods.with_native_loop(model) if methods else model


@compiled.batch_generator.provide
def _batch_generator(model: nn.Module) -> Function:
    owner: Any = _loop_module(model, "many_prompts") or type(model)
    return owner.generate_batch
