"""The types of a call that is passed on, and a walk over its nested arguments."""

from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    """Changes each item of nested arguments. pytree would cost more than the ops it serves."""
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
