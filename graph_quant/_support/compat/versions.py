"""Refuses a torch that is too old, and finds a name wherever this torch keeps it."""

import contextlib
import importlib
from typing import Any

import torch

from graph_quant._support.errors import GraphQuantError

OLDEST_TORCH = (2, 10)
TORCH_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

if TORCH_VERSION < OLDEST_TORCH:
    raise GraphQuantError(
        f"graph-quant needs torch {'.'.join(map(str, OLDEST_TORCH))} or newer, "
        f"and this is torch {torch.__version__}; upgrade torch"
    )


def find(purpose: str, *candidates: str) -> Any:
    """The first of the `module:name` candidates that this torch has."""
    for candidate in candidates:
        module, _, name = candidate.partition(":")
        with contextlib.suppress(ImportError, AttributeError):
            return getattr(importlib.import_module(module), name)
    raise GraphQuantError(
        f"torch {torch.__version__} lacks {candidates[0].replace(':', '.')}, which graph-quant "
        f"needs for {purpose}; install a torch version listed in its docs"
    )
