"""Lets a compiled call note a quantized layer's product, in place of computing it."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor

# It takes the op and its arguments, and gives None if the op must run now.
Defer = Callable[[Callable[..., Tensor], tuple[object, ...]], Tensor | None]


class _Thread(threading.local):
    defer: Defer | None = None


thread = _Thread()


def call_or_defer(op: Callable[..., Tensor], *arguments: object) -> Tensor:
    if not torch.compiler.is_dynamo_compiling() and (defer := thread.defer) is not None:
        result = defer(op, arguments)
        if result is not None:
            return result
    return op(*arguments)
