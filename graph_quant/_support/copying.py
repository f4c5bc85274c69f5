"""Copies a model, and copies its weights only if something is about to write to them."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from graph_quant._support.closures import Rebinder
from graph_quant._support.compat import torch_dispatch, torch_dynamo, torch_ops
from graph_quant._support.tensors import storage_of

Model = TypeVar("Model", bound=nn.Module)
Result = TypeVar("Result")


def copy_model(model: Model, share_parameters: bool = True) -> Model:
    """A deep copy. Nothing may write to parameters that it shares: see `isolated`.

    Unlike `deepcopy`, it takes derived weights, shares attributes that cannot be copied, and
    points hooks and wrappers that close over the model at the copy.
    """
    modules = list(model.modules())
    memo: dict[int, Any] = {id(x): _alias(x, share_parameters) for x in model.parameters()}
    for module in modules:
        # Each graph has a class of its own, which holds its code.
        base: Any = fx.GraphModule if isinstance(module, fx.GraphModule) else object
        memo[id(module)] = base.__new__(type(module))
        for value in (*vars(module).values(), *module.buffers(recurse=False)):
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    rebinder = Rebinder(modules, memo)
    rebinder.seed()
    for module in modules:
        state = torch_dynamo.copyable_state(module)
        vars(memo[id(module)]).update({k: _copy_or_share(x, memo) for k, x in state.items()})
    rebinder.fill()
    for module in modules:
        torch_dynamo.finish_copy(memo[id(module)], module)
    duplicate: Model = memo[id(model)]
    return duplicate


def _alias(parameter: nn.Parameter, share: bool) -> nn.Parameter:
    if type(parameter) is not nn.Parameter:
        return copy.deepcopy(parameter)
    alias = nn.Parameter(
        parameter.data if share else parameter.data.clone(), parameter.requires_grad
    )
    vars(alias).update(vars(parameter))
    return alias


def _copy_or_share(value: object, memo: dict[int, object]) -> object:
    # Each module has a dozen of these for its hooks, and `deepcopy` is slow on them.
    if type(value) in (OrderedDict, set) and not value and not getattr(value, "__dict__", None):
        return memo.setdefault(id(value), type(value)())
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


class _SharedWrite(BaseException):
    """Not an Exception, which the model's own code might catch."""


class Isolation:
    """Makes copies of a model, and stops any write to memory that they share."""

    def __init__(self, model: nn.Module, shares: bool) -> None:
        self._shares = shares
        plain = (x for x in model.parameters() if type(x) is nn.Parameter and x.numel())
        self._shared = set(map(storage_of, plain)) - {0} if shares else set()

    def copy(self, model: Model) -> Model:
        return copy_model(model, self._shares)

    def watch(self) -> "Watch":
        return Watch(self._shared)

    def guard(self) -> AbstractContextManager[object]:
        """As `watch`, for a caller that does not ask what was written."""
        return self.watch() if torch_dispatch.has_dispatch_modes() else torch.random.fork_rng([])


class Watch(torch_ops.OpWatcher):
    """Notes the memory that ops write to, and whether any draws random numbers."""

    def __init__(self, forbidden: set[int]) -> None:
        super().__init__()
        self._forbidden = forbidden
        self.written: set[int] = set()
        # The generator's state before the first draw.
        self.random_state: Tensor | None = None

    def see(self, op: torch_ops.OpOverload, given: Callable[[], dict[str, Any]]) -> None:
        if self.random_state is None and torch_ops.draws_random_numbers(op, given):
            self.random_state = torch.get_rng_state()
        for value in torch_ops.written_arguments(op, given):
            if type(value) in (Tensor, nn.Parameter) and value.numel():
                if storage_of(value) in self._forbidden:
                    raise _SharedWrite
                self.written.add(storage_of(value))

    def __exit__(self, *details: object) -> None:
        super().__exit__(*details)
        if self.random_state is not None:
            torch.set_rng_state(self.random_state)


def isolated(model: nn.Module, work: Callable[[Isolation], Result]) -> Result:
    """Runs `work` on copies that share the parameters. If it would write to one, as
    `nn.Embedding(max_norm=1)` does, starts again with whole copies."""
    try:
        return work(Isolation(model, shares=torch_dispatch.has_dispatch_modes()))
    except _SharedWrite:
        return work(Isolation(model, shares=False))


def eval_copy(model: Model, isolation: Isolation) -> Model:
    duplicate = isolation.copy(model)
    with isolation.guard():
        set_eval(duplicate)
    return duplicate


def script_copy(module: torch.jit.ScriptModule) -> torch.jit.ScriptModule:
    """In eval mode. A frozen module has no modes."""
    duplicate = copy.deepcopy(module)
    return duplicate.eval() if hasattr(duplicate, "training") else duplicate


def set_eval(model: nn.Module) -> None:
    """Runs any override of `train`, which may merge an adapter into its weight."""
    try:
        model.eval()
    except NotImplementedError:
        # The module of an exported program has no modes.
        for module in model.modules():
            module.training = False
