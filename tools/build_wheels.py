"""Builds the wheels of graph-quant and of its runtime, for each platform, on any machine.

One wheel serves every Python version. It needs the packages `build` and `ziglang`.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.native_build import LIBRARY_NAMES, ROOT, TARGETS, Toolchain

_LEFT_OUT = (".*", "*.so", "*.dll", "*.dylib", "*.egg-info", "build", "dist", "__pycache__")


def build_wheels(platform_tag: str, folder: Path) -> None:
    # From a copy, since setuptools would add what an earlier build has left in the checkout.
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "source"
        shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(*_LEFT_OUT))
        library = Path(scratch) / LIBRARY_NAMES[TARGETS[platform_tag].system]
        if left_out := Toolchain.for_wheel(platform_tag).build_library(library):
            raise SystemExit(f"a wheel must have all its kernels, and lacks {left_out}")
        environment = os.environ | {"GRAPH_QUANT_LIBRARY": str(library)}
        for project in (source, source / "slim"):
            options = f"-C--build-option=--plat-name={platform_tag}", "--outdir", str(folder)
            command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", *options]
            subprocess.run([*command, str(project)], check=True, env=environment)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--platforms", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--out", type=Path, default=ROOT / "dist")
    options = parser.parse_args()
    for platform_tag in options.platforms:
        build_wheels(platform_tag, options.out.absolute())


if __name__ == "__main__":
    main()
