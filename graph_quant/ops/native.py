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
from graph_quant_runtime.library import FLOAT as FLOAT
from graph_quant_runtime.library import REFERENCE as REFERENCE


def _load() -> tuple[ctypes.CDLL | None, Path | None]:
    try:
        loaded = library.load_library()
        if problem := loaded.graph_quant_load_error():
            raise OSError(problem.decode())
    except OSError as error:
        logging.getLogger("graph_quant").warning(
            "graph-quant has no native kernels (%s), so a quantized model runs on float copies of "
            "its weights, which is slower and takes more memory. %s.",
            error,
            library.HOW_TO_GET_KERNELS,
        )
        return None, None
    return loaded, library.library_file()


_library, library_file = _load()
_path_without_library = FLOAT


def available_paths() -> list[str]:
    """Returns the kernel paths that this machine can run, slowest first."""
    return library.paths_of(_library)


def paths_not_built() -> list[str]:
    return [] if _library is None else str(_library.graph_quant_paths_not_built().decode()).split()


def current_path() -> str:
    return _path_without_library if _library is None else str(_library.graph_quant_path().decode())


def _select(name: str) -> None:
    global _path_without_library
    library.select_path(_library, name)
    _path_without_library = name


def releaser(number: int) -> Callable[[object], object] | None:
    """Returns a callback that drops what the `hold` op keeps under that number."""
    return None if _library is None else functools.partial(_library.graph_quant_release, number)


@contextlib.contextmanager
def use_kernels(name: str) -> Iterator[None]:
    """Forces a kernel path for the whole process. No other thread may be inside an op."""
    previous = current_path()
    _select(name)
    try:
        yield
    finally:
        _select(previous)


if _forced := os.environ.get(library.PATH_VARIABLE):
    _select(_forced)
