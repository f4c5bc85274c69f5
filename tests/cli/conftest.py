import pytest

from graph_quant.cli import main

FACTORIES = """
import torch
from torch import nn
from helpers import Net, mlp

def good():
    print("a factory may print")
    torch.manual_seed(0)
    return mlp(), (torch.randn(1, 32),)

def without_inputs():
    return mlp()

def cancelling():
    # The output is what is left when the large part of the first layer cancels.
    torch.manual_seed(0)
    layers = {"large": nn.Linear(64, 64), "last": nn.Linear(64, 32, bias=False)}
    model = Net(lambda m, x: m.last(m.large(x) - x @ m.known.T), **layers)
    model.register_buffer("known", torch.randn(64, 64) * 100)
    model.large.weight.data += model.known
    return model, (torch.randn(4, 64),)

def cancelling_in_a_batch():
    model, (x,) = cancelling()
    inner = model.function
    model.function = lambda m, x: torch.cat([m.last(x[:1]), inner(m, x[1:])])
    return model, (x[:1],)
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "factories.py").write_text(FACTORIES)

    def run(line):
        capsys.readouterr()
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
