"""Hides the noise of torch's own tools, on the calling thread alone."""

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any, TextIO

from graph_quant._support.locks import turn

_local = threading.local()


def _is_quiet() -> bool:
    return getattr(_local, "is_quiet", False)


class _OnQuietThreads(type):
    def __subclasscheck__(cls, _: type) -> bool:
        return _is_quiet()


class _AnyWarning(Warning, metaclass=_OnQuietThreads):
    """A filter's category that matches every warning, but only on a quiet thread."""


class _Stderr:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream

    def write(self, text: str) -> int:
        return len(text) if _is_quiet() else self.stream.write(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self.stream, name)


def _is_heard(record: logging.LogRecord) -> bool:
    return not (_is_quiet() and record.name.partition(".")[0] == "torch")


def _handlers() -> set[logging.Handler]:
    named = list(logging.root.manager.loggerDict.items())
    loggers = [logger for name, logger in named if name.startswith("torch")]
    return {one for logger in (logging.root, *loggers) for one in getattr(logger, "handlers", ())}


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Takes a `turn`, and hides this thread's warnings, its stderr and torch's logs.

    Export warns of its own deprecations, and prints whole graphs when it fails.
    """
    if _is_quiet():
        yield
        return
    with turn():
        ignore: Any = ("ignore", None, _AnyWarning, None, 0)
        filters: Any = warnings.filters
        handlers = _handlers()
        sys.stderr = stderr = _Stderr(sys.stderr)
        _local.is_quiet = True
        filters.insert(0, ignore)
        for handler in handlers:
            handler.addFilter(_is_heard)
        try:
            yield
        finally:
            _local.is_quiet = False
            for handler in handlers:
                handler.removeFilter(_is_heard)
            with contextlib.suppress(ValueError):
                filters.remove(ignore)
            if sys.stderr is stderr:
                sys.stderr = stderr.stream
