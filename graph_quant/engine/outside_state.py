"""Watches what decides a model's calls, but is in no module's own dicts."""

import contextlib
import operator
from collections.abc import Iterable, Iterator, Mapping

from torch import nn

from graph_quant._support.nesting import MOST_LEVELS

Container = list[object] | tuple[object, ...] | dict[object, object]


def _methods(members: Mapping[str, object]) -> dict[str, int]:
    is_code = (classmethod, staticmethod, property)
    return {name: id(x) for name, x in members.items() if callable(x) or isinstance(x, is_code)}


class Methods:
    """Those of the modules' classes. Dynamo does not guard against a patch to one."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        classes = {kind for module in modules for kind in type(module).__mro__}
        self._views = [vars(kind) for kind in classes - {nn.Module, object}]
        self._copies = [dict(view) for view in self._views]

    def is_unchanged(self) -> bool:
        # A class may hold a tensor, which has no truth value.
        with contextlib.suppress(RuntimeError, ValueError):
            if self._views == self._copies:
                return True
        # Libraries also keep flags and caches on classes, and Dynamo guards those that it reads.
        before, self._copies = self._copies, [dict(view) for view in self._views]
        return [*map(_methods, before)] == [*map(_methods, self._copies)]


def _items(container: Container) -> list[object]:
    return list(container.values() if isinstance(container, dict) else container)


def _holders_of_layers(value: object, above: tuple[int, ...] = ()) -> Iterator[Container]:
    """The plain containers in `value`, itself included, that lead to a module or a parameter.
    `above` has the ids of the containers around it."""
    if not isinstance(value, list | tuple | dict) or id(value) in above or len(above) > MOST_LEVELS:
        return
    items, path = _items(value), (*above, id(value))
    inner = [holder for item in items for holder in _holders_of_layers(item, path)]
    if inner or any(isinstance(item, nn.Module | nn.Parameter) for item in items):
        yield value
        yield from inner


def holds_a_layer(value: object) -> bool:
    return any(True for _ in _holders_of_layers(value))


class LayerLists:
    """Plain lists and dicts of layers. A graph holds the weights that they led to as constants."""

    def __init__(self, attributes: Iterable[object]) -> None:
        self._holders = [holder for value in attributes for holder in _holders_of_layers(value)]
        self._items = [*map(_items, self._holders)]

    def is_unchanged(self) -> bool:
        return all(
            len(holder) == len(items) and all(map(operator.is_, _items(holder), items))
            for holder, items in zip(self._holders, self._items, strict=True)
        )
