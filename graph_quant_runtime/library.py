"""Finds and loads the native library, which graph-quant's ops and the runtime share."""

import ctypes
import functools
import os
import sys
from ctypes import c_char_p, c_double, c_int32, c_size_t, c_uint32, c_void_p
from pathlib import Path

from graph_quant_runtime.errors import GraphQuantError, require

PATH_VARIABLE = "GRAPH_QUANT_KERNELS"
# The kernel path of the ops' Python definitions, which need torch.
REFERENCE = "reference"
# The path that stands in for the native ones where there is no library.
FLOAT = "float"
HOW_TO_GET_KERNELS = (
    "Install a wheel for this platform, or reinstall with pip -v to see why they did not compile; "
    "Linux and macOS need a C++17 compiler for that"
)
_PACKAGE = Path(__file__).parent
_LIBRARY_NAMES = {"darwin": "libgraph_quant.dylib", "win32": "graph_quant.dll"}
_LIBRARY_NAME = _LIBRARY_NAMES.get(sys.platform, "libgraph_quant.so")
# Each function's result, and then its arguments. include/graph_quant.h declares those with gq_.
_FUNCTIONS: dict[str, tuple[type | None, ...]] = {
    "gq_last_error": (c_char_p,),
    "gq_open": (c_void_p, c_char_p, c_int32, c_uint32),
    "gq_close": (None, c_void_p),
    "gq_thread_count": (c_int32, c_void_p),
    "gq_metadata": (c_char_p, c_void_p, c_char_p),
    "gq_run": (c_int32, c_void_p, c_char_p, c_size_t, c_void_p, c_size_t),
    "gq_free": (None, c_void_p),
    "gq_decode": (c_int32, c_void_p, c_char_p, c_size_t, c_char_p, c_size_t, c_void_p, c_double),
    "gq_pick": (c_int32, c_char_p, ctypes.c_int64, c_void_p),
    "graph_quant_load_error": (c_char_p,),
    "graph_quant_available_paths": (c_char_p,),
    "graph_quant_paths_not_built": (c_char_p,),
    "graph_quant_path": (c_char_p,),
    "graph_quant_select_path": (c_int32, c_char_p),
    "graph_quant_release": (None, ctypes.c_int64, ctypes.py_object),
}


def _sources(root: Path) -> dict[Path, bytes]:
    files = [*root.glob("graph_quant/csrc/**/*.*"), *root.glob("graph_quant_runtime/include/*")]
    return {file.relative_to(root): file.read_bytes() for file in files}


def library_file() -> Path:
    """Returns the library's path, or raises an OSError if there is none."""
    if (_PACKAGE / _LIBRARY_NAME).exists():
        return _PACKAGE / _LIBRARY_NAME
    # A checkout hides an installed copy, whose library serves if it has the same sources.
    for root in map(Path, sys.path):
        installed = root / _PACKAGE.name / _LIBRARY_NAME
        if installed.exists() and _sources(root) == _sources(_PACKAGE.parent):
            return installed
    raise OSError("it was installed without them")


@functools.cache
def load_library() -> ctypes.CDLL:
    """Loads the library, and selects the native path that the environment names, if any."""
    library = ctypes.CDLL(str(library_file()))
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    forced = os.environ.get(PATH_VARIABLE)
    if forced and forced != REFERENCE:
        select_path(library, forced)
    return library


def paths_of(library: ctypes.CDLL | None) -> list[str]:
    """Returns the kernel paths that this machine can run, slowest first."""
    if library is None:
        return [REFERENCE, FLOAT]
    return str(library.graph_quant_available_paths().decode()).split()


def select_path(library: ctypes.CDLL | None, name: str) -> None:
    require(
        name in paths_of(library),
        f"kernel path {name!r} is not available here; "
        f"give {PATH_VARIABLE} or use_kernels one of: {', '.join(paths_of(library))}",
    )
    if library:
        library.graph_quant_select_path(name.encode())


def required_library() -> ctypes.CDLL:
    try:
        return load_library()
    except OSError as error:
        raise GraphQuantError(
            f"a saved program needs graph-quant's native kernels, but {error}. "
            + HOW_TO_GET_KERNELS
        ) from error
