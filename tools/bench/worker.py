"""Runs one contender in a process of its own, so that no two share a thread pool or a heap."""

import multiprocessing
from collections.abc import Callable
from typing import Any


def _serve(make: Callable[..., Any], arguments: Any, pipe: Any) -> None:
    served = make(*arguments)
    pipe.send(None)
    for method, given in iter(pipe.recv, None):
        pipe.send(getattr(served, method)(*given))


class Worker:
    """Holds `make(*arguments)`, and calls its methods."""

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(make, arguments, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self._pipe.recv()

    def ask(self, method: str, *arguments: Any) -> Any:
        self._pipe.send((method, arguments))
        return self._pipe.recv()

    def close(self) -> None:
        self._pipe.send(None)
        self._process.join()
