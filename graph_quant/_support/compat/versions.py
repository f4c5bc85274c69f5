"""Refuses a torch that is too old, and finds a name wherever this torch keeps it."""

import contextlib
import importlib
import operator
from typing import Any, NoReturn

import torch

from graph_quant._support.errors import GraphQuantError

_OLDEST_TORCH = (2, 10)
TORCH_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

if TORCH_VERSION < _OLDEST_TORCH:
    raise GraphQuantError(
        f"graph-quant needs torch {'.'.join(map(str, _OLDEST_TORCH))} or newer, "
        f"and this is torch {torch.__version__}; upgrade torch"
    )


def find(purpose: str, *candidates: str) -> Any:
    """Returns the first `module:name` candidate that this torch has. A name may have dots."""
    for candidate in candidates:
        module, _, name = candidate.partition(":")
        with contextlib.suppress(ImportError, AttributeError):
            return operator.attrgetter(name)(importlib.import_module(module))
    raise GraphQuantError(
        f"torch {torch.__version__} lacks {candidates[0].replace(':', '.')}, which graph-quant "
        f"needs for {purpose}; install a torch version listed in its docs"
    )


class PrivateNames:
    """The private names of torch that one feature binds at import.

    One that this torch lacks raises only when it is called, and `problem` says so beforehand.
    """

    def __init__(self, purpose: str) -> None:
        self._purpose = purpose
        self.problem: str | None = None

    def bind(self, candidate: str) -> Any:
        try:
            return find(self._purpose, candidate)
        except GraphQuantError as error:
            message = self.problem = str(error)

        def refuse(*_args: object, **_kwargs: object) -> NoReturn:
            raise GraphQuantError(message)

        # A class, so that it can also stand for a base class.
        return type("Missing", (), {"__new__": refuse})
