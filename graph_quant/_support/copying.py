"""Copies a model, and copies its weights only if something is about to write to them."""

import copy
import functools
import inspect
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, fx, nn

from graph_quant._support.calls import Function
from graph_quant._support.compat import torch_dispatch, torch_dynamo, torch_ops
from graph_quant._support.tensors import storage_of

_MOST_STEPS = 12
_MOST_ITEMS = 256

Model = TypeVar("Model", bound=nn.Module)
Result = TypeVar("Result")


class _Globals(dict[str, object]):
    """A function's globals, with a few replaced."""

    def __init__(self, original: dict[str, object]) -> None:
        super().__init__({k: original[k] for k in ("__name__", "__builtins__") if k in original})
        self.original = original

    def __missing__(self, name: str) -> object:
        return self.original[name]


def global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from global_names(inner) if isinstance(inner, types.CodeType) else ()


def _used_globals(function: Function) -> dict[str, object]:
    scope = function.__globals__
    scope = {**scope.original, **scope} if isinstance(scope, _Globals) else scope
    return {name: scope[name] for name in global_names(function.__code__) if name in scope}


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _wrapped(value: object) -> list[object]:
    """Returns what a function, a method, a partial or a weak reference holds."""
    if isinstance(value, types.FunctionType):
        defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        return [*map(_content, value.__closure__ or ()), *defaults, *vars(value).values()]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.BuiltinMethodType):
        return [value.__self__]
    return [value()] if isinstance(value, weakref.ref) else []


def _held(value: object) -> Iterable[object]:
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return list(items) if len(value) <= _MOST_ITEMS else ()
    is_plain = not isinstance(value, type | types.ModuleType | Tensor | nn.Module)
    return list(getattr(value, "__dict__", {}).values()) if is_plain else ()


class _Rebinder:
    """A helper that points the functions which refer to a model, such as hooks, at its copy.

    It puts empty copies of them in the `memo` of a deep copy, and `fill` completes them after it.
    """

    def __init__(self, modules: list[nn.Module], memo: dict[int, Any]) -> None:
        self._modules, self._memo = modules, memo
        self._members = set(map(id, modules))
        for module in modules:
            self._members.update(map(id, module.parameters(recurse=False)))
            self._members.update(map(id, module.buffers(recurse=False)))
        attributes = [x for module in modules for x in vars(module).values()]
        mutable = {id(x) for x in attributes if isinstance(x, Tensor | dict | list)}
        self._owned = self._members | mutable
        self._pending: list[types.FunctionType] = []
        for value in attributes:
            self._seed(value)

    def _refers_to_model(self, value: object, seen: set[int] | None = None) -> bool:
        if id(value) in self._owned:
            return True
        seen = set() if seen is None else seen
        if id(value) in seen or len(seen) > _MOST_STEPS * _MOST_ITEMS:
            return False
        seen.add(id(value))
        near = _used_globals(value).values() if inspect.isfunction(value) else _held(value)
        if any(id(x) in self._members for x in near):
            return True
        return any(self._refers_to_model(inner, seen) for inner in _wrapped(value))

    def _seed(self, value: object, steps: int = _MOST_STEPS) -> None:
        if id(value) in self._memo or not steps or isinstance(value, str | int | float | None):
            return
        if type(value) in (dict, OrderedDict, set) and not value:
            return
        if isinstance(value, types.FunctionType):
            if not self._refers_to_model(value):
                return
            # A cell that holds none of the model stays shared, so `nonlocal` reaches its owner.
            cells = [
                types.CellType() if self._refers_to_model(_content(cell)) else cell
                for cell in value.__closure__ or ()
            ]
            is_global = any(id(x) in self._members for x in _used_globals(value).values())
            original = getattr(value.__globals__, "original", value.__globals__)
            scope = _Globals(original) if is_global else value.__globals__
            self._memo[id(value)] = types.FunctionType(value.__code__, scope, closure=tuple(cells))
            self._pending.append(value)
        wrapped = _wrapped(value)
        # Containers are searched less deeply than chains of wrappers.
        for inner in wrapped or _held(value):
            self._seed(inner, steps - 1 if wrapped else max(steps - 4, 0))

    def _rebound(self, value: object) -> Any:
        if id(value) in self._memo and (id(value) in self._owned or callable(value)):
            return self._memo[id(value)]
        if not self._refers_to_model(value):
            return value
        if isinstance(value, weakref.ref):
            return weakref.ref(self._rebound(value()))
        if isinstance(value, types.BuiltinMethodType):
            return getattr(self._rebound(value.__self__), value.__name__)
        if isinstance(value, types.MethodType):
            return types.MethodType(self._rebound(value.__func__), self._rebound(value.__self__))
        return copy.deepcopy(value, self._memo)

    def fill(self) -> None:
        for old in self._pending:
            new = self._memo[id(old)]
            for cell, before in zip(new.__closure__ or (), old.__closure__ or (), strict=True):
                if cell is not before:
                    cell.cell_contents = self._rebound(before.cell_contents)
            if new.__globals__ is not old.__globals__:
                used = {k: x for k, x in _used_globals(old).items() if id(x) in self._members}
                new.__globals__.update({k: self._memo[id(x)] for k, x in used.items()})
            new.__defaults__ = tuple(map(self._rebound, old.__defaults__ or ())) or None
            keyword_defaults = old.__kwdefaults__ or {}
            new.__kwdefaults__ = {k: self._rebound(x) for k, x in keyword_defaults.items()}
            for fact in functools.WRAPPER_ASSIGNMENTS:
                setattr(new, fact, getattr(old, fact))
            vars(new).update({name: self._rebound(x) for name, x in vars(old).items()})
        # A deep copy leaves the function of a bound method alone.
        for module in self._modules:
            state = vars(self._memo[id(module)])
            for name, value in vars(module).items():
                if isinstance(value, types.MethodType) and name in state:
                    state[name] = self._rebound(value)


def copy_model(model: Model, *, share_parameters: bool = True) -> Model:
    """Returns a deep copy. Nothing may write to parameters that it shares: see `isolated`.

    Unlike `deepcopy`, it takes derived weights, shares attributes that cannot be copied, and
    points hooks and wrappers that close over the model at the copy.
    """
    modules = list(model.modules())
    memo: dict[int, Any] = {id(x): _alias(x, share=share_parameters) for x in model.parameters()}
    for module in modules:
        # Each graph has a class of its own, which holds its code.
        base: Any = fx.GraphModule if isinstance(module, fx.GraphModule) else object
        memo[id(module)] = base.__new__(type(module))
        for value in (*vars(module).values(), *module.buffers(recurse=False)):
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    rebinder = _Rebinder(modules, memo)
    for module in modules:
        state = torch_dynamo.copyable_state(module)
        vars(memo[id(module)]).update({k: _copy_or_share(x, memo) for k, x in state.items()})
    rebinder.fill()
    for module in modules:
        torch_dynamo.finish_copy(memo[id(module)], module)
    duplicate: Model = memo[id(model)]
    return duplicate


def _alias(parameter: nn.Parameter, *, share: bool) -> nn.Parameter:
    if type(parameter) is not nn.Parameter:
        return copy.deepcopy(parameter)
    data = parameter.data if share else parameter.data.clone()
    alias = nn.Parameter(data, requires_grad=parameter.requires_grad)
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
    """A write to a shared parameter. It is no Exception, which the model's code might catch."""


class Isolation:
    """A source of copies of a model, which stops any write to memory that they share."""

    def __init__(self, model: nn.Module, *, shares: bool) -> None:
        self._shares = shares
        plain = (x for x in model.parameters() if type(x) is nn.Parameter and x.numel())
        self._shared = set(map(storage_of, plain)) - {0} if shares else set()

    def copy(self, model: Model) -> Model:
        return copy_model(model, share_parameters=self._shares)

    def watch(self) -> "_Watch":
        return _Watch(self._shared)

    def guard(self) -> AbstractContextManager[object]:
        """Returns a context like `watch`, for a caller that does not ask what was written."""
        return self.watch() if torch_dispatch.has_dispatch_modes() else torch.random.fork_rng([])


class _Watch(torch_ops.OpWatcher):
    """A mode that notes the memory which ops write to, and restores the random generator."""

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
    """Runs `work` on copies that share the parameters, or on whole copies if it writes to one.

    `nn.Embedding(max_norm=1)` is such a writer. The work then starts again.
    """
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
    """Returns a copy in eval mode. A frozen module has no modes."""
    duplicate = copy.deepcopy(module)
    return duplicate.eval() if hasattr(duplicate, "training") else duplicate


def set_eval(model: nn.Module) -> None:
    """Sets eval mode through any override of `train`, which may merge an adapter's weight."""
    try:
        model.eval()
    except NotImplementedError:
        # The module of an exported program has no modes.
        for module in model.modules():
            module.training = False
