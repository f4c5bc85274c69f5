"""The values that a call is given, its KV cache, and the `generate` that owns that cache."""

import contextlib
import functools
import inspect
import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from graph_quant._support.calls import Args, Kwargs
from graph_quant._support.compat import torch_modules
from graph_quant._support.errors import MOST_LEVELS
from graph_quant._support.tensors import axis_order
from graph_quant.eager.libraries import has_users_hooks, library_of
from graph_quant.engine.layouts import SELF_DESCRIBING, signature
from graph_quant.engine.replay.lengths import Horizon
from graph_quant_runtime.locks import cached_property

CONSTANTS = SELF_DESCRIBING | {bool, float}
CACHED = ("keys", "values")
# What a fast tokenizer keeps on a batch is of no concern to a model.
_TOKENIZERS_NOTES = "_encodings"
_TOKENS = ("decoder_input_ids", "input_ids", "inputs_embeds")
# A journal serves at most this many more tokens in each row, and in all rows together.
_FARTHEST, _MOST_ADDED_TOKENS = 512, 2048
# The arguments of `generate` that bring in the user's own code.
_CALLBACKS = (
    "custom_generate logits_processor monitor_progress prefix_allowed_tokens_fn stopping_criteria "
    "streamer"
).split()


def _has_base(kind: type, name: str) -> bool:
    bases = (base for base in kind.__mro__ if library_of(base) == "transformers")
    return any(base.__name__.lower().endswith(name) for base in bases)


@functools.lru_cache(256)
def is_container(kind: type) -> bool:
    """Whether a class is a dict, a list, a tuple, or a cache or batch of transformers."""
    is_theirs = _has_base(kind, "") and bool(kind.__dictoffset__)
    is_opaque = _has_base(kind, "config") or _is_tokenizer(kind) or issubclass(kind, nn.Module)
    return (is_theirs and not is_opaque) or issubclass(kind, dict | list | tuple)


@functools.lru_cache(256)
def _is_tokenizer(kind: type) -> bool:
    return _has_base(kind, "tokenizerbase") or _has_base(kind, "processormixin")


@functools.lru_cache(256)
def _is_cache(kind: type) -> bool:
    return _has_base(kind, "cache")


def cache_in(kwargs: Kwargs) -> Any:
    return next((x for x in kwargs.values() if _is_cache(x.__class__)), None)


def members_of(container: object) -> Any:
    """Returns the dict, list or tuple that holds a container's members."""
    return container if isinstance(container, dict | list | tuple) else vars(container)


class CallState:
    """A call's nested arguments, flattened to a list of values.

    For each value, `holders` has the dict or list that it lies in, and `keys` its key there. Two
    states with the same `skeleton` differ only in their values.
    """

    def __init__(self, root: object) -> None:
        self.values: list[Any] = []
        self.holders: list[Any] = []
        self.keys: list[object] = []
        self.containers: list[Any] = []
        self.skeleton: list[object] = []
        # Whether the lists are incomplete, because an argument nests too deeply or contains itself.
        self.is_too_deep = False
        self._add(root, depth=0)

    def _add(self, container: object, depth: int) -> None:
        # The whole walk ends, since a cycle that forks has too many paths to follow to the limit.
        if self.is_too_deep or depth > MOST_LEVELS:
            self.is_too_deep = True
            return
        holder = members_of(container)
        keys = tuple(holder) if isinstance(holder, dict) else range(len(holder))
        self.containers.append(container)
        self.skeleton += (type(container), keys, len(self.values))
        for key in keys:
            value = holder[key]
            kind: type = type(value)
            # `generate` hands its tokenizer on to `forward`, and the library's models ignore it.
            if key == _TOKENIZERS_NOTES or (key == "tokenizer" and _is_tokenizer(kind)):
                continue
            if is_container(kind):
                self._add(value, depth + 1)
            else:
                self.values.append(value)
                self.holders.append(holder)
                self.keys.append(key)


def cache_addresses(kwargs: Kwargs) -> set[int] | None:
    """Returns the addresses of the tensors in the call's KV cache, or None if it is too deep."""
    state = CallState([cache_in(kwargs)])
    if state.is_too_deep:
        return None
    named = zip(state.keys, state.values, strict=True)
    return {x.data_ptr() for key, x in named if key in CACHED and type(x) is Tensor}


def _position_of(cache: object) -> int:
    for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", ()):
        length = layer.get_seq_length() if hasattr(layer, "get_seq_length") else None
        if type(length) is int and length:
            return length
    return 0


class Growth:
    """A guess at which of a call's sizes follow the sequence's length. Here, none do.

    If it is wrong, the call's journal will not fit a call of another length.
    """

    # The sequence's length.
    position = 0

    def horizon(self) -> Horizon:
        """Returns the other lengths that a journal should try to serve."""
        return Horizon(0)

    def axis_of(self, x: Tensor, key: object) -> int | None:
        return None

    def counts_tokens(self, value: object, key: object) -> bool:
        return False


class TextGrowth(Growth):
    """The growth of a call that takes whole texts, whose tokens are on the second axis."""

    def __init__(self, tokens: Tensor) -> None:
        self._batch, self.position = tokens.shape
        # Whether the journal is to serve this length alone.
        self.is_fixed = False

    def horizon(self) -> Horizon:
        if self.is_fixed:
            return Horizon(0)
        # Ops are tried at the farthest length, which would take much memory for a large batch.
        return Horizon(min(_FARTHEST, _MOST_ADDED_TOKENS // self._batch), self.position - 2)

    def axis_of(self, x: Tensor, key: object) -> int | None:
        return 1 if x.dim() > 1 and x.shape[1] == self.position else None


class CacheGrowth(Growth):
    """The growth of a call that adds to a KV cache. Its position is the cache's length."""

    def __init__(self, kwargs: Kwargs, farthest: int = _FARTHEST) -> None:
        self.position, self._farthest = _position_of(cache_in(kwargs)), farthest
        tokens = (x for x in map(kwargs.get, _TOKENS) if isinstance(x, Tensor) and x.dim() > 1)
        self._end = self.position + next((x.shape[1] for x in tokens), 0)
        self._has_encoder = "encoder_outputs" in kwargs

    def horizon(self) -> Horizon:
        return Horizon(self._farthest)

    def axis_of(self, x: Tensor, key: object) -> int | None:
        if not self.position or x.dim() < 2 or (key == "attention_mask" and self._has_encoder):
            return None
        if key in CACHED:
            return 2 if x.dim() == 4 and x.shape[2] == self.position else None
        return x.dim() - 1 if "mask" in str(key) and x.shape[-1] == self._end else None

    def counts_tokens(self, value: object, key: object) -> bool:
        return key == "cumulative_length" and type(value) is int and value == self.position > 0


def growth_of(state: CallState, kwargs: Kwargs) -> Growth:
    if cache_in(kwargs) is not None:
        return CacheGrowth(kwargs)
    for x in state.values:
        is_text = type(x) is Tensor and x.dtype in (torch.int64, torch.int32) and not x.is_nested
        if is_text and x.dim() == 2 and len(x) > 0 and x.shape[1] > 1:
            return TextGrowth(x)
    return Growth()


def kind_of_call(state: CallState, growth: Growth) -> Hashable | None:
    """Returns a key for the calls that one journal may fit, or None if no journal can."""
    if state.is_too_deep:
        return None
    parts = state.skeleton.copy()
    for value, key in zip(state.values, state.keys, strict=True):
        kind = type(value)
        if kind is Tensor:
            if value.requires_grad:
                return None
            if key not in CACHED:
                if not value.is_cpu or value.is_nested:
                    return None
                parts += (value.shape[: growth.axis_of(value, key)], *axis_order(value))
        elif kind in CONSTANTS:
            parts.append(None if key == "cumulative_length" else signature(value))
        elif not (isinstance(value, type) or _has_base(kind, "config")):
            return None
    return tuple(parts)


def _is_users_code(given: object, depth: int = 0) -> bool:
    """Whether an argument of `generate` is the user's code. One of the library's may hold some."""
    if isinstance(given, list):
        return depth > MOST_LEVELS or any(_is_users_code(x, depth + 1) for x in given)
    if given is None:
        return False
    held = [*getattr(given, "__dict__", {}).values()]
    if inspect.isfunction(given):
        held += inspect.getclosurevars(given).nonlocals.values()
    definition = given if inspect.isfunction(given) else type(given)
    return library_of(definition) != "transformers" or any(map(inspect.isroutine, held))


class Loop:
    """One call of `generate`, with its arguments after the prompt."""

    def __init__(self, model: nn.Module, args: Args, kwargs: Kwargs) -> None:
        self.model = model
        self.was_given_a_cache = cache_in(kwargs) is not None
        # Whether the user's code runs between the steps.
        given = [*args, *map(kwargs.get, _CALLBACKS)]
        self.has_callbacks = torch_modules.has_forward_hooks(model) or _is_users_code(given)
        # The journals whose guard was checked in full at an earlier token.
        self.checked: object = None
        self._caches: list[weakref.ref[Any]] = []

    @cached_property
    def _has_hooks(self) -> bool:
        return has_users_hooks(self.model)

    def may_grow(self, kwargs: Kwargs) -> bool:
        """Whether the call's cache may grow in place. A hook could keep one of its tensors."""
        cache = cache_in(kwargs)
        if cache is None or self._has_hooks:
            return False
        if not any(known() is cache for known in self._caches):
            self._caches = [*(x for x in self._caches if x() is not None), weakref.ref(cache)]
        return True

    def release_caches(self) -> None:
        """A cache that anyone still holds gets ordinary tensors."""
        for known in self._caches:
            state = CallState([known()])
            for holder, key, x in zip(state.holders, state.keys, state.values, strict=True):
                is_cached = type(x) is Tensor and key in CACHED
                if is_cached and x.untyped_storage().nbytes() > x.nbytes:
                    holder[key] = x.clone(memory_format=torch.contiguous_format)


class _Thread(threading.local):
    loop: Loop | None = None


thread = _Thread()


@contextlib.contextmanager
def decoding(loop: Loop) -> Iterator[None]:
    outer = thread.loop
    try:
        thread.loop = loop
        yield
    finally:
        thread.loop = outer
        loop.release_caches()
