"""Moves float weights into a temporary file, whose pages the system can take back at any time."""

import mmap
import tempfile
from typing import IO

import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.tensors import is_mapped


class SpilledTensors:
    """The file has no name, and goes when the last tensor in it does."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def mapped(self, tensor: Tensor) -> Tensor:
        """A weight that was neither cast nor converted is still in the checkpoint's own file."""
        if is_mapped(tensor):
            return tensor
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            end = self._file.seek(0, 2)
            offset = self._file.seek(end + -end % mmap.ALLOCATIONGRANULARITY)
            self._file.write(tensor.detach().contiguous().view(torch.uint8).numpy().data)
            self._file.flush()
            number = self._file.fileno()
            memory = mmap.mmap(number, tensor.nbytes, access=mmap.ACCESS_COPY, offset=offset)
        except OSError as error:
            raise GraphQuantError(
                f"the float weights cannot be kept in a temporary file ({first_line(error)}); set "
                "TMPDIR to a folder with more room, or load the model in its checkpoint's dtype"
            ) from error
        return torch.frombuffer(memory, dtype=tensor.dtype).view(tensor.shape)

    def close(self) -> None:
        if self._file:
            self._file.close()
        self._file = None
