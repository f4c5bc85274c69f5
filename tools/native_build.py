"""Compiles the kernel library. Needs a C++17 compiler and nothing from torch.

`python tools/native_build.py` rebuilds it in the checkout.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
SOURCES = ROOT / "graph_quant" / "csrc"
# By `sys.platform`.
LIBRARY_NAMES = {
    "linux": "libgraph_quant.so",
    "darwin": "libgraph_quant.dylib",
    "win32": "graph_quant.dll",
}
LIBRARY_NAME = LIBRARY_NAMES.get(sys.platform, LIBRARY_NAMES["linux"])

# No contraction: every path must round in the same places. Nothing reads errno or float traps.
FLAGS = [
    *("-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wno-psabi"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
    *("-DGQ_BUILDS_THE_LIBRARY", "-DNOMINMAX"),
]
AVX2 = ["-mavx2", "-mfma"]
PATH_FLAGS = {
    "x86_64": {
        "avx2": AVX2,
        "avx_vnni": [*AVX2, "-mavxvnni"],
        "avx512_vnni": [*AVX2, *(f"-mavx512{part}" for part in ("f", "bw", "dq", "vl", "vnni"))],
        "amx": AVX2,
    },
    "aarch64": {
        "neon_dot": ["-march=armv8.2-a+dotprod"],
        "neon_i8mm": ["-march=armv8.2-a+dotprod+i8mm"],
    },
}
# Where 32 registers leave room, GCC's early scheduler overlaps long chains. Clang refuses these.
TUNING_FLAGS = {"avx512_vnni": ["-fschedule-insns", "-fsched-pressure"]}
_LINK_FLAGS = {
    "linux": [
        "-shared",
        f"-Wl,-soname,{LIBRARY_NAMES['linux']}",
        "-ldl",
        "-pthread",
        f"-Wl,--version-script={SOURCES / 'exports.map'}",
    ],
    "darwin": ["-dynamiclib", f"-Wl,-install_name,@rpath/{LIBRARY_NAMES['darwin']}"],
    "win32": ["-shared"],
}


class Target(NamedTuple):
    """A platform that has a wheel."""

    system: str
    machine: str
    # As Zig names it, with the oldest system that the library runs on. torch needs the same.
    triple: str


# By their wheels' platform tags.
TARGETS = {
    "manylinux_2_28_x86_64": Target("linux", "x86_64", "x86_64-linux-gnu.2.28"),
    "manylinux_2_28_aarch64": Target("linux", "aarch64", "aarch64-linux-gnu.2.28"),
    "macosx_11_0_arm64": Target("darwin", "aarch64", "aarch64-macos.11.0"),
    "win_amd64": Target("win32", "x86_64", "x86_64-windows-gnu"),
}
# Zig takes an Arm CPU's features only in this form.
_ZIG_ARM_FLAGS = {
    "neon_dot": ["-mcpu=generic+v8_2a+dotprod"],
    "neon_i8mm": ["-mcpu=generic+v8_2a+dotprod+i8mm"],
}


class BuildError(Exception):
    """The compiler is missing or failed."""


def _default_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def _this_machine() -> str:
    machine = platform.machine().lower()
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(machine, machine)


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
    system: str = sys.platform

    @classmethod
    def for_wheel(cls, platform_tag: str) -> "Toolchain":
        """The clang in the package `ziglang`, which builds for each target on any host."""
        system, machine, triple = TARGETS[platform_tag]
        compiler = [sys.executable, "-m", "ziglang", "c++", "-target", triple, "-g0", "-s"]
        flags = _ZIG_ARM_FLAGS if machine == "aarch64" else PATH_FLAGS[machine]
        return cls(compiler, flags, system=system)

    @classmethod
    def for_this_machine(cls) -> "Toolchain":
        """Microsoft's compiler lacks the vector types that the kernels are written in."""
        return cls.for_wheel("win_amd64") if sysconfig.get_platform() == "win-amd64" else cls()

    def run(self, *arguments: str | Path) -> None:
        command = [*self.compiler, *FLAGS, *self.extra_flags, *map(str, arguments)]
        try:
            subprocess.run(command, check=True, capture_output=True, errors="replace")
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

    def _compile_path(self, name: str, flags: list[str], target: Path) -> bool:
        """An old compiler may lack an instruction set, and so may its assembler alone."""
        tuning = TUNING_FLAGS.get(name, [])
        flags = [*flags, *tuning] if tuning and self.accepts(tuning) else flags
        try:
            self.run(*flags, "-c", SOURCES / "paths" / f"{name}.cpp", "-o", target)
        except BuildError as error:
            print(f"graph-quant is built without its {name} kernels: {error}", file=sys.stderr)
            return False
        return True

    def build(self, output: Path, host_sources: Sequence[Path], *link_flags: str) -> str:
        """Links `host_sources`, the drivers and the paths. Returns those that did not compile."""
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
            targets = {name: Path(folder) / f"{name}.o" for name in self.path_flags}
            built = pool.map(
                self._compile_path, targets, self.path_flags.values(), targets.values()
            )
            paths = [name for name, is_built in zip(targets, built, strict=True) if is_built]
            left_out = " ".join(name for name in targets if name not in paths)
            defines = [f'-DGQ_NOT_BUILT="{left_out}"', *(f"-DGQ_HAS_{x.upper()}" for x in paths)]
            sources = [
                SOURCES / "paths" / "scalar.cpp",
                *sorted(SOURCES.glob("drivers/*.cpp")),
                *host_sources,
            ]
            objects = [Path(folder) / f"{index}.o" for index in range(len(sources))]
            jobs = [
                pool.submit(self.run, *defines, "-c", source, "-o", target)
                for source, target in zip(sources, objects, strict=True)
            ]
            for job in jobs:
                job.result()
            objects += [targets[name] for name in paths]
            output.parent.mkdir(parents=True, exist_ok=True)
            # Apart, since a linker for Windows writes other files beside it.
            self.run(*objects, "-o", Path(folder) / output.name, *link_flags)
            # A running process may have the old file mapped.
            output.unlink(missing_ok=True)
            shutil.move(Path(folder) / output.name, output)
        return left_out

    def build_library(self, output: Path) -> str:
        if self.system not in _LINK_FLAGS:
            raise BuildError(f"the kernels are not ported to {sysconfig.get_platform()}")
        sources = sorted([*SOURCES.glob("binding/*.cpp"), *SOURCES.glob("runtime/*.cpp")])
        return self.build(output, sources, *_LINK_FLAGS[self.system])


if __name__ == "__main__":
    Toolchain.for_this_machine().build_library(ROOT / "graph_quant_runtime" / LIBRARY_NAME)
