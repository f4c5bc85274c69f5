"""The values that a decoding step is given, down to those inside its cache."""

import functools
from typing import Any

from torch import nn

from graph_quant.eager.libraries import library_of


@functools.lru_cache(256)
def holds_state(kind: type) -> bool:
    """Whether it is one of transformers' caches, or a part of one."""
    is_theirs = any(library_of(base) == "transformers" for base in kind.__mro__)
    is_config = any(base.__name__.lower() == "pretrainedconfig" for base in kind.__mro__)
    return is_theirs and not is_config and not issubclass(kind, nn.Module | dict)


@functools.lru_cache(256)
def _is_cache(kind: type) -> bool:
    return holds_state(kind) and any(base.__name__ == "Cache" for base in kind.__mro__)


def cache_in(kwargs: dict[str, Any]) -> Any:
    return next((x for x in kwargs.values() if _is_cache(type(x))), None)


def position_of(cache: Any) -> int:
    """How many tokens it has taken. 0 for a cache that does not grow."""
    for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", ()):
        length = layer.get_seq_length() if hasattr(layer, "get_seq_length") else None
        if type(length) is int and length:
            return length
    return 0


class CallState:
    """For each value, `holders` has the dict or list that it lies in, and `keys` its place there.
    Two states with the same `skeleton` differ only in their values."""

    def __init__(self, root: object) -> None:
        self.values: list[Any] = []
        self.holders: list[Any] = []
        self.keys: list[object] = []
        self.skeleton: list[object] = []
        self._add(root)

    def _add(self, container: Any) -> None:
        is_sequence = isinstance(container, list | tuple)
        holder = container if is_sequence or isinstance(container, dict) else vars(container)
        keys = range(len(holder)) if is_sequence else tuple(holder)
        self.skeleton += (type(container), keys, len(self.values))
        for key in keys:
            value = holder[key]
            if _is_container(type(value)):
                self._add(value)
            else:
                self.values.append(value)
                self.holders.append(holder)
                self.keys.append(key)

    def set(self, place: int, value: object) -> None:
        self.holders[place][self.keys[place]] = value


@functools.lru_cache(256)
def _is_container(kind: type) -> bool:
    return issubclass(kind, dict | list | tuple) or (holds_state(kind) and "__dict__" in dir(kind))
