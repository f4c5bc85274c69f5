import shutil
import sys

import pytest

from helpers import ROOT, run
from tools.native_build import LIBRARY_NAME, Toolchain

pytestmark = pytest.mark.toolchain


def test_the_op_tests_pass_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    for folder in ("graph_quant", "graph_quant_runtime", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    checks = "-fsanitize=address,undefined,float-cast-overflow"
    toolchain = Toolchain(extra_flags=["-O0", checks, "-fno-sanitize-recover=all"])
    toolchain.build_library(tmp_path / "graph_quant_runtime" / LIBRARY_NAME)
    runtimes = [
        run(*toolchain.compiler, f"-print-file-name={name}").stdout.strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    options = {"cwd": tmp_path, "LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    assert str(tmp_path) in run(sys.executable, "-m", "graph_quant", "info", **options).stdout
    # These go through torch's compiler stack, which is slow here and is not under test.
    left_out = "not opcheck and not baked and not switch_is_checked"
    # That is no native code.
    left_out += " and not [reference"
    result = run(sys.executable, "-m", "pytest", "-qs", "tests/ops", "-k", left_out, **options)
    assert " passed" in result.stdout
