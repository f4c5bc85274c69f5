"""The limit on how deeply inputs, outputs and configs may nest."""

from graph_quant._support.errors import GraphQuantError

MOST_LEVELS = 32


def check_depth(depth: int, what: str) -> None:
    if depth > MOST_LEVELS:
        raise GraphQuantError(f"{what} is nested more than {MOST_LEVELS} levels deep; flatten it")
