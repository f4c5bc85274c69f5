"""Conversions between transformers' caches and the decoder's pages and memories."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache, cache_utils
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from graph_quant.decoding.lowering import KeysAndValues
from graph_quant.ops import ops
from graph_quant.ops.pages import PagedLayer
from graph_quant_runtime.program import Array
from graph_quant_runtime.sequence import TokenSequence

# An older transformers has no such class, or one that holds its states in another way.
_RECURRENT_LAYER = getattr(cache_utils, "LinearAttentionLayer", None)
_GROUPS, _COUNTER = ("conv_states", "recurrent_states"), "cumulative_length_linear"
RecurrentLayer = Any


def is_recurrent(layer: object) -> bool:
    if type(layer) is not _RECURRENT_LAYER or getattr(layer, "record_past", False):
        return False
    return all(isinstance(getattr(layer, name, None), dict) for name in _GROUPS)


def state_count(layer: RecurrentLayer) -> int:
    """Returns how many states of each kind a layer has room for: zero if it is not recurrent."""
    return len(layer.conv_states) if is_recurrent(layer) else 0


def new_layer(count: int) -> RecurrentLayer:
    assert _RECURRENT_LAYER is not None
    return _RECURRENT_LAYER(number_of_states=count)


def _recurrent_layers(cache: Cache) -> list[RecurrentLayer]:
    return [*filter(is_recurrent, getattr(cache, "layers", ()))]


def _state_entries(cache: Cache) -> list[tuple[dict[int, Tensor], int]]:
    groups = (getattr(layer, name) for layer in _recurrent_layers(cache) for name in _GROUPS)
    return [(group, key) for group in groups for key, x in group.items() if x is not None]


def states_of(cache: Cache) -> list[Tensor]:
    return [group[key] for group, key in _state_entries(cache)]


def counters_of(cache: Cache) -> list[Tensor]:
    return [
        getattr(layer, _COUNTER) for layer in _recurrent_layers(cache) if hasattr(layer, _COUNTER)
    ]


def memory_of(cache: Cache) -> Tensor:
    """Returns the recurrent states of a cache's first row, as one vector."""
    return torch.cat([x[0].flatten().float() for x in states_of(cache)])


def fill_states(cache: Cache, like: Cache, memories: Sequence[Tensor], length: int) -> None:
    """Gives a cache the recurrent layers of `like`, with a row for each memory."""
    for layer, filled in zip(_recurrent_layers(cache), _recurrent_layers(like), strict=True):
        vars(layer).update(copy.deepcopy(vars(filled)))
    sizes = [x[0].numel() for x in states_of(like)]
    parts = torch.stack([*memories]).split(sizes, 1)
    for (group, key), part in zip(_state_entries(cache), parts, strict=True):
        group[key] = part.reshape(-1, *group[key].shape[1:]).to(group[key].dtype, copy=True)
    for counter in counters_of(cache):
        # A layer that is never used counts nothing.
        counter.fill_(length if counter else 0)


def parts_of(cache: Cache) -> tuple[Cache, Cache]:
    """Returns the cache of the sequence itself, and that of the encoder's output."""
    if type(cache) is EncoderDecoderCache:
        return cache.self_attention_cache, cache.cross_attention_cache
    return cache, DynamicCache()


def _has_keys(layer: object) -> bool:
    """Whether a layer holds keys and values. One that reads another's is only a stand-in."""
    return not is_recurrent(layer) and type(layer) is not getattr(cache_utils, "DummyLayer", None)


def is_plain(cache: Cache) -> bool:
    """Whether a cache has only recurrent states, and keys and values of which none were dropped."""
    for part in parts_of(cache):
        if type(part) is not DynamicCache or part.offloading:
            return False
        for layer in filter(_has_keys, part.layers):
            if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
                return False
            if layer.get_seq_length() and layer.keys.shape[2] != layer.get_seq_length():
                return False
    return True


def filled_layers(part: Cache) -> list[int]:
    """Returns the indices of the layers that have keys and values."""
    return [i for i, x in enumerate(part.layers) if _has_keys(x) and x.get_seq_length()]


def windows_of(cache: Cache, like: Cache) -> list[int | None]:
    """Returns the sliding window of `cache`, or None, for each layer that `like` has filled."""
    layers = dict(enumerate(parts_of(cache)[0].layers))
    return [getattr(layers.get(index), "sliding_window", None) for index in filled_layers(like)]


def longest_window(windows: Sequence[int | None]) -> int | None:
    """Returns how far back any layer reads, or None if one reads everything."""
    return max(filter(None, windows), default=None) if all(windows) else None


def keys_and_values(cache: Cache) -> tuple[KeysAndValues, KeysAndValues]:
    own, source = (
        [(part.layers[i].keys, part.layers[i].values) for i in filled_layers(part)]
        for part in parts_of(cache)
    )
    return own, source


def _packed(cache: KeysAndValues, row: int, positions: Tensor | slice, *, is_int8: bool) -> Array:
    keys = [x[row][:, positions] for x, _ in cache]
    values = [x[row][:, positions] for _, x in cache]
    pages: Tensor = ops.pack_pages(keys, values, is_int8)
    return pages.numpy()


def add_source(
    sequence: TokenSequence, cache: KeysAndValues, row: int, seen: Tensor | None, *, is_int8: bool
) -> None:
    """Gives a sequence that row of the encoder's cache, or the positions that are `seen`."""
    pages = _packed(cache, row, slice(None) if seen is None else seen, is_int8=is_int8)
    length = cache[0][0].shape[2] if seen is None else int(seen.sum())
    sequence.set_source(pages, length)


def add_past(
    sequence: TokenSequence, cache: KeysAndValues, row: int, padding: int, *, is_int8: bool
) -> None:
    pages = _packed(cache, row, slice(padding, None), is_int8=is_int8)
    sequence.set_past([*pages], max(cache[0][0].shape[2] - padding, 0))


def extend_cache(
    cache: Cache,
    like: Cache,
    layers: Sequence[PagedLayer],
    sequences: Sequence[TokenSequence],
    paddings: Sequence[int],
) -> None:
    """Adds the positions that a cache lacks, with zeros for padding. `like` is a filled cache."""
    known = int(cache.get_seq_length())
    end = sequences[0].cached + paddings[0]
    if sequences[0].memory.size:
        fill_states(cache, like, [torch.from_numpy(sequence.memory) for sequence in sequences], end)
    for index, layer in zip(filled_layers(like), layers, strict=True):
        dtype = like.layers[index].keys.dtype
        shape = len(sequences), layer.heads, end, layer.head_size
        keys, values = torch.zeros(shape, dtype=dtype), torch.zeros(shape, dtype=dtype)
        for row, (sequence, padding) in enumerate(zip(sequences, paddings, strict=True)):
            stored = layer.read([*map(torch.from_numpy, sequence.pages)], sequence.cached)
            keys[row, :, padding:], values[row, :, padding:] = stored
        cache.update(keys[:, :, known:], values[:, :, known:], index)
