"""Dynamo, and the wrappers that `torch.compile` puts on a module."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn


def _is_compiled_wrapper(module: nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule"


def copyable_state(module: nn.Module) -> dict[str, Any]:
    """Without what is compiled for the module, and so bound to it."""
    bound = ("forward", "_forward", "dynamo_ctx") if _is_compiled_wrapper(module) else ()
    return {k: x for k, x in vars(module).items() if k not in ("_compiled_call_impl", *bound)}


def finish_copy(duplicate: Any, original: Any) -> None:
    if _is_compiled_wrapper(original):
        vars(duplicate)["dynamo_ctx"] = original.dynamo_ctx
        duplicate._initialize()
    elif isinstance(original, fx.GraphModule):
        duplicate.graph = duplicate.graph


def uncompile(model: nn.Module) -> None:
    """Capture wants the model's own code."""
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
    """Keeps the names that the wrapper of `torch.compile` gives to the layers."""

    _orig_mod: nn.Module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._orig_mod(*args, **kwargs)


def signature_of(model: nn.Module) -> inspect.Signature:
    if isinstance(model, Uncompiled):
        return signature_of(model._orig_mod)
    if not isinstance(model.forward, torch.ScriptMethod):
        return inspect.signature(model.forward)
    parameter = inspect.Parameter
    return inspect.Signature(
        [
            parameter(
                x.name,
                parameter.KEYWORD_ONLY if x.kwarg_only else parameter.POSITIONAL_OR_KEYWORD,
                default=x.default_value if x.has_default_value() else parameter.empty,
            )
            for x in model.forward.schema.arguments[1:]
        ]
    )


def constant_to_dynamo(function: Any) -> Any:
    """As `torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True
    return function


def example_value(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def break_reason(module: fx.GraphModule) -> str | None:
    """Why Dynamo ended the graph before its function's end, and where."""
    why: Any = getattr(module, "compile_subgraph_reason", None)
    if not (why and why.graph_break):
        return None
    places = [f"{frame.filename}:{frame.lineno}: " for frame in why.user_stack[-1:]]
    return "".join([*places, str(why.reason).strip().partition("\n")[0]])


def mode_switch(node: fx.Node) -> tuple[str, bool] | None:
    """Which mode a node of Dynamo's sets, and whether it turns it on."""
    name = getattr(node.target, "__name__", "")
    if name == "_enter_autocast":
        return "autocast", len(node.args) < 3 or bool(node.args[2])
    if name == "_set_grad_enabled":
        return "grad", bool(node.args[0])
    return ("none", False) if name in ("_exit_autocast", "_log_api_usage_once") else None


def dynamo_compile(function: Any, backend: Any, settings: dict[str, Any], **options: Any) -> Any:
    """As `torch.compile`, with those settings that this torch has. They hold only while Dynamo
    compiles, under its lock: on an older torch they are the whole process's."""
    dynamo = importlib.import_module("torch._dynamo")
    known = {name: value for name, value in settings.items() if hasattr(dynamo.config, name)}
    context = dynamo.optimize(backend, disable=dynamo.config.disable, **options)
    # It has none where the user has turned Dynamo off.
    if callback := getattr(context, "callback", None):
        convert = callback._torchdynamo_orig_backend

        @functools.wraps(convert)
        def with_settings(*args: Any, **kwargs: Any) -> Any:
            with dynamo.config.patch(**known):
                return convert(*args, **kwargs)

        callback._torchdynamo_orig_backend = with_settings
    return context(function)


def dynamo_refusals() -> tuple[type[Exception], ...]:
    errors = importlib.import_module("torch._dynamo.exc")
    names = ("TorchDynamoException", "FailOnRecompileLimitHit")
    return tuple(getattr(errors, name) for name in names if hasattr(errors, name))


def dict_version() -> Callable[[dict[Any, Any]], int]:
    version: Callable[[dict[Any, Any]], int] = torch._C._dynamo.guards.dict_version
    return version
