"""Loads the kernel library and switches between its paths."""

import contextlib
import ctypes
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import torch  # noqa: F401  (the library resolves its functions from the loaded libtorch)

from graph_quant._support.errors import GraphQuantError

REFERENCE = "reference"
_PATH_VARIABLE = "GRAPH_QUANT_KERNELS"
_PACKAGE = Path(__file__).parents[1]
_LIBRARY_NAME = "libgraph_quant.dylib" if sys.platform == "darwin" else "libgraph_quant.so"


def _sources(package: Path) -> dict[Path, bytes]:
    files = (file for file in (package / "csrc").rglob("*") if file.is_file())
    return {file.relative_to(package): file.read_bytes() for file in files}


def _find_library() -> Path:
    if (_PACKAGE / _LIBRARY_NAME).exists():
        return _PACKAGE / _LIBRARY_NAME
    # A checkout hides an installed copy, whose library serves if it has the same sources.
    for entry in sys.path:
        installed = Path(entry) / _PACKAGE.name
        if (installed / _LIBRARY_NAME).exists() and _sources(installed) == _sources(_PACKAGE):
            return installed / _LIBRARY_NAME
    raise OSError("it was installed without them")


def _load() -> tuple[ctypes.CDLL | None, Path | None]:
    try:
        file = _find_library()
        library = ctypes.CDLL(str(file))
        for name in ("load_error", "available_paths", "path", "paths_not_built"):
            getattr(library, f"graph_quant_{name}").restype = ctypes.c_char_p
        library.graph_quant_release.argtypes = [ctypes.c_int64, ctypes.py_object]
        if problem := library.graph_quant_load_error():
            raise OSError(problem.decode())
    except OSError as error:
        logging.getLogger("graph_quant").warning(
            "graph-quant has no native kernels (%s) and runs on its slow reference ops. "
            "Reinstall it with a C++17 compiler, on Linux or macOS, to get them.",
            error,
        )
        return None, None
    return library, file


_library, library_file = _load()


def available_paths() -> list[str]:
    """Returns the kernel paths that this machine can run, slowest first."""
    if _library is None:
        return [REFERENCE]
    return str(_library.graph_quant_available_paths().decode()).split()


def paths_not_built() -> list[str]:
    return [] if _library is None else str(_library.graph_quant_paths_not_built().decode()).split()


def current_path() -> str:
    return REFERENCE if _library is None else str(_library.graph_quant_path().decode())


def releaser(number: int) -> Callable[[object], object] | None:
    """Returns a callback that drops what the `hold` op keeps under that number."""
    return None if _library is None else functools.partial(_library.graph_quant_release, number)


def _select(name: str) -> None:
    if name not in available_paths():
        raise GraphQuantError(
            f"kernel path {name!r} is not available here; "
            f"give {_PATH_VARIABLE} or use_kernels one of: {', '.join(available_paths())}"
        )
    if _library is not None:
        _library.graph_quant_select_path(name.encode())


@contextlib.contextmanager
def use_kernels(name: str) -> Iterator[None]:
    """Forces a kernel path for the whole process. No other thread may be inside an op."""
    previous = current_path()
    _select(name)
    try:
        yield
    finally:
        _select(previous)


if _forced := os.environ.get(_PATH_VARIABLE):
    _select(_forced)
