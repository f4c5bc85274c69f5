import sys

import pytest
import torch
from tiny_models import tiny

import graph_quant as gq
from graph_quant.ops import native
from helpers import ROOT, assert_close, assert_same_bits, run

pytestmark = pytest.mark.toolchain


def test_cpp_gives_pythons_outputs(tmp_path):
    program = tmp_path / "run_model"
    run(ROOT / "examples/cpp/build.sh", program, PYTHON=sys.executable)
    assert "python" not in [
        line.split()[0][3:9] for line in run("ldd", program).stdout.splitlines()
    ]
    model, inputs = tiny("bert")
    q, batch = gq.quantize(model, (), inputs(1, 5)), inputs(3, 9)
    gq.save(q, tmp_path / "native.pt")
    gq.save(q, tmp_path / "portable.pt", portable=True)
    torch.save(tuple(batch.values()), tmp_path / "inputs")

    def output(*arguments):
        run(program, arguments[0], "inputs", "output", *arguments[1:], cwd=tmp_path)
        return torch.load(tmp_path / "output", weights_only=False)

    assert_same_bits(output("native.pt", native.library_file), q(**batch))
    assert_close(output("portable.pt"), gq.load(tmp_path / "portable.pt")(**batch), 1e-5)
    assert (
        "graph_quant::"
        in run(program, "native.pt", "inputs", "output", cwd=tmp_path, check=False).stderr
    )
