"""Finds what a replayed step would leave out: other code, and changes to the model."""

import contextlib
import functools
import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FrameType

from torch import Tensor, nn

from graph_quant._support.compat import torch_modules

# In a step, their code changes nothing but tensors, the cache and the model's own attributes.
_KNOWN_PACKAGES = frozenset(
    "_collections_abc _weakrefset abc collections contextlib copy dataclasses enum functools "
    "graph_quant huggingface_hub importlib inspect kernels logging os packaging peft re threading "
    "torch transformers typing warnings weakref".split()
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
        modules = list(model.modules())
        holders: list[Mapping[str, object]] = [*torch_modules.global_forward_hooks()]
        for module in modules:
            holders += [vars(module), *torch_modules.dicts_of(module)]
        classes = {kind for module in modules for kind in type(module).__mro__}
        configs = {id(x): x for module in modules if (x := vars(module).get("config"))}
        holders += [vars(x) for x in (*classes, *configs.values()) if hasattr(x, "__dict__")]
        self._views = [holder.values() for holder in holders]
        self._members = [*itertools.chain.from_iterable(self._views)]
        self._parameters = [x for x in self._members if type(x) is nn.Parameter]
        self._addresses = [*map(Tensor.data_ptr, self._parameters)]

    def is_unchanged(self) -> bool:
        members = [*itertools.chain.from_iterable(self._views)]
        return (
            len(members) == len(self._members)
            and all(map(operator.is_, members, self._members))
            and [*map(Tensor.data_ptr, self._parameters)] == self._addresses
        )
