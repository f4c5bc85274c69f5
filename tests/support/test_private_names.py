"""A private name that torch or transformers lacks costs only the feature that uses it."""

import pytest
import torch
from native_loop import new_pair, prompts, tokens

import graph_quant as gq
from helpers import eager_notes, mlp, run_python

WITHOUT_NAMES = """
import operator, sys, torch, torch._dynamo
from unittest import mock

def as_if_renamed(getter):
    def attrgetter(name, *more):
        return getter("renamed" if name.rpartition(".")[2] in sys.argv[2:] else name, *more)
    return attrgetter

with mock.patch.object(operator, "attrgetter", as_if_renamed(operator.attrgetter)):
    import graph_quant as gq, graph_quant.api

x, model = torch.randn(3, 32), torch.nn.Sequential(torch.nn.Linear(32, 16)).eval()
# Enough modules for a replay to pay.
model.extend(torch.nn.Identity() for _ in range(20)).eval()
assert gq.load(sys.argv[1])(x).shape == (3, 16)
fast = gq.compile(gq.quantize_dynamic(model))
with torch.no_grad():
    assert all(torch.allclose(fast(x), model(x), atol=0.05) for _ in range(6))
print(gq.summary(fast).eager)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [
        ["_len_torch_function_stack", "_DisableTorchDispatch", "_swap_tensor_impl"],
        ["TorchDispatchMode"],
        ["dict_version"],
    ],
    ids=" ".join,
)
def test_files_load_and_compiling_says_what_torch_lacks(names, tmp_path):
    gq.save(gq.quantize(mlp(), torch.randn(3, 32)), tmp_path / "model.pt")
    notes = run_python(WITHOUT_NAMES, tmp_path / "model.pt", *names).stdout
    assert any(name in notes for name in names)


def test_generate_takes_the_librarys_loop_without_a_name_of_transformers(
    monkeypatch, survived_faults
):
    plain, fast = new_pair("llama")
    given = prompts(5) | tokens(3) | {"sequence_bias": [[[9], 100.0]]}
    monkeypatch.setattr("graph_quant.hf.loop.request.Request.cache", property(lambda x: x.renamed))
    assert fast.generate(**given).equal(plain.generate(**given))
    assert "transformers lacks a name" in eager_notes(fast)
    assert isinstance(survived_faults.pop(), AttributeError)
