"""The limit that memory sets: the time of reading as many bytes as a model's weights have."""

import functools
import subprocess
import tempfile
from pathlib import Path

from tools.native_build import Toolchain

_REPEATS = 16


@functools.cache
def _built() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    source, program = Path(__file__).with_suffix(".cpp"), Path(folder.name) / "read"
    Toolchain().run("-march=native", "-pthread", source, "-o", program)
    return folder


def seconds_to_read(byte_count: int) -> float:
    """On 2 threads."""
    command = [f"{_built().name}/read", str(byte_count), str(_REPEATS)]
    return float(subprocess.run(command, check=True, capture_output=True).stdout)
