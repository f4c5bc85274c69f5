"""Lets a pickle name only `graph_quant._restore`, so that the package's modules are free to move.

Whatever a pickle calls is registered here under a name. Those names must never change.
"""

import functools
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from graph_quant._support.errors import GraphQuantError
from graph_quant._support.hooks import Hook
from graph_quant._support.version import FORMAT_VERSION, check_format_version

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
_Class = TypeVar("_Class", bound=type)
# What `__reduce__` returns.
Reduced = tuple[Any, ...]

_functions: dict[str, Callable[..., object]] = {}
_classes: dict[str, type] = {}
# Names with this prefix are registered by a subpackage that imports transformers.
_OF_TRANSFORMERS = "hf."
register_transformers_names: Hook[[], None] = Hook()


def _registered(known: dict[str, Result], name: str) -> Result:
    if name.startswith(_OF_TRANSFORMERS):
        register_transformers_names()
    if name not in known:
        raise GraphQuantError(f"this pickle needs {name!r}; upgrade graph-quant")
    return known[name]


def _restore(format_version: int, what: str | dict[str, object]) -> object:
    """Returns the function of that name, or the graph of that plain data."""
    check_format_version(format_version)
    if isinstance(what, dict):
        return _functions["graph"](what)
    return _registered(_functions, what)


_restore.__module__ = "graph_quant"


def reduced_graph(plain: object) -> Reduced:
    return _restore, (FORMAT_VERSION, plain)


class _NamedFunction(Generic[Parameters, Result]):
    def __init__(self, name: str, function: Callable[Parameters, Result]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name, self._function = name, function
        _functions[name] = self

    def __call__(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> Reduced:
        return _restore, (FORMAT_VERSION, self._name)


def pickled_as(
    name: str,
) -> Callable[[Callable[Parameters, Result]], _NamedFunction[Parameters, Result]]:
    return functools.partial(_NamedFunction, name)


def class_pickled_as(name: str) -> Callable[[_Class], _Class]:
    """Registers a class under a name. Its own `__reduce__` must then call `reduced`."""

    def register(kind: _Class) -> _Class:
        _classes[name] = kind
        return kind

    return register


def name_of(kind: type) -> str | type:
    """Returns the name that a class is registered under, or else the class itself."""
    return next((name for name, known in _classes.items() if known is kind), kind)


def class_named(name: str | type) -> type:
    return _registered(_classes, name) if isinstance(name, str) else name


@pickled_as("new")
def _new(name: str | type) -> object:
    return object.__new__(class_named(name))


def reduced(instance: object, state: object) -> Reduced:
    """Returns a `__reduce__` value. The state is set last, and so may refer to the instance."""
    return _new, (name_of(type(instance)),), state
