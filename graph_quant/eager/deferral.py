"""The hook through which a compiled call records a layer's product, in place of computing it."""

import threading
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor


class Recorder(Protocol):
    """The compiled call that is running. Its methods return None for an op that must run now."""

    def note_product(
        self, op: Callable[..., Tensor], args: tuple[object, ...]
    ) -> Tensor | None: ...

    def note_rows(self, rows: Tensor) -> Tensor | None: ...


class _Thread(threading.local):
    recorder: Recorder | None = None


thread = _Thread()


def call_or_defer(op: Callable[..., Tensor], *arguments: object) -> Tensor:
    if not torch.compiler.is_dynamo_compiling() and (recorder := thread.recorder) is not None:
        result = recorder.note_product(op, arguments)
        if result is not None:
            return result
    return op(*arguments)


def with_later_ops_deferred(rows: Tensor) -> Tensor:
    """Records the ops that follow a lookup. The lookup itself ran at once, to raise on time."""
    if not torch.compiler.is_dynamo_compiling() and (recorder := thread.recorder) is not None:
        result = recorder.note_rows(rows)
        if result is not None:
            return result
    return rows
