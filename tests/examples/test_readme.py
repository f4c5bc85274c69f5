import re

import torch

from helpers import ROOT, relative_error


def test_the_first_program_saves_a_quantized_file(tmp_path, monkeypatch):
    program = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(program, names)
    loaded, x = torch.jit.load("model.pt"), torch.randn(4, 256)
    assert "graph_quant" in loaded.code
    assert 0 < relative_error(loaded(x), names["model"](x)) < 0.03
