"""Finds out whose Python a call runs."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, TypeVar

Result = TypeVar("Result")
# Each function that ran, with its globals.
Functions = dict[CodeType, dict[str, Any]]

# In a model's call, what their code does depends only on its arguments and on the objects that it
# can reach. It reads no clock and no file, and draws random numbers only through torch.
_LIBRARIES = frozenset(
    "graph_quant huggingface_hub kernels peft sentence_transformers torch transformers".split()
)
# These keep no state that could change a result.
_HELPERS = frozenset(
    "_collections_abc _weakrefset abc collections contextlib copy copyreg dataclasses enum "
    "functools importlib inspect logging os packaging posixpath re threading typing warnings "
    "weakref".split()
)
# The recorder itself, and the dispatcher's machinery that it calls.
_INTERNALS = (
    "graph_quant.engine graph_quant.eager.deferral graph_quant._support graph_quant.ops "
    "torch._ torch.overrides torch.utils._p"
).split()


@functools.lru_cache(1024)
def _owner(module_name: str) -> str:
    package = module_name.partition(".")[0]
    if package in _HELPERS or module_name.startswith((*_INTERNALS, "namedtuple_")):
        return "helper"
    return "library" if package in _LIBRARIES else "other"


def is_other_code(function: object) -> bool:
    return _owner(str(getattr(function, "__globals__", {}).get("__name__"))) == "other"


def function_tracer(found: Functions, report: Callable[[str], None]) -> Callable[..., None]:
    """It adds the libraries' functions to `found`, and reports any other, such as a patch."""
    seen: dict[int, CodeType] = {}

    def see_call(frame: FrameType, _event: str, _argument: object) -> None:
        code = frame.f_code
        if id(code) in seen:
            return
        seen[id(code)] = code
        name = str(frame.f_globals.get("__name__"))
        if _owner(name) == "library":
            found[code] = frame.f_globals
        elif _owner(name) == "other":
            report(f"{name}.{code.co_name}")

    return see_call


@contextlib.contextmanager
def tracing(tracer: Callable[..., object] | None) -> Iterator[None]:
    """On this thread alone."""
    earlier = sys.gettrace()
    try:
        sys.settrace(tracer)  # type: ignore[arg-type]
        yield
    finally:
        sys.settrace(earlier)
