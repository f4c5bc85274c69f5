"""The limit on how deeply inputs, outputs and configs may nest."""

from collections.abc import Mapping

from graph_quant._support.errors import GraphQuantError

MOST_LEVELS = 32


def check_depth(depth: int, what: str) -> None:
    if depth > MOST_LEVELS:
        raise GraphQuantError(f"{what} is nested more than {MOST_LEVELS} levels deep; flatten it")


def depth_of(value: object) -> int:
    """Of its lists, tuples and dicts. Counts no further than the limit."""
    level = [value]
    for depth in range(MOST_LEVELS + 1):
        containers = (
            x.values() if isinstance(x, Mapping) else x
            for x in level
            if isinstance(x, Mapping | list | tuple)
        )
        if not (level := [item for container in containers for item in container]):
            return depth
    return MOST_LEVELS + 1
