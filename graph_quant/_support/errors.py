"""The error that graph-quant raises, and the checks and messages that many parts share."""

import contextlib
import importlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from graph_quant_runtime.errors import GraphQuantError as GraphQuantError
from graph_quant_runtime.errors import require as require

MOST_LEVELS = 32


def first_line(error: BaseException) -> str:
    """Returns the gist of a foreign error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def required(module: str, purpose: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise GraphQuantError(
            f"{purpose} needs {module}; install graph-quant with its extra [{extra}]"
        ) from None


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("allocate memory", "bad_alloc", "out of memory", "not enough memory")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)


@contextlib.contextmanager
def naming_lack_of_memory(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        causes = (error, error.__cause__)
        if not any(cause is not None and is_out_of_memory(cause) for cause in causes):
            raise
        raise GraphQuantError(
            f"there is not enough memory to {doing}; free some and try again"
        ) from error


@contextlib.contextmanager
def naming_write_errors(name: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GraphQuantError(f"cannot write {name}: {error.strerror or error}") from error


def first_few(names: Sequence[str], most: int) -> str:
    """Lists at most that many names, to keep a message short."""
    listed = ", ".join(names[:most])
    return f"{listed} ..." if len(names) > most else listed


def check_depth(depth: int, what: str) -> None:
    if depth > MOST_LEVELS:
        raise GraphQuantError(f"{what} is nested more than {MOST_LEVELS} levels deep; flatten it")


def depth_of(value: object) -> int:
    """Returns how deeply lists, tuples and dicts are nested, counting no further than the limit."""
    level = [value]
    for depth in range(MOST_LEVELS + 1):
        # Each only once, or one that holds itself twice would double at every level.
        distinct = {id(x): x for x in level if isinstance(x, Mapping | list | tuple)}
        containers = (x.values() if isinstance(x, Mapping) else x for x in distinct.values())
        if not (level := [item for container in containers for item in container]):
            return depth
    return MOST_LEVELS + 1
