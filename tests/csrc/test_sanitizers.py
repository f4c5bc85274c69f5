"""The library under the address and undefined-behaviour sanitizers."""

import ast
import os
import shutil
import sys

import numpy as np
import pytest
import torch
from saved_programs import STORED
from tiny_models import tiny
from torch import nn

import graph_quant as gq
from helpers import ROOT, Net, run
from tools.native_build import LIBRARY_NAME, Toolchain

pytestmark = pytest.mark.toolchain

FUZZ_SECONDS = int(os.environ.get("GRAPH_QUANT_FUZZ_SECONDS", "15"))


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    """The options for `run` under which Python loads a sanitized library."""
    root = tmp_path_factory.mktemp("sanitized")
    for folder in ("graph_quant", "graph_quant_runtime", "tests"):
        shutil.copytree(ROOT / folder, root / folder)
    shutil.copy(ROOT / "pyproject.toml", root)
    checks = "-fsanitize=address,undefined,float-cast-overflow"
    toolchain = Toolchain(extra_flags=["-O0", checks, "-fno-sanitize-recover=all"])
    toolchain.build_library(root / "graph_quant_runtime" / LIBRARY_NAME)
    runtimes = [
        run(*toolchain.compiler, f"-print-file-name={name}").stdout.strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    options = {
        "cwd": root,
        "PYTHONPATH": f"{root}{os.pathsep}{root / 'tests'}",
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:max_allocation_size_mb=1000",
    }
    assert str(root) in run(sys.executable, "-m", "graph_quant", "info", **options).stdout
    return options


def test_the_op_tests_pass(sanitized):
    # These go through torch's compiler stack, which is slow here and is not under test.
    left_out = "not opcheck and not baked and not switch_is_checked"
    # That is no native code.
    left_out += " and not [reference"
    result = run(sys.executable, "-m", "pytest", "-qs", "tests/ops", "-k", left_out, **sanitized)
    assert " passed" in result.stdout


def many_steps(m, x, ids):
    rows = m.bag(ids).roll(1, 1).flip(0) + m.table(ids).cumsum(1).amax(1)
    picture = m.pool(m.depthwise(m.norm(m.convolution(x))).relu()).mean((2, 3))
    joined = nn.functional.pad(torch.cat([rows, picture], 1), (1, -1)).repeat(1, 2)[:, ::2]
    scores = torch.stack([joined, joined.tril()], 1) @ joined[..., None]
    return m.head(joined).topk(2).values.log_softmax(1), scores.var(1), joined.argmax(1)


def write_seeds(folder):
    """Adds small graphs that have most kinds of step to the stored programs."""
    shutil.copytree(STORED, folder, ignore=shutil.ignore_patterns("*.npz"))
    layers = {
        "bag": nn.EmbeddingBag(9, 16),
        "table": nn.Embedding(9, 16),
        "head": nn.Linear(32, 16),
    }
    layers |= {"convolution": nn.Conv2d(16, 16, 3), "norm": nn.BatchNorm2d(16)}
    layers |= {"depthwise": nn.Conv2d(16, 16, 3, groups=16), "pool": nn.MaxPool2d(2)}
    mixed = Net(many_steps, **layers).eval(), (torch.randn(2, 16, 9, 9), torch.randint(9, (2, 3)))
    vit, pictures = tiny("vit")
    cases = {
        "mixed": (*mixed, gq.Config()),
        "four_bit": (*mixed, gq.Config(weights="uint4", activations="tensor")),
        "vit": (vit, (*pictures(1, 0).values(),), gq.Config(attention="int8")),
    }
    for name, (model, example, config) in cases.items():
        gq.save(gq.quantize(model, example, config=config, floor_db=None), folder / f"{name}.gq")
        np.savez(folder / f"{name}.npz", *example)
    np.savez(folder / "graph.npz", np.ones((2, 3, 32), np.float32))


def test_no_damaged_program_harms_the_reader_or_the_steps(sanitized, tmp_path):
    write_seeds(tmp_path / "seeds")
    # Each part stays within the time that `run` allows.
    for seed, start in enumerate(range(0, FUZZ_SECONDS, 600)):
        command = "tests/csrc/mutate_programs.py", tmp_path / "seeds", seed
        result = run(sys.executable, *command, min(600, FUZZ_SECONDS - start), **sanitized)
        print(result.stdout)
        assert len(ast.literal_eval(result.stdout)) == 3
