"""Runs the benchmark as on a CPU that has nothing later than AVX2."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.native_build import Toolchain

_LIBRARY = "only_avx2.so"


def run_again() -> int:
    """Runs this process's command with the later instruction sets hidden. Returns its status."""
    if _LIBRARY in os.environ.get("LD_PRELOAD", ""):
        raise SystemExit("the kernel path is not avx2 although the later ones are hidden")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, _LIBRARY)
        Toolchain().run("-shared", Path(__file__).with_suffix(".cpp"), "-o", library)
        environment = {**os.environ, "LD_PRELOAD": str(library)}
        return subprocess.run([sys.executable, *sys.orig_argv[1:]], env=environment).returncode
