"""The nested arguments of torch's functions. pytree would cost more than the ops that it saves."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from graph_quant.engine.layouts import Layout

_SEQUENCES = (tuple, list, torch.Size)
# No value of one of these types equals a value of another.
SELF_DESCRIBING = frozenset(
    {int, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}
)


class UnknownArgument(Exception):
    """No signature can stand for it."""


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    kind = type(value)
    if kind is tuple or kind is torch.Size:
        return tuple([map_leaves(change, item) for item in value])
    if isinstance(value, list):
        return [map_leaves(change, item) for item in value]
    if isinstance(value, dict):
        return {name: map_leaves(change, item) for name, item in value.items()}
    if kind is slice:
        return slice(*map_leaves(change, (value.start, value.stop, value.step)))
    return change(value)


def leaves_of(value: object) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, value)
    return found


def _as_it_is(value: object) -> Hashable:
    if isinstance(value, Layout):
        return value
    raise UnknownArgument


def signature(value: Any, describe: Callable[[Any], Hashable] = _as_it_is) -> Hashable:
    """Equal only for values that no op can tell apart, as it can 1, 1.0 and True.
    `describe` gives that of a tensor, or of whatever stands for one."""
    kind: Any = type(value)
    if kind in SELF_DESCRIBING:
        return value
    if kind is float or kind is bool:
        return kind, value if value else repr(value)
    if kind in _SEQUENCES or isinstance(value, list):
        if SELF_DESCRIBING.issuperset(map(type, value)):
            return kind, *value
        return kind, *[x if type(x) in SELF_DESCRIBING else signature(x, describe) for x in value]
    if kind is slice:
        return kind, signature((value.start, value.stop, value.step), describe)
    if isinstance(value, dict):
        return dict, *value, signature(tuple(value.values()), describe)
    return describe(value)
