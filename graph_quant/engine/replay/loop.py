"""One `generate`. It owns its caches, so that they can grow in place until it returns."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from graph_quant._support.calls import Kwargs
from graph_quant.eager.libraries import has_users_hooks
from graph_quant.engine.replay.call_state import CACHED, CallState, cache_in


class Loop:
    """`has_callbacks` says that the user's code runs between the steps."""

    def __init__(self, model: nn.Module, has_callbacks: bool, was_given_a_cache: bool) -> None:
        self.model, self.has_callbacks = model, has_callbacks
        self.was_given_a_cache = was_given_a_cache
        # The surroundings that were checked in full at an earlier token.
        self.checked: object = None
        self._caches: list[weakref.ref[Any]] = []

    @functools.cached_property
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
