"""Contains a trial run of a model: stops one that never ends, and undoes its side effects."""

import contextlib
import ctypes
import functools
import inspect
import random
import sys
import threading
import traceback
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graph_quant._support.calls import Args, Function, Kwargs
from graph_quant._support.copying import global_names
from graph_quant.engine.inputs import has_plain_memory
from graph_quant.engine.replay.model_guard import is_other_code

# A count, so that the same model is stopped on every machine. It leaves room for a Python loop
# over each token or frame.
_FREE_CALLS, _CALLS_FOR_EACH_MODULE = 10_000, 1000
# For a loop that calls nothing of torch's.
_MOST_IDLE_SECONDS = 3.0
# How far a snapshot goes from a class, and the largest container and array that it copies.
_MOST_STEPS, _MOST_ITEMS, _MOST_BYTES = 6, 100_000, 2**24
_ABSENT = object()


class DoesNotFinish(BaseException):
    """The stop of an endless call. It is no Exception, which the model's own code might catch."""


class _Meter(TorchFunctionMode):
    """Counts the torch functions that one call of a model makes, and sizes their results."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.calls = self.largest_bytes = 0
        self.is_in_a_call = False
        self._most_calls = _FREE_CALLS + _CALLS_FOR_EACH_MODULE * sum(1 for _ in model.modules())

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        self.calls += 1
        if self.calls > self._most_calls:
            raise DoesNotFinish
        try:
            self.is_in_a_call = True
            result = func(*args, **kwargs or {})
        finally:
            self.is_in_a_call = False
        if type(result) is Tensor and result.layout == torch.strided:
            # A view has little memory of its own if it is expanded, or a part of a mapped file.
            size = min(result.nbytes, result.untyped_storage().nbytes())
            self.largest_bytes = max(self.largest_bytes, size)
        return result


def _import_depth(thread: int) -> int:
    frames = traceback.walk_stack(sys._current_frames()[thread])
    return sum(frame.f_globals.get("__name__") == "importlib._bootstrap" for frame, _ in frames)


def _stop_when_idle(meter: _Meter, thread: int, has_ended: threading.Event) -> None:
    """Raises DoesNotFinish in the thread if it stays idle, but never in the middle of an import."""
    calls, imports = meter.calls, _import_depth(thread)
    while not has_ended.wait(_MOST_IDLE_SECONDS):
        if meter.calls == calls and not meter.is_in_a_call and _import_depth(thread) <= imports:
            error = ctypes.py_object(DoesNotFinish)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), error)
        calls = meter.calls


@contextlib.contextmanager
def limited(model: nn.Module) -> Iterator[_Meter]:
    """Raises DoesNotFinish in the block, if a call of the model goes on for too long."""
    meter = _Meter(model)
    has_ended = threading.Event()
    watchdog = threading.Thread(
        target=_stop_when_idle, args=(meter, threading.get_ident(), has_ended), daemon=True
    )
    watchdog.start()
    try:
        with meter:
            yield meter
    finally:
        has_ended.set()
        watchdog.join()


def _is_user_class(kind: type) -> bool:
    return any(inspect.isfunction(x) and is_other_code(x) for x in vars(kind).values())


def _are_same(a: list[object], b: list[object]) -> bool:
    return len(a) == len(b) and all(x is y for x, y in zip(a, b, strict=True))


class _Snapshot:
    def __init__(self) -> None:
        self.restorers: list[Callable[[], object]] = []
        self._seen: dict[int, object] = {}

    def add(self, value: Any, steps: int = _MOST_STEPS) -> None:
        if steps and id(value) not in self._seen:
            self._seen[id(value)] = value
            for inner in self._save(value):
                self.add(inner, steps - 1)

    def _save(self, value: Any) -> list[object]:
        """Notes how to restore the value, and returns what it leads to."""
        kind = type(value)
        if issubclass(kind, type):
            return self._save_class(value) if _is_user_class(value) else []
        if kind is types.FunctionType:
            return self._save_globals(value) if is_other_code(value) else []
        if kind in (staticmethod, classmethod):
            return [value.__func__]
        if issubclass(kind, dict | list | set | deque):
            return self._save_container(value) if len(value) <= _MOST_ITEMS else []
        if hasattr(kind, "cache_info") and hasattr(kind, "cache_clear"):
            size = value.cache_info().currsize
            self.restorers.append(
                lambda: value.cache_info().currsize > size and value.cache_clear()
            )
        self._save_numbers(value)
        # A module that the code names may be the model itself, of which only a copy runs.
        is_plain_object = not issubclass(kind, nn.Module) and _is_user_class(kind)
        is_plain_object = is_plain_object or kind is types.SimpleNamespace
        return [getattr(value, "__dict__", None)] if is_plain_object else []

    def _save_class(self, kind: type) -> list[object]:
        before = dict(vars(kind))

        def restore() -> None:
            for name in vars(kind).keys() - before.keys():
                delattr(kind, name)
            for name, member in before.items():
                if vars(kind).get(name) is not member:
                    setattr(kind, name, member)

        self.restorers.append(restore)
        return [*before.values()]

    def _save_globals(self, function: types.FunctionType) -> list[object]:
        scope = function.__globals__
        before = {name: scope.get(name, _ABSENT) for name in global_names(function.__code__)}

        def restore() -> None:
            for name, value in before.items():
                if value is _ABSENT:
                    scope.pop(name, None)
                else:
                    scope[name] = value

        self.restorers.append(restore)
        closed_over = [*(function.__defaults__ or ())]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):
                closed_over.append(cell.cell_contents)
        return [*before.values(), *closed_over]

    def _save_container(self, container: Any) -> list[object]:
        is_dict = isinstance(container, dict)

        def members() -> list[object]:
            return [*container, *(container.values() if is_dict else ())]

        before = members()
        items = dict(container.items()) if is_dict else list(container)

        def restore() -> None:
            if not _are_same(members(), before):
                container.clear()
                refill = getattr(container, "extend", None) or container.update
                refill(items)

        self.restorers.append(restore)
        return before

    def _save_numbers(self, value: Any) -> None:
        """Notes how to restore a tensor or a random generator."""
        restore = self.restorers.append
        if type(value) is Tensor and has_plain_memory(value) and value.is_cpu:
            if value.nbytes <= _MOST_BYTES and not value.is_inference():
                copy = value.detach().clone()
                restore(lambda: torch.equal(value, copy) or value.data.copy_(copy))
        elif type(value) in (torch.Generator, np.random.RandomState) or value is np.random:
            restore(functools.partial(value.set_state, value.get_state()))
        elif type(value) is np.random.Generator:
            restore(
                functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
            )
        elif type(value) is random.Random or value is random:
            restore(functools.partial(value.setstate, value.getstate()))


@contextlib.contextmanager
def restoring_outside_state(model: nn.Module) -> Iterator[None]:
    """Undoes the block's changes outside the model.

    That is the global random generators, and what the model's own code keeps in its classes and in
    the globals that it names.
    """
    snapshot = _Snapshot()
    classes = dict.fromkeys(base for part in model.modules() for base in type(part).__mro__)
    for root in (random, np.random, *classes):
        snapshot.add(root)
    try:
        yield
    finally:
        for restore in snapshot.restorers:
            restore()
