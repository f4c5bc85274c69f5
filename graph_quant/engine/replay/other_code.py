"""Finds out whose Python a call runs."""

import contextlib
import enum
import functools
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

# Each function that ran, with its globals.
Functions = dict[CodeType, dict[str, Any]]

# In a model's call, what their code does depends only on its arguments and on the objects that it
# can reach. It reads no clock and no file, and draws random numbers only through torch.
_LIBRARIES = frozenset(
    "graph_quant huggingface_hub kernels peft sentence_transformers torch transformers".split()
)
# The process could not have got here with a package of the user's own under such a name.
_ALWAYS_GENUINE = ("graph_quant", "torch", "transformers")
_HELPER_PACKAGES = ("packaging", "typing_extensions")
# The recorder itself, and the dispatcher's machinery that it calls.
_INTERNALS = (
    "graph_quant.engine graph_quant.eager.deferral graph_quant._support graph_quant.ops "
    "torch._ torch.overrides torch.utils._p"
).split()
# Unlike the rest of the standard library, these give other results at each call.
_STATEFUL = ("random", "unittest")


class _Owner(enum.Enum):
    # A replay watches all that its functions can reach.
    LIBRARY = enum.auto()
    # It keeps no state that could change a result.
    HELPER = enum.auto()
    OTHER = enum.auto()


def _is_standard(file: Path) -> bool:
    folder = Path(sysconfig.get_path("stdlib")).resolve()
    is_installed_below = any(part.endswith("-packages") for part in file.parts[len(folder.parts) :])
    return file.is_relative_to(folder) and not is_installed_below


@functools.cache
def _places_of(package: str) -> list[Path]:
    """Where an imported package's files lie. Empty for one that no installer has put there."""
    module = sys.modules.get(package)
    places = [*map(Path, getattr(module, "__path__", None) or [getattr(module, "__file__", "")])]
    if package == "graph_quant":
        # In a checkout, this folder is a link.
        places.append(places[0] / "passes")
    is_genuine = package in _ALWAYS_GENUINE or any(places[0].parent.glob(f"{package}-*-info"))
    return [place.resolve() for place in places] if is_genuine else []


@functools.lru_cache(4096)
def _owner(module_name: str, file_name: str | None) -> _Owner:
    package = module_name.partition(".")[0]
    if file_name is None:
        # Python itself generates the first, and has the second built in.
        is_frozen = module_name in ("importlib._bootstrap", "importlib._bootstrap_external")
        return _Owner.HELPER if is_frozen or package.startswith("namedtuple_") else _Owner.OTHER
    file = Path(file_name).resolve()
    if _is_standard(file):
        return _Owner.OTHER if package in _STATEFUL else _Owner.HELPER
    is_known = package in _LIBRARIES or package in _HELPER_PACKAGES
    if not (is_known and any(map(file.is_relative_to, _places_of(package)))):
        return _Owner.OTHER
    is_helper = package in _HELPER_PACKAGES or module_name.startswith(tuple(_INTERNALS))
    return _Owner.HELPER if is_helper else _Owner.LIBRARY


def _owner_of(scope: dict[str, Any]) -> _Owner:
    """Goes by a function's globals, which generated code and decorators leave true."""
    return _owner(str(scope.get("__name__")), scope.get("__file__"))


def is_other_code(function: object) -> bool:
    """Whether a function is neither the libraries' nor Python's own."""
    return _owner_of(getattr(function, "__globals__", {})) is _Owner.OTHER


def function_tracer(found: Functions, report: Callable[[str], None]) -> Callable[..., None]:
    """It adds the libraries' functions to `found`, and reports any other, such as a patch."""
    seen: dict[int, CodeType] = {}

    def see_call(frame: FrameType, _event: str, _argument: object) -> None:
        code = frame.f_code
        if id(code) in seen:
            return
        seen[id(code)] = code
        owner = _owner_of(frame.f_globals)
        if owner is _Owner.LIBRARY:
            found[code] = frame.f_globals
        elif owner is _Owner.OTHER:
            report(f"{frame.f_globals.get('__name__')}.{code.co_name}")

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
