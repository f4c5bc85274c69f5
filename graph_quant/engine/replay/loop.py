"""One `generate`. It owns its caches, so that they can grow in place until it returns."""

import contextlib
import inspect
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from graph_quant._support.calls import Args, Kwargs
from graph_quant._support.compat import torch_modules
from graph_quant._support.forks import cached_property
from graph_quant.eager.libraries import has_users_hooks, library_of
from graph_quant.engine.replay.call_state import CACHED, CallState, cache_in

# The arguments of `generate` that bring in the user's own code.
_CALLBACKS = (
    "custom_generate logits_processor monitor_progress prefix_allowed_tokens_fn stopping_criteria "
    "streamer"
).split()


def _is_users_code(given: object) -> bool:
    """Whether an argument of `generate` is the user's code. One of the library's may hold some."""
    if isinstance(given, list):
        return any(map(_is_users_code, given))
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
        # The surroundings that were checked in full at an earlier token.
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
            for place, x in enumerate(state.values):
                is_cached = type(x) is Tensor and state.keys[place] in CACHED
                if is_cached and x.untyped_storage().nbytes() > x.nbytes:
                    state.set(place, x.clone(memory_format=torch.contiguous_format))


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
