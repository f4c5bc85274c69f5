"""Dynamo, and the wrappers that `torch.compile` puts on a module."""

import inspect
from inspect import Parameter
from typing import Any

import torch
from torch import fx, nn

from graph_quant._support.calls import Function


def _is_compiled_wrapper(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule"


def copyable_state(module: nn.Module) -> dict[str, Any]:
    """Returns a module's attributes, without compiled code that is bound to it."""
    bound = ("forward", "_forward", "dynamo_ctx") if _is_compiled_wrapper(module) else ()
    return {k: x for k, x in vars(module).items() if k not in ("_compiled_call_impl", *bound)}


def finish_copy(duplicate: Any, original: nn.Module) -> None:
    if _is_compiled_wrapper(original):
        vars(duplicate)["dynamo_ctx"] = original.dynamo_ctx
        duplicate._initialize()
    elif isinstance(original, fx.GraphModule):
        duplicate.graph = duplicate.graph


def uncompile(model: nn.Module) -> None:
    """Undoes `torch.compile` and `gq.compile` in place, as capture needs the model's own code."""
    for module in model.modules():
        forward = vars(module).get("forward")
        if _is_compiled_wrapper(module):
            object.__setattr__(module, "__class__", Uncompiled)
            del vars(module)["forward"], vars(module)["dynamo_ctx"]
        elif forward is not None and hasattr(forward, "_torchdynamo_orig_callable"):
            vars(module)["forward"] = forward._torchdynamo_orig_callable
        elif hasattr(forward, "graph_quant_remove"):
            forward.graph_quant_remove()  # type: ignore[union-attr]


class Uncompiled(nn.Module):
    """A stand-in for the wrapper of `torch.compile`, which keeps its names for the layers."""

    _orig_mod: nn.Module

    def forward(self, *args: object, **kwargs: object) -> object:
        return self._orig_mod(*args, **kwargs)


def signature_of(model: nn.Module) -> inspect.Signature:
    if isinstance(model, Uncompiled):
        return signature_of(model._orig_mod)
    if not isinstance(model.forward, torch.ScriptMethod):
        return inspect.signature(model.forward)
    parameters = []
    for x in model.forward.schema.arguments[1:]:
        kind = Parameter.KEYWORD_ONLY if x.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD
        default = x.default_value if x.has_default_value() else Parameter.empty
        parameters.append(Parameter(x.name, kind, default=default))
    return inspect.Signature(parameters)


def constant_to_dynamo(function: Function) -> Function:
    """Does what `torch.compiler.assume_constant_result` does, without importing Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
