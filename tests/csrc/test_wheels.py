"""The wheels of the platforms that this machine is not, so that no port can rot."""

import re
import sys
import zipfile

import pytest

from helpers import run
from tools.native_build import LIBRARY_NAMES, TARGETS

pytestmark = pytest.mark.toolchain

# The first bytes of a library, up to where they name its machine.
HEADERS = {
    "manylinux_2_28_aarch64": rb"\x7fELF.{12}\x03\x00\xb7\x00",
    "macosx_11_0_arm64": rb"\xcf\xfa\xed\xfe\x0c\x00\x00\x01",
    "win_amd64": rb"MZ.{1,300}PE\x00\x00\x64\x86",
}


@pytest.mark.parametrize("platform", HEADERS)
def test_both_wheels_have_that_platforms_library_and_no_other(platform, tmp_path):
    options = "--platforms", platform, "--out", tmp_path
    run(sys.executable, "-m", "tools.build_wheels", *options, CXXFLAGS="-O1")
    wheels = sorted(tmp_path.glob(f"*-py3-none-{platform}.whl"))
    assert [x.name.partition("-")[0] for x in wheels] == ["graph_quant", "graph_quant_runtime"]
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            (name,) = (x for x in archive.namelist() if x.endswith((*LIBRARY_NAMES.values(),)))
            library = archive.read(name)
        assert name == f"graph_quant_runtime/{LIBRARY_NAMES[TARGETS[platform].system]}"
        assert re.match(HEADERS[platform], library, re.DOTALL)
        assert b"gq_decode" in library
        if platform.startswith("manylinux"):
            report = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel).stdout.split())
            assert int(re.search(r'platform tag: "manylinux_2_(\d+)_', report)[1]) <= 28
