"""The C example, and the count of cores that the runtime's threads follow."""

import os
import sys

import numpy as np
import pytest
import torch

import graph_quant as gq
from helpers import ROOT, mlp, run
from tools.native_build import SOURCES, Toolchain

pytestmark = pytest.mark.toolchain

COUNT_CORES = """
#include <cstdio>
#include "drivers/thread_pool.h"
int main(int, char** arguments) { std::printf("%d", gq::usable_cores(arguments[1])); }
"""


def test_c_gives_the_graphs_bits_without_torch(tmp_path):
    program, x = tmp_path / "run_program", torch.randn(3, 32)
    run(ROOT / "examples/c/build.sh", program, PYTHON=sys.executable)
    assert "torch" not in run("ldd", program).stdout
    q = gq.quantize(mlp(), x)
    gq.save(q, tmp_path / "model.gq")
    np.savetxt(tmp_path / "values.txt", x)

    def outcome(shape):
        return run("sh", "-c", f"{program} model.gq {shape} <values.txt", cwd=tmp_path, check=False)

    assert np.array_equal(np.loadtxt(outcome("3 32").stdout.splitlines(), np.float32), q(x))
    assert "must be float32 of shape (*, 32)" in outcome("6 16").stderr


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="2 CPUs")
def test_the_cores_follow_quotas_and_hyperthreads(tmp_path):
    (tmp_path / "main.cpp").write_text(COUNT_CORES)
    sources = tmp_path / "main.cpp", SOURCES / "drivers" / "usable_cores.cpp"
    Toolchain().run(*sources, f"-I{SOURCES}", "-o", tmp_path / "count")
    cpus, groups, mount = os.sched_getaffinity(0), "proc/self/cgroup", "sys/fs/cgroup"
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    version_1 = {groups: "3:cpuset:/\n2:cpu,cpuacct:/a\n", f"{mount}/cpu/cpu.cfs_period_us": "100"}
    cases = [
        ({}, len(cpus)),
        ({groups: "0::/a/b\n", f"{mount}/a/b/cpu.max": "max 100"}, len(cpus)),
        ({groups: "0::/a/b\n", f"{mount}/a/b/cpu.max": "200 100"}, 2),
        ({groups: "0::/a/b\n", f"{mount}/a/cpu.max": "150 100"}, 1),
        ({groups: "0::/\n", f"{mount}/cpu.max": "20 100"}, 1),
        (version_1 | {f"{mount}/cpu/cpu.cfs_quota_us": "-1"}, len(cpus)),
        (version_1 | {f"{mount}/cpu/cpu.cfs_quota_us": "100"}, 1),
        ({siblings.format(cpu): "0-999" for cpu in cpus}, 1),
    ]
    for index, (files, expected) in enumerate(cases):
        root = tmp_path / str(index)
        for name, text in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        assert int(run(tmp_path / "count", root).stdout) == expected, files
