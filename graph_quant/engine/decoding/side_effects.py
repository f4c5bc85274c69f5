"""Finds what a replayed step would leave out: other code, and changes to the model."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TypeVar

from torch import Tensor, nn

from graph_quant._support.compat import torch_modules
from graph_quant.eager.matrices import Matrix

Result = TypeVar("Result")
# In a step, their code changes nothing but tensors, the cache and the model's own attributes.
_KNOWN_PACKAGES = frozenset(
    "_collections_abc _weakrefset abc collections contextlib copy dataclasses enum functools "
    "graph_quant huggingface_hub importlib inspect kernels logging os packaging peft posixpath re "
    "threading torch transformers typing warnings weakref".split()
)


@contextlib.contextmanager
def tracing(tracer: Callable[..., object] | None) -> Iterator[None]:
    """On this thread alone."""
    earlier = sys.gettrace()
    try:
        sys.settrace(tracer)  # type: ignore[arg-type]
        yield
    finally:
        sys.settrace(earlier)


def untraced(function: Callable[..., Result]) -> Callable[..., Result]:
    """Up to Python 3.11 a tracer halves the speed of all code. Later ones make switching slow."""
    if sys.version_info >= (3, 12):
        return function

    def call(*args: object) -> Result:
        tracer = sys.gettrace()
        try:
            sys.settrace(None)
            return function(*args)
        finally:
            sys.settrace(tracer)

    return call


@functools.lru_cache(1024)
def _is_known(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return package in _KNOWN_PACKAGES or package.startswith("namedtuple_")


def other_code_finder(report: Callable[[str], None]) -> Callable[[FrameType, str, object], None]:
    """A tracer that reports each function from elsewhere, such as a hook or a patch."""
    known: set[object] = set()

    def see_call(frame: FrameType, _event: str, _argument: object) -> None:
        name = frame.f_globals.get("__name__")
        if name in known:
            return
        if _is_known(str(name)):
            known.add(name)
        else:
            report(f"{name}.{frame.f_code.co_name}")

    return see_call


class ModelState:
    """The members of a model's modules, of their classes, and of the dicts among those."""

    def __init__(self, model: nn.Module) -> None:
        self._dicts = torch_modules.global_forward_hooks()
        classes: set[type] = set()
        for module in model.modules():
            classes.add(type(module))
            if isinstance(module, Matrix):
                self._dicts.append(torch_modules.buffer_dict(module))
            else:
                self._dicts += [vars(module), *torch_modules.dicts_of(module)]
            if hasattr(config := vars(module).get("config"), "__dict__"):
                self._dicts.append(vars(config))
        self._classes = [vars(x) for x in {base for kind in classes for base in kind.__mro__}]
        self._parameters = [x for x in model.parameters() if x.numel()]
        self._fingerprint = self._read()

    def _read(self) -> list[list[int]]:
        members = itertools.chain.from_iterable(kind.values() for kind in self._classes)
        return [
            [*map(torch_modules.dict_version, self._dicts)],
            [*map(id, members)],
            [*map(Tensor.data_ptr, self._parameters)],
        ]

    def is_unchanged(self) -> bool:
        return self._read() == self._fingerprint
