"""The library's version, that of the files it writes, and that of transformers which it needs."""

import sys

from graph_quant._support.errors import GraphQuantError
from graph_quant_runtime.version import __version__

# Covers the op schemas, the weight layout, the metadata and the state_dict keys.
FORMAT_VERSION = 2

# Before it, a quantized folder does not load. setup.cfg has the same bound.
_OLDEST_TRANSFORMERS = (5, 9)


def check_format_version(version: int, written_by: str | None = None) -> None:
    if version > FORMAT_VERSION:
        writer = f" (graph-quant {written_by})" if written_by else ""
        raise GraphQuantError(
            f"this was saved in a newer format, version {version}{writer}, and graph-quant "
            f"{__version__} reads up to version {FORMAT_VERSION}; upgrade graph-quant"
        )


def transformers_release() -> tuple[int, ...]:
    """Returns the major and minor version of the transformers that is imported."""
    return tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2]))


def transformers_problem() -> str | None:
    """Returns why the imported transformers cannot hold our weights, if it cannot."""
    if transformers_release() >= _OLDEST_TRANSFORMERS:
        return None
    version = sys.modules["transformers"].__version__
    oldest = ".".join(map(str, _OLDEST_TRANSFORMERS))
    return f"a quantized folder needs transformers {oldest} or newer, and this is {version}"
