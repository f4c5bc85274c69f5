"""Makes the functions that close over a model, as hooks and wrappers do, close over its copy."""

import copy
import functools
import types
import weakref
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from graph_quant._support.calls import Function

_MOST_STEPS = 12
_MOST_ITEMS = 256


class _Globals(dict[str, object]):
    """A function's globals, with a few replaced."""

    def __init__(self, original: dict[str, object]) -> None:
        super().__init__({k: original[k] for k in ("__name__", "__builtins__") if k in original})
        self.original = original

    def __missing__(self, name: str) -> object:
        return self.original[name]


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _global_names(inner) if isinstance(inner, types.CodeType) else ()


def _used_globals(function: Function) -> dict[str, object]:
    scope = function.__globals__
    scope = {**scope.original, **scope} if isinstance(scope, _Globals) else scope
    return {name: scope[name] for name in _global_names(function.__code__) if name in scope}


def _content(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _wrapped(value: object) -> list[object]:
    """What a function, or something that only forwards, holds on to."""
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


class Rebinder:
    """`seed` comes before a deep copy of the modules' attributes, and `fill` after it."""

    def __init__(self, modules: list[nn.Module], memo: dict[int, Any]) -> None:
        self._modules, self._memo = modules, memo
        self._members = {
            id(x) for m in modules for x in (m, *m.parameters(False), *m.buffers(False))
        }
        attributes = (x for module in modules for x in vars(module).values())
        self._owned = self._members | {
            id(x) for x in attributes if isinstance(x, Tensor | dict | list)
        }
        self._pending: list[types.FunctionType] = []

    def _leads_back(self, value: object, seen: set[int]) -> bool:
        if id(value) in self._owned:
            return True
        if id(value) in seen or len(seen) > _MOST_STEPS * _MOST_ITEMS:
            return False
        seen.add(id(value))
        near: Iterable[object]
        if isinstance(value, types.FunctionType):
            near = _used_globals(value).values()
        else:
            near = _held(value)
        return any(id(x) in self._members for x in near) or any(
            self._leads_back(inner, seen) for inner in _wrapped(value)
        )

    def _seed(self, value: object, steps: int = _MOST_STEPS) -> None:
        if id(value) in self._memo or not steps or isinstance(value, str | int | float | None):
            return
        if type(value) in (dict, OrderedDict, set) and not value:
            return
        if isinstance(value, types.FunctionType) and self._leads_back(value, set()):
            # A cell that does not lead back stays shared, so `nonlocal` still reaches its owner.
            cells = [
                types.CellType() if self._leads_back(_content(cell), set()) else cell
                for cell in value.__closure__ or ()
            ]
            is_global = any(id(x) in self._members for x in _used_globals(value).values())
            original = getattr(value.__globals__, "original", value.__globals__)
            scope = _Globals(original) if is_global else value.__globals__
            self._memo[id(value)] = types.FunctionType(value.__code__, scope, closure=tuple(cells))
            self._pending.append(value)
        elif isinstance(value, types.FunctionType):
            return
        for inner in _wrapped(value) or _held(value):
            self._seed(inner, steps - 1 if _wrapped(value) else max(steps - 4, 0))

    def seed(self) -> None:
        for module in self._modules:
            for value in vars(module).values():
                self._seed(value)

    def _rebound(self, value: object) -> Any:
        if id(value) in self._memo and (id(value) in self._owned or callable(value)):
            return self._memo[id(value)]
        if not self._leads_back(value, set()):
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
                used = _used_globals(old).items()
                new.__globals__.update(
                    {k: self._memo[id(x)] for k, x in used if id(x) in self._members}
                )
            new.__defaults__ = tuple(map(self._rebound, old.__defaults__ or ())) or None
            new.__kwdefaults__ = {
                k: self._rebound(x) for k, x in (old.__kwdefaults__ or {}).items()
            }
            for fact in functools.WRAPPER_ASSIGNMENTS:
                setattr(new, fact, getattr(old, fact))
            vars(new).update({name: self._rebound(x) for name, x in vars(old).items()})
        # A deep copy leaves the function of a bound method alone.
        for module in self._modules:
            state = vars(self._memo[id(module)])
            for name, value in vars(module).items():
                if isinstance(value, types.MethodType) and name in state:
                    state[name] = self._rebound(value)
