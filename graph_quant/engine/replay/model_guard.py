"""A guard on everything that a call's Python could have read, apart from its arguments.

That is found as the garbage collector would find it: from the model, and from each global that the
call's functions name. So the guard needs no list of what matters, and covers more than was read.
"""

import collections
import contextvars
import enum
import functools
import gc
import itertools
import logging
import operator
import sys
import sysconfig
import threading
import types
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import numpy as np
from torch import Tensor, nn

from graph_quant._support.compat import torch_modules
from graph_quant.eager.matrices import Matrix
from graph_quant.engine.inputs import has_plain_memory

# Each function that ran, with its globals.
Functions = dict[CodeType, dict[str, Any]]

# In a model's call, what their code does depends only on its arguments and on the objects that it
# can reach. It reads no clock and no file, and draws random numbers only through torch.
_LIBRARIES = frozenset(
    "graph_quant huggingface_hub kernels peft sentence_transformers torch transformers".split()
)
# The process could not have got here with a package of the user's own under such a name.
_ALWAYS_GENUINE = ("graph_quant", "graph_quant_runtime", "torch", "transformers")
_HELPER_PACKAGES = ("graph_quant_runtime", "packaging", "typing_extensions")
# The recorder itself, and the dispatcher's machinery that it calls.
_INTERNALS = (
    "graph_quant.engine graph_quant.eager.deferral graph_quant._support graph_quant.ops "
    "graph_quant.formats graph_quant.program torch._ torch.jit._builtins torch.overrides "
    "torch.utils._p"
).split()
# Unlike the rest of the standard library, these give other results at each call.
_STATEFUL = ("random", "unittest")
_MOST_OBJECTS = 200_000
_IS_PYTHON_CLASS = 1 << 9
_CHANGEABLE = (list, set, collections.deque, collections.OrderedDict, types.CellType)
# They lead to the whole process, and to nothing that a result depends on.
_DEAD_ENDS = (logging.Logger, types.CodeType, types.FrameType, types.BuiltinFunctionType)
_ATOMS = frozenset({bool, bytes, float, int, str, types.NoneType})
_DEAD_MODULES = ("torch._ops", "typing")
_describe = operator.attrgetter("shape", "dtype", "requires_grad")
# Its referent marks where one container's members end and the next one's begin.
_SEPARATOR = (None,)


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
def _folders_of(package: str) -> list[Path]:
    """Returns an imported package's folders, or none if no installer has put it there."""
    module = sys.modules.get(package)
    folders = [*map(Path, getattr(module, "__path__", None) or [getattr(module, "__file__", "")])]
    if package == "graph_quant":
        # In a checkout, this folder is a link.
        folders.append(folders[0] / "passes")
    is_genuine = package in _ALWAYS_GENUINE or any(folders[0].parent.glob(f"{package}-*-info"))
    return [folder.resolve() for folder in folders] if is_genuine else []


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
    if not (is_known and any(map(file.is_relative_to, _folders_of(package)))):
        return _Owner.OTHER
    is_helper = package in _HELPER_PACKAGES or module_name.startswith(tuple(_INTERNALS))
    return _Owner.HELPER if is_helper else _Owner.LIBRARY


def _owner_of(scope: dict[str, Any]) -> _Owner:
    """Returns a function's owner from its globals, which generated code and decorators keep."""
    return _owner(str(scope.get("__name__")), scope.get("__file__"))


def is_other_code(function: object) -> bool:
    """Whether a function is neither the libraries' nor Python's own."""
    return _owner_of(getattr(function, "__globals__", {})) is _Owner.OTHER


def function_tracer(found: Functions, report: Callable[[str], None]) -> Callable[..., None]:
    """Returns a tracer that adds the libraries' functions to `found`, and reports any other."""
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


class Unwatchable(Exception):
    """The error for a model that cannot be guarded. Its message says what could change unseen."""


def _is_written_in_python(kind: type) -> bool:
    return bool(kind.__flags__ & _IS_PYTHON_CLASS)


class _Search:
    """A walk that collects the dicts, objects and tensors which the functions can reach."""

    def __init__(self, functions: Functions) -> None:
        self._functions = functions
        # The visited objects by their ids, which cannot be reused while they are held here.
        self._seen: dict[int, object] = {id(sys.modules): sys.modules}
        self._waiting: list[object] = []
        self.dicts: dict[int, dict[object, object]] = {}
        self.objects: list[object] = []
        self.tensors: list[Tensor] = []
        self.stored_tensors: list[Tensor] = []
        # For values that differ between threads.
        self.readers: list[Callable[[], list[object]]] = []

    def run(self, *roots: object) -> None:
        for code, scope in self._functions.items():
            self._visit_names(scope, code.co_names, set())
        self._waiting += roots
        while self._waiting:
            x = self._waiting.pop()
            if id(x) not in self._seen:
                self._seen[id(x)] = x
                self._visit(x)
            if len(self._seen) > _MOST_OBJECTS:
                raise Unwatchable("the model leads to too many objects")

    def _visit_names(
        self, scope: dict[str, object], names: tuple[str, ...], done: set[int]
    ) -> None:
        """Visits those names in a function's globals, and in the modules that they lead to."""
        self.dicts[id(scope)] = self._seen[id(scope)] = scope  # type: ignore[assignment]
        done.add(id(scope))
        for value in map(scope.get, names):
            if not isinstance(value, types.ModuleType):
                self._waiting.append(value)
            elif id(vars(value)) not in done:
                self._visit_names(vars(value), names, done)

    def _visit(self, x: Any) -> None:
        # Not `isinstance`, which would ask a proxy for its `__class__`.
        kind = type(x)
        if issubclass(kind, Tensor):
            self._visit_tensor(x)
        elif issubclass(kind, np.ndarray | bytearray):
            raise Unwatchable(f"the model holds a {kind.__name__}")
        elif issubclass(kind, type):
            self._visit_class(x)
        elif issubclass(kind, types.ModuleType):
            self.dicts[id(vars(x))] = vars(x)
        elif kind is types.FunctionType:
            self._visit_function(x)
        elif kind is contextvars.ContextVar:
            self.readers.append(lambda: [x.get(None)])
            self._waiting.append(x.get(None))
        elif issubclass(kind, threading.local):
            self.readers.append(lambda: [*vars(x).values()])
            self._waiting += vars(x).values()
        elif kind.__module__.startswith("graph_quant.engine"):
            self._waiting.append(getattr(x, "_own_forward", None))
        elif not (issubclass(kind, _DEAD_ENDS) or kind.__module__.startswith(_DEAD_MODULES)):
            self._visit_members(x)

    def _visit_tensor(self, x: Tensor) -> None:
        if has_plain_memory(x):
            self.tensors.append(x)

    def _visit_class(self, kind: type) -> None:
        if _is_written_in_python(kind):
            (members,) = gc.get_referents(vars(kind))
            self.dicts[id(members)] = members
            self._waiting += kind.__bases__
            is_data = [name for name in members if not name.startswith(("__", "_abc_"))]
            self._waiting += map(members.get, (*is_data, "__call__", "__getattr__"))

    def _visit_function(self, function: types.FunctionType) -> None:
        """Visits a function's closure and defaults if it ran. Otherwise it has read nothing."""
        if function.__code__ in self._functions:
            self.objects.append(function)
            self._waiting += (function.__closure__, function.__defaults__, function.__kwdefaults__)
            self._waiting.append(vars(function) or None)

    def _visit_matrix(self, matrix: Matrix) -> None:
        """Takes a matrix's tensors, of which only the addresses need a check.

        A matrix is never called, and its tensors keep their shapes for as long as their addresses.
        """
        stored = [x for x in torch_modules.buffers(matrix) if x is not None]
        unread = [x for x in vars(matrix).values() if isinstance(x, dict) and not x]
        self._seen.update((id(x), x) for x in (*stored, *unread))
        self.stored_tensors += stored

    def _visit_members(self, x: object) -> None:
        if isinstance(x, dict):
            self.dicts[id(x)] = x
        if isinstance(x, nn.Module):
            self._seen.update((id(one), one) for one in torch_modules.unread_members(x))
        if isinstance(x, Matrix):
            self._visit_matrix(x)
        if type(x) is collections.OrderedDict and len(x) < 2:
            # Only a change of order would escape the dict's version.
            self._waiting += gc.get_referents(x)
            return
        if _is_written_in_python(type(x)) and type(x).__dictoffset__:
            # From now on its attributes lie in a dict.
            self._waiting.append(object.__getattribute__(x, "__dict__"))
        is_instance = _is_written_in_python(type(x)) and not isinstance(x, tuple)
        if isinstance(x, _CHANGEABLE):
            self.objects += (x, _SEPARATOR)
        elif is_instance:
            self.objects.append(x)
        self._waiting += [y for y in gc.get_referents(x) if type(y) not in _ATOMS]


def _are_same(a: list[object], b: list[object]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))


def _contents(members: dict[object, object]) -> list[object]:
    return [*dict.keys(members), *dict.values(members)]


class ModelGuard:
    def __init__(self, model: nn.Module, functions: Functions) -> None:
        if problem := torch_modules.replaying.problem:
            raise Unwatchable(problem)
        self.functions, search = functions, _Search(functions)
        search.run(model, Tensor)
        self._empty_dicts = [x for x in search.dicts.values() if not x]
        self._dicts = [x for x in search.dicts.values() if x]
        self._objects, self._readers = search.objects, search.readers
        self._tensors, self._stored_tensors = search.tensors, search.stored_tensors
        self._sized = [x for x in search.tensors if x.numel()]
        self._members, self._versions = self._read_members(), self._read_versions()
        self._contents = [*map(_contents, self._dicts)]
        self._addresses, self._layouts = self._read_addresses(), self._read_layouts()

    def _read_members(self) -> list[object]:
        members = gc.get_referents(*self._objects)
        for read in self._readers:
            members += read()
        return members

    def _read_versions(self) -> list[int]:
        # A copy touches each dict in a tight loop, where the cache misses overlap.
        return [*map(torch_modules.dict_version, self._dicts.copy())]

    def _has_same_dicts(self) -> bool:
        versions = self._read_versions()
        if versions != self._versions:
            # On newer Pythons, writing the same value again, as `eval()` does, gives a new version.
            was_written = map(operator.ne, versions, self._versions)
            for index in itertools.compress(itertools.count(), was_written):
                if not _are_same(_contents(self._dicts[index]), self._contents[index]):
                    return False
            self._versions = versions
        return not any(self._empty_dicts)

    def _read_addresses(self) -> list[int]:
        return [*map(Tensor.data_ptr, self._sized)]

    def _read_layouts(self) -> list[object]:
        stored = map(Tensor.data_ptr, self._stored_tensors)
        return [*stored, *map(Tensor.stride, self._sized), *map(_describe, self._tensors)]

    def has_same_members(self) -> bool:
        """Whether every object still holds what it held, and each float tensor its memory."""
        return (
            _are_same(self._read_members(), self._members)
            and self._has_same_dicts()
            and self._read_addresses() == self._addresses
        )

    def holds(self) -> bool:
        return self.has_same_members() and self._read_layouts() == self._layouts
