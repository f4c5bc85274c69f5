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


def test_vnni_through_simde_and_amx_through_a_model(program, tmp_path):
    flags = {"avx_vnni": AVX2, "avx512_vnni": AVX2, "amx": AVX2}
    model = f'-DGQ_AMX_MODEL="{Path(__file__).with_name("amx_model.h")}"'
    emulated = built(
        tmp_path, Toolchain(path_flags=flags, extra_flags=["-DGQ_SIMDE", model, "-O0"])
    )
    assert checksums(emulated) == expect(program, "amx", "avx512_vnni", "avx_vnni", "scalar")
    # A path that fails its own check steps aside.
    listed = run(emulated, "list", AMX_MODEL_IS_WRONG=1).stdout.split()
    assert listed == ["default", "avx512_vnni", "scalar", "avx_vnni", "avx512_vnni"]


def test_arm(program, tmp_path):
    arm = built(tmp_path, Toolchain(["aarch64-linux-gnu-g++"], PATH_FLAGS["aarch64"], ["-O1"]))
    assert checksums("qemu-aarch64", "-cpu", "max", arm) == expect(
        program, "neon_i8mm", "neon_dot", "scalar"
    )
    assert run("qemu-aarch64", "-cpu", "neoverse-n1", arm, "list").stdout.split()[1] == "neon_dot"
    assert checksums("qemu-aarch64", "-cpu", "cortex-a53", arm) == expect(program, "scalar")


def test_a_path_that_does_not_build_leaves_the_others(tmp_path, capsys):
    # The compiler takes these flags, and its assembler then refuses the instructions.
    flags = {"avx2": AVX2, "avx_vnni": [*AVX2, "-mavxvnni", "-Wa,-march=generic64+avx2+fma"]}
    program = built(tmp_path, Toolchain(path_flags=flags, extra_flags=["-O0"]))
    assert "without its avx_vnni kernels" in capsys.readouterr().err
    assert checksums("qemu-x86_64", "-cpu", "Haswell", program)["default"] == "avx2"
