"""`quantize` on scripted, traced and frozen modules, and on their files."""

import collections
import io

import pytest
import torch
from tiny_models import tiny
from torch import Tensor, nn

import graph_quant as gq
from graph_quant._support.compat import torch_script
from helpers import assert_all_int8, assert_close, assert_same_bits, count, mlp, ops, reloaded

pytestmark = [
    pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch cannot make such files"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"),
]
Pair = collections.namedtuple("Pair", ["scores", "size"])


class Sized(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(32, 32, 3, padding=1), nn.BatchNorm1d(32)
        self.fc, self.matrix = nn.Linear(16, 16), nn.Parameter(torch.randn(8, 32))

    def forward(self, x):
        y = self.norm(self.conv(x)).relu().transpose(1, 2)
        halves = y.reshape(x.size(0), x.size(2) * 2, x.size(1) // 2)
        y = self.fc(halves).view(y.shape) / 2 + torch.arange(x.size(2)).unsqueeze(1).float() * 0.1
        return y @ self.matrix.t()


class Flowing(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.fc, self.other = nn.Embedding(40, 32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.conv, self.up = nn.Conv1d(32, 32, 3, padding=1), nn.ConvTranspose1d(32, 32, 2, 2)
        self.lstm, self.gru = nn.LSTM(32, 32, batch_first=True), nn.GRU(32, 16, bidirectional=True)
        self.head = nn.Linear(32, 40, bias=False)
        self.head.weight, self.calls = self.table.weight, 0

    def forward(self, ids: Tensor, steps: int = 1):
        self.calls += 1
        x = self.encode(ids)
        for _ in range(steps):
            x = x + self.fc(x) if bool(ids.sum() % 2 == 0) else x - self.other(x)
        return self.head(x + self.lstm(x)[0] + self.gru(x)[0]) * self.calls

    @torch.jit.export
    def encode(self, ids: Tensor):
        return self.up(self.conv(self.table(ids).transpose(1, 2))).transpose(1, 2)


def through_a_file(module):
    buffer = io.BytesIO()
    torch_script.jit_save(module, buffer)
    return torch_script.jit_load(io.BytesIO(buffer.getvalue()))


MAKERS = {
    "scripted": lambda model, x: torch.jit.script(model),
    "traced": lambda model, x: torch.jit.trace(model, x),
    "frozen": lambda model, x: torch.jit.freeze(torch.jit.script(model), optimize_numerics=False),
}


@pytest.mark.slow
@pytest.mark.parametrize("maker", MAKERS)
@torch.no_grad()
def test_a_straight_module_is_fused_and_its_sizes_stay_dynamic(maker):
    model, x, other = Sized().eval(), torch.randn(1, 32, 5), torch.randn(3, 32, 9)
    source = through_a_file(MAKERS[maker](model, x))
    before = source(other)
    q = gq.quantize(source, x)
    assert count(q, ops.dynamic_convolution) == 1
    assert_close(reloaded(q)(x=other), model(other))
    assert_same_bits(source(other), before)
    if maker == "frozen":
        assert "a buffer or a constant" in gq.summary(q).left_in_float[0].reason
    else:
        assert_all_int8(q)
        assert_same_bits(
            q.state_dict()["fc.weight.codes"], gq.quantize(model, x).state_dict()["fc.weight.codes"]
        )
        assert gq.compare(source, q, [other]).layers[0].own_sqnr_db > 30


@pytest.mark.parametrize("maker", ["scripted", "frozen"])
@torch.no_grad()
def test_branches_loops_state_and_methods_stay(maker, caplog):
    model, ids = Flowing().eval(), torch.randint(40, (2, 5))
    source = torch.jit.script(model)
    source = torch.jit.freeze(source, ["encode"]) if maker == "frozen" else source
    q = gq.quantize(through_a_file(source), (ids,))
    assert "the method encode" in caplog.text
    assert (len(gq.summary(q).quantized), gq.summary(q).left_in_float) == (8, [])
    q = reloaded(q)
    assert_close(q.encode(ids), model.encode(ids))
    for steps, last in ((0, 0), (2, 0), (2, 1)):
        given = torch.cat([ids, ids.new_full((2, 1), 0)], 1)
        given[0, 0] = last
        assert_close(q(given, steps), model(given, steps))
    assert not any(f"aten::{name}(" in str(q.graph) for name in ("linear", "conv1d", "lstm", "gru"))


def test_a_file_without_an_example_and_with_a_config(tmp_path):
    model, x = mlp(), torch.randn(2, 3, 32)
    source = torch.jit.script(model.train())
    torch_script.jit_save(source, str(tmp_path / "float.pt"))
    for given in (tmp_path / "float.pt", source):
        q = gq.quantize(given, config=gq.Config(skip=["0"], overrides={"2": {"weights": "uint8"}}))
        assert [x.outcome[:5] for x in gq.summary(q).layers] == ["float", "uint8"]
        assert_close(q(x), model(x))
        assert gq.compare(source, q, [x]).outputs[0].sqnr_db > 30
    assert source.training
    assert_same_bits(source(x), model(x))


def test_a_named_tuple_and_a_helper_method(caplog):
    class Helped(nn.Sequential):
        def _inner(self, x):
            return self[0](x)

        def forward(self, x):
            return Pair(self._inner(x), x + 1)

    model, x = Helped(nn.Linear(32, 8)), torch.randn(2, 32)
    assert_close(gq.quantize(torch.jit.script(model), x)(x).scores, model(x).scores)
    assert "_inner" in caplog.text


def test_files_and_examples_that_do_not_fit(tmp_path):
    torch.save(mlp().state_dict(), tmp_path / "state.pt")
    gq.save(gq.quantize_dynamic(mlp()), tmp_path / "int8.pt")
    for name, cause in {
        "state.pt": "no TorchScript",
        "int8.pt": "already",
        "no.pt": "cannot read",
    }.items():
        with pytest.raises(gq.GraphQuantError, match=cause):
            gq.quantize(tmp_path / name)
    with pytest.raises(gq.GraphQuantError, match="itself fails"):
        gq.quantize(torch.jit.script(mlp()), torch.ones(2, 5))


@pytest.mark.slow
@torch.no_grad()
def test_a_traced_transformer_gets_the_fusions_of_the_python_one():
    class Hidden(nn.Sequential):
        def forward(self, ids, mask):
            return self[0](ids, mask).logits

    model, ids = Hidden(tiny("bert")[0]).eval(), torch.randint(20, (2, 7))
    example = (ids, (torch.arange(7) < torch.tensor([[7], [4]])).long())
    q, direct = (
        gq.quantize(x, example) for x in (through_a_file(torch.jit.trace(model, example)), model)
    )
    for op in (ops.attention, ops.norm_quantize, ops.linear):
        assert count(q, op) == count(direct, op) > 0
    other = [x[:1, :5] for x in example]
    assert_close(q(*other), direct(*other), 1e-3)
