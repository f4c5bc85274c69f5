"""Between the states of a cache's recurrent layers and the memory of a text."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, cache_utils

# An older transformers has no such class, or one that holds its states in another way.
_RECURRENT_LAYER = getattr(cache_utils, "LinearAttentionLayer", None)
_GROUPS, _COUNTER = ("conv_states", "recurrent_states"), "cumulative_length_linear"
RecurrentLayer = Any


def is_recurrent(layer: object) -> bool:
    if type(layer) is not _RECURRENT_LAYER or getattr(layer, "record_past", False):
        return False
    return all(isinstance(getattr(layer, name, None), dict) for name in _GROUPS)


def state_count(layer: RecurrentLayer) -> int:
    """How many of each kind it has room for. Zero for a layer of keys and values."""
    return len(layer.conv_states) if is_recurrent(layer) else 0


def new_layer(count: int) -> RecurrentLayer:
    assert _RECURRENT_LAYER is not None
    return _RECURRENT_LAYER(number_of_states=count)


def _layers(cache: Cache) -> list[RecurrentLayer]:
    return [*filter(is_recurrent, getattr(cache, "layers", ()))]


def _places(cache: Cache) -> list[tuple[dict[int, Tensor], int]]:
    groups = (getattr(layer, name) for layer in _layers(cache) for name in _GROUPS)
    return [(group, key) for group in groups for key, x in group.items() if x is not None]


def states_of(cache: Cache) -> list[Tensor]:
    return [group[key] for group, key in _places(cache)]


def counters_of(cache: Cache) -> list[Tensor]:
    return [getattr(layer, _COUNTER) for layer in _layers(cache) if hasattr(layer, _COUNTER)]


def memory_of(cache: Cache) -> Tensor:
    """Of its first row."""
    return torch.cat([x[0].flatten().float() for x in states_of(cache)])


def fill_states(cache: Cache, like: Cache, memories: Sequence[Tensor], length: int) -> None:
    """Gives it the recurrent layers of `like`, with a row for each memory."""
    for layer, filled in zip(_layers(cache), _layers(like), strict=True):
        vars(layer).update(copy.deepcopy(vars(filled)))
    sizes = [x[0].numel() for x in states_of(like)]
    parts = torch.stack([*memories]).split(sizes, 1)
    for (group, key), part in zip(_places(cache), parts, strict=True):
        group[key] = part.reshape(-1, *group[key].shape[1:]).to(group[key].dtype, copy=True)
    for counter in counters_of(cache):
        # A layer that is never used counts nothing.
        counter.fill_(length if counter else 0)
