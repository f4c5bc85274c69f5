"""Builds the kernel library with the package. graph-quant installs without it, the runtime not."""

import runpy
import sys
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

native = runpy.run_path(str(Path(__file__).parent / "tools" / "native_build.py"))


class BuildKernels(build_ext):
    """The library is plain C++, not a Python extension."""

    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split(".")).with_name(native["LIBRARY_NAME"]))

    def run(self) -> None:
        output = Path(self.get_ext_fullpath(self.extensions[0].name))
        try:
            native["Toolchain"]().build_library(output)
        except native["BuildError"] as error:
            output.unlink(missing_ok=True)
            if self.distribution.get_name() == "graph-quant-runtime":
                raise SystemExit(f"the runtime needs its kernels: {error}") from error
            print(f"graph-quant will run on its reference ops: {error}", file=sys.stderr)


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> Any:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[Extension("graph_quant_runtime.libgraph_quant", [], optional=True)],
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": WheelForAnyPython},
)
