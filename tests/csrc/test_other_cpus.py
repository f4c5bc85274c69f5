"""Paths that this machine may lack, under qemu and SIMDe, against the scalar path's bits."""

import platform
from pathlib import Path

import pytest

from helpers import run
from tools.native_build import AVX2, PATH_FLAGS, Toolchain

pytestmark = [
    pytest.mark.toolchain,
    pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulators are set up for x86"),
]


def built(folder, toolchain):
    toolchain.build(folder / "check", [Path(__file__).with_name("check_paths.cpp")], "-static")
    return folder / "check"


def checksums(*command):
    return dict(line.split() for line in run(*command).stdout.splitlines())


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """With the flags that the library ships with."""
    return built(tmp_path_factory.mktemp("x86"), Toolchain())


def expect(program, default, *others):
    return {"default": default, **dict.fromkeys((*others, default), checksums(program)["scalar"])}


@pytest.mark.parametrize(
    ("cpu", "paths"), [("Nehalem", ["scalar"]), ("Haswell", ["avx2", "scalar"])]
)
def test_older_x86(program, cpu, paths):
    assert checksums("qemu-x86_64", "-cpu", cpu, program) == expect(program, *paths)


def test_vnni_through_simde(program, tmp_path):
    flags = {"avx_vnni": AVX2, "avx512_vnni": AVX2}
    emulated = built(tmp_path, Toolchain(path_flags=flags, extra_flags=["-DGQ_SIMDE", "-O0"]))
    assert checksums(emulated) == expect(program, "avx512_vnni", "avx_vnni", "scalar")


def test_arm(program, tmp_path):
    arm = built(tmp_path, Toolchain(["aarch64-linux-gnu-g++"], PATH_FLAGS["aarch64"]))
    assert checksums("qemu-aarch64", "-cpu", "max", arm) == expect(program, "neon_dot", "scalar")
    assert checksums("qemu-aarch64", "-cpu", "cortex-a53", arm) == expect(program, "scalar")


def test_a_path_that_does_not_build_leaves_the_others(tmp_path, capsys):
    # The compiler takes these flags, and its assembler then refuses the instructions.
    flags = {"avx2": AVX2, "avx_vnni": [*AVX2, "-mavxvnni", "-Wa,-march=generic64+avx2+fma"]}
    program = built(tmp_path, Toolchain(path_flags=flags, extra_flags=["-O0"]))
    assert "without its avx_vnni kernels" in capsys.readouterr().err
    assert checksums("qemu-x86_64", "-cpu", "Haswell", program)["default"] == "avx2"
