"""Copies a model without copying its weights."""

import copy
from typing import Any, TypeVar

from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)


def copy_sharing_parameters(model: Model) -> Model:
    """A deep copy whose parameters share the model's memory, so nothing may write to them.

    Unlike `deepcopy`, it takes derived weights, and shares attributes that cannot be copied.
    """
    modules = list(model.modules())
    memo: dict[int, Any] = {id(parameter): _alias(parameter) for parameter in model.parameters()}
    for module in modules:
        memo[id(module)] = object.__new__(type(module))
        for value in (*vars(module).values(), *module.buffers(recurse=False)):
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach()
    for module in modules:
        state = {name: _copy_or_share(value, memo) for name, value in vars(module).items()}
        # A compiled forward is bound to the original.
        state.pop("_compiled_call_impl", None)
        vars(memo[id(module)]).update(state)
    duplicate: Model = memo[id(model)]
    return duplicate


def _alias(parameter: nn.Parameter) -> nn.Parameter:
    if type(parameter) is not nn.Parameter:
        return copy.deepcopy(parameter)
    alias = nn.Parameter(parameter.data, parameter.requires_grad)
    vars(alias).update(vars(parameter))
    return alias


def _copy_or_share(value: Any, memo: dict[int, Any]) -> Any:
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # a lock, an open file, a native handle: each fails in its own way
        while len(memo) > known:
            memo.popitem()
        if isinstance(value, dict):
            partial = copy.copy(value)
            partial.update({key: _copy_or_share(item, memo) for key, item in value.items()})
            return partial
        return [_copy_or_share(item, memo) for item in value] if type(value) is list else value


def set_eval(model: nn.Module) -> None:
    """Without calling `train`, whose overrides may write to the shared weights."""
    for module in model.modules():
        module.training = False
