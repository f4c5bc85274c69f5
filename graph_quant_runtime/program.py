"""A saved program behind the library's C interface, with NumPy arrays in and out."""

import ctypes
import enum
import json
import os
import struct
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graph_quant_runtime.errors import GraphQuantError, require
from graph_quant_runtime.library import required_library

Array = NDArray[Any]
# What a program's file says about calling it. docs/format.md lists the entries.
Interface = dict[str, Any]

# The program's name in a model's folder.
FOLDER_PROGRAM = "graph_quant_program.gq"
INTERFACE_KEY = "graph_quant_interface"
MAX_RANK = 16
# The layout of a `gq_array`, and the values of `gq_dtype`.
_ARRAY = struct.Struct(f"Pii{MAX_RANK}q")
_NO_AXES = (0,) * MAX_RANK
_NUMBERED = dict(enumerate("uint8 int8 int16 int32 int64 float16 float32 float64".split()))
_DTYPES = {code: np.dtype(name) for code, name in (_NUMBERED | {11: "bool"}).items()}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class Flags(enum.IntFlag):
    """The values of `gq_open_flags`."""

    NONE = 0
    SKIP_CHECKSUMS = 1
    TORCH_THREADS = 2


def can_pass(array: Array) -> bool:
    return array.dtype in _CODES and array.ndim <= MAX_RANK


def _packed(arrays: Sequence[Array]) -> bytes:
    return b"".join(
        _ARRAY.pack(x.ctypes.data, _CODES[x.dtype], x.ndim, *x.shape, *_NO_AXES[x.ndim :])
        for x in arrays
    )


def _last_error() -> GraphQuantError:
    return GraphQuantError(required_library().gq_last_error().decode(errors="replace"))


def pick_token(logits: Array, tokens: Array, settings: Array, hidden: Array, seed: int) -> int:
    """Picks as the decoding loop does. The arguments are those of `gq_pick`."""
    token, arrays = ctypes.c_int64(), _packed([logits, tokens, settings, hidden])
    if required_library().gq_pick(arrays, seed, ctypes.byref(token)):
        raise _last_error()
    return token.value


class _Output:
    """The memory of one output, which lives for as long as the array over it does."""

    def __init__(self, library: ctypes.CDLL, fields: tuple[int, ...]) -> None:
        self._address, code, rank = fields[:3]
        self._free = library.gq_free
        self.__array_interface__ = {
            "version": 3,
            "data": (self._address, False),
            "typestr": _DTYPES[code].str,
            "shape": fields[3 : 3 + rank],
        }

    def __del__(self) -> None:
        self._free(self._address)


class SavedProgram:
    """An open .gq file. Its weights stay mapped for as long as this object lives."""

    def __init__(self, file: Path, threads: int = 0, flags: Flags = Flags.NONE) -> None:
        self.file = file
        self._library = required_library()
        name = os.fsencode(file)
        require(b"\0" not in name, f"{name!r} is no path, since it holds a null character")
        self._handle = self._library.gq_open(name, threads, flags)
        if not self._handle:
            raise _last_error()
        # Not at exit, when a daemon thread may still be in a call.
        weakref.finalize(self, self._library.gq_close, self._handle).atexit = False

    @property
    def threads(self) -> int:
        return int(self._library.gq_thread_count(self._handle))

    def metadata(self, key: str) -> bytes:
        return bytes(self._library.gq_metadata(self._handle, key.encode()))

    def interface(self) -> Interface:
        return dict(json.loads(self.metadata(INTERFACE_KEY)))

    def run(self, inputs: Sequence[Array], output_count: int) -> list[Array]:
        """Runs the program on contiguous, aligned arrays."""
        library = self._library
        outputs = ctypes.create_string_buffer(output_count * _ARRAY.size)
        if library.gq_run(self._handle, _packed(inputs), len(inputs), outputs, output_count):
            raise _last_error()
        return [np.asarray(_Output(library, fields)) for fields in _ARRAY.iter_unpack(outputs)]

    def decode(
        self, arrays: Sequence[Array], page_counts: Sequence[int], signal: Array, seconds: float
    ) -> None:
        """Takes a language model's steps. The arguments are those of `gq_decode`."""
        counts = struct.pack(f"{len(page_counts)}q", *page_counts)
        sequences = _packed(arrays), len(arrays), counts, len(page_counts)
        if self._library.gq_decode(self._handle, *sequences, signal.ctypes.data, seconds):
            raise _last_error()
