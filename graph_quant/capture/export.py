"""Runs `torch.export` on a flat view of the model, with every size dynamic."""

import contextlib
import io
import logging
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from graph_quant._support import compat
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant.capture.call import Call, flatten_output
from graph_quant.capture.opaque import OpaqueSequences

# What export puts before the source model's own names.
PREFIX = "model"
_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[1])


class _FlatModel(nn.Module):
    def __init__(self, model: nn.Module, call: Call, on_structure: Any) -> None:
        super().__init__()
        self.model = model
        self.run, self.on_structure = call.run, on_structure

    def forward(self, *tensors: Tensor) -> tuple[Any, ...]:
        with OpaqueSequences():
            leaves, structure = flatten_output(self.run(self.model, tensors))
        self.on_structure(structure)
        return tuple(leaves)


@dataclass
class Exported:
    program: torch.export.ExportedProgram
    output_structure: Any


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Export warns of its own deprecations, and prints whole graphs when it fails."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with compat.ignore_warnings(), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous)


def dynamic_sizes(tensor: Tensor) -> dict[int, Any]:
    return dict.fromkeys(range(tensor.dim()), torch.export.Dim.AUTO)


def _users_line(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    for frame in reversed(frames):
        path = Path(frame.filename)
        if (
            frame.line
            and path.name != "contextlib.py"
            and not any(map(path.is_relative_to, _LIBRARIES))
        ):
            return f" at {frame.filename}, line {frame.lineno} (`{frame.line}`)"
    return ""


def export(model: nn.Module, call: Call, tensors: Sequence[Tensor]) -> Exported:
    structures: list[Any] = []
    # Fresh copies: one tensor passed twice would become one input.
    inputs = tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors)
    try:
        with quietly(), torch.no_grad():
            program = torch.export.export(
                _FlatModel(model, call, structures.append),
                inputs,
                dynamic_shapes=(tuple(map(dynamic_sizes, inputs)),),
                strict=False,
            )
    except GraphQuantError:
        raise
    except Exception as error:
        cause = first_line(error)[:200]
        if "data-dependent" in cause or "DataDependent" in type(error).__name__:
            cause = "its control flow depends on a tensor's values"
        raise GraphQuantError(
            f"cannot capture the model as a graph{_users_line(error)}: {cause}. "
            "Use graph_quant.quantize_dynamic, which needs no capture."
        ) from error
    return Exported(program, structures[-1])
