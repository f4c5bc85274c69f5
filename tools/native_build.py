"""Compiles the kernel library. Needs a C++17 compiler and nothing from torch.

`python tools/native_build.py` rebuilds it in the checkout.
"""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[1] / "graph_quant" / "csrc"
LIBRARY_NAME = "libgraph_quant.dylib" if sys.platform == "darwin" else "libgraph_quant.so"

# No contraction: every path must round in the same places. Nothing reads errno or float traps.
FLAGS = [
    *("-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wno-psabi"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
]
AVX2 = ["-mavx2", "-mfma"]
PATH_FLAGS = {
    "x86_64": {
        "avx2": AVX2,
        "avx_vnni": [*AVX2, "-mavxvnni"],
        "avx512_vnni": [*AVX2, *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl", "vnni"))],
    },
    "aarch64": {"neon_dot": ["-march=armv8.2-a+dotprod"]},
}
# Where 32 registers leave room, GCC's early scheduler overlaps long chains. Clang refuses these.
TUNING_FLAGS = {"avx512_vnni": ["-fschedule-insns", "-fsched-pressure"]}


class BuildError(Exception):
    """The compiler is missing or failed."""


def _default_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def _this_machine() -> str:
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(platform.machine(), platform.machine())


@dataclass(frozen=True)
class Toolchain:
    """A compiler, its target, and the flags of each optional instruction set."""

    compiler: list[str] = field(default_factory=_default_compiler)
    path_flags: dict[str, list[str]] = field(
        default_factory=lambda: PATH_FLAGS.get(_this_machine(), {})
    )
    extra_flags: list[str] = field(
        default_factory=lambda: shlex.split(os.environ.get("CXXFLAGS", ""))
    )

    def run(self, *arguments: str | Path) -> None:
        command = [*self.compiler, *FLAGS, *self.extra_flags, *map(str, arguments)]
        try:
            subprocess.run(command, check=True, capture_output=True, text=True)
        except OSError as error:
            raise BuildError(f"cannot run the C++ compiler: {error}") from error
        except subprocess.CalledProcessError as error:
            raise BuildError(f"{shlex.join(command)} failed:\n{error.stderr}") from error

    def accepts(self, flags: list[str]) -> bool:
        try:
            self.run(*flags, "-fsyntax-only", "-xc++", os.devnull)
        except BuildError:
            return False
        return True

    def build(self, output: Path, host_sources: Sequence[Path], *link_flags: str) -> None:
        """Links the drivers and every path that the compiler knows with `host_sources`."""
        paths = {name: flags for name, flags in self.path_flags.items() if self.accepts(flags)}
        for name, tuning in TUNING_FLAGS.items():
            if name in paths and self.accepts(tuning):
                paths[name] = [*paths[name], *tuning]
        defines = [f"-DGQ_HAS_{name.upper()}" for name in paths]
        units = [(SOURCES / "paths" / f"{name}.cpp", flags) for name, flags in paths.items()]
        portable = [SOURCES / "paths" / "scalar.cpp", *sorted(SOURCES.glob("drivers/*.cpp"))]
        units += [(source, defines) for source in (*portable, *host_sources)]
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = [Path(folder) / f"{index}.o" for index in range(len(units))]
            jobs = [
                pool.submit(self.run, *flags, "-c", source, "-o", target)
                for (source, flags), target in zip(units, objects, strict=True)
            ]
            for job in jobs:
                job.result()
            output.parent.mkdir(parents=True, exist_ok=True)
            # A running process may have the old file mapped.
            output.unlink(missing_ok=True)
            self.run(*objects, "-o", output, *link_flags)

    def build_library(self, output: Path) -> None:
        if sys.platform not in ("linux", "darwin"):
            raise BuildError(f"the kernels are not ported to {sysconfig.get_platform()}")
        if sys.platform == "darwin":
            link_flags = ["-dynamiclib", f"-Wl,-install_name,@rpath/{LIBRARY_NAME}"]
        else:
            link_flags = ["-shared", f"-Wl,-soname,{LIBRARY_NAME}", "-ldl", "-pthread"]
        self.build(output, sorted(SOURCES.glob("binding/*.cpp")), *link_flags)


if __name__ == "__main__":
    Toolchain().build_library(SOURCES.parent / LIBRARY_NAME)
