"""Loads the kernel library and switches between its paths."""

import contextlib
import ctypes
import functools
import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import torch  # noqa: F401  (the library resolves its functions from the loaded libtorch)

from graph_quant_runtime import library
from graph_quant_runtime.library import REFERENCE


def _load() -> tuple[ctypes.CDLL | None, Path | None]:
    try:
        loaded = library.load_library()
        if problem := loaded.graph_quant_load_error():
            raise OSError(problem.decode())
    except OSError as error:
        logging.getLogger("graph_quant").warning(
            "graph-quant has no native kernels (%s) and runs on its slow reference ops. "
            "Reinstall it with a C++17 compiler, on Linux or macOS, to get them.",
            error,
        )
        return None, None
    return loaded, library.library_file()


_library, library_file = _load()


def available_paths() -> list[str]:
    """Returns the kernel paths that this machine can run, slowest first."""
    return library.paths_of(_library)


def paths_not_built() -> list[str]:
    return [] if _library is None else str(_library.graph_quant_paths_not_built().decode()).split()


def current_path() -> str:
    return REFERENCE if _library is None else str(_library.graph_quant_path().decode())


def releaser(number: int) -> Callable[[object], object] | None:
    """Returns a callback that drops what the `hold` op keeps under that number."""
    return None if _library is None else functools.partial(_library.graph_quant_release, number)


@contextlib.contextmanager
def use_kernels(name: str) -> Iterator[None]:
    """Forces a kernel path for the whole process. No other thread may be inside an op."""
    previous = current_path()
    library.select_path(_library, name)
    try:
        yield
    finally:
        library.select_path(_library, previous)


if _forced := os.environ.get(library.PATH_VARIABLE):
    library.select_path(_library, _forced)
