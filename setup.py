"""Builds the kernel library with the package. graph-quant installs without it, the runtime not."""

import os
import runpy
import shutil
import sys
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

native = runpy.run_path(str(Path(__file__).parent / "tools" / "native_build.py"))
# tools/build_wheels.py names a library that it has built for the wheel's platform.
prebuilt = os.environ.get("GRAPH_QUANT_LIBRARY")


class BuildKernels(build_ext):
    """The library is plain C++, not a Python extension."""

    def get_ext_filename(self, fullname: str) -> str:
        name = Path(prebuilt).name if prebuilt else native["LIBRARY_NAME"]
        return str(Path(*fullname.split(".")).with_name(name))

    def run(self) -> None:
        output = Path(self.get_ext_fullpath(self.extensions[0].name))
        if prebuilt:
            shutil.copy(prebuilt, output)
            return
        try:
            native["Toolchain"].for_this_machine().build_library(output)
        except native["BuildError"] as error:
            output.unlink(missing_ok=True)
            if self.distribution.get_name() == "graph-quant-runtime":
                raise SystemExit(f"the runtime needs its kernels: {error}") from error
            print(f"graph-quant will run in float: {error}", file=sys.stderr)


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> Any:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("graph_quant_runtime.libgraph_quant", [], optional=True)],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": WheelForAnyPython},
)
