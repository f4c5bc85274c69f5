"""What a model's own code, and its user, can do with a quantized layer's weight."""

import copy
import warnings

import pytest
import torch
from tiny_models import tiny
from torch import nn

import graph_quant as gq
from helpers import Net, assert_all_int8, assert_close, assert_same_bits, mlp, run_python


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight[0].zero_(),
        lambda weight: weight.view(-1)[3:].data.fill_(1),
        lambda weight: weight.T[:2].__setitem__(0, 1),
        lambda weight: weight.chunk(2)[1].mul_(2),
        lambda weight: torch.mul(torch.ones(weight.shape), 2, out=weight),
        lambda weight: nn.init.xavier_uniform_(weight),
    ],
)
@pytest.mark.parametrize("name", ["fc.weight", "attention.in_proj_weight", "rnn.weight_hh_l0"])
def test_a_write_that_would_vanish_is_an_error(name, write):
    layers = {"fc": nn.Linear(8, 8), "attention": nn.MultiheadAttention(8, 2), "rnn": nn.GRU(8, 8)}
    q = gq.quantize_dynamic(nn.ModuleDict(layers))
    layer, _, part = name.partition(".")
    with pytest.raises(gq.GraphQuantError, match="cannot be changed"):
        write(getattr(q[layer], part))
    with pytest.raises(gq.GraphQuantError, match="cannot be changed"):
        setattr(q[layer], part, nn.Parameter(torch.ones(8, 8)))
    assert_close(getattr(q[layer], part)[1:3].clone(), getattr(layers[layer], part)[1:3].detach())


@pytest.mark.slow
def test_tracing_a_model_that_reads_its_weight(tmp_path):
    code = """if True:
        import sys, torch, graph_quant as gq
        from graph_quant._support.compat.torch_script import jit_save
        class Reader(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x) @ torch.cat([self.weight[:4], self.weight[4:]])
        model, x = Reader(8, 8), torch.randn(3, 8)
        trace = getattr(torch.jit, "trace", None) or torch.jit._trace.trace
        jit_save(trace(gq.quantize_dynamic(model), x[:2]), sys.argv[1])
        print(((gq.load(sys.argv[1])(x) - model(x)).norm() / model(x).norm()).item())"""
    code = code.replace(
        "gq.load(", "(getattr(torch.jit, 'load', 0) or torch.jit._serialization.load)("
    )
    assert float(run_python(code, tmp_path / "traced.pt").stdout) < 0.03


def test_a_model_that_looks_at_itself():
    def forward(m, x):
        first = next(m.parameters())
        return m.rnn(m.fc(x.to(first.device, first.dtype)))[0] * len(m.rnn.all_weights[0])

    model = Net(forward, fc=nn.Linear(8, 8, bias=False), rnn=nn.LSTM(8, 8, bias=False))
    q, x = gq.quantize_dynamic(model), torch.randn(5, 2, 8).double()
    assert_all_int8(q)
    assert_close(q(x), model(x))


def test_an_lstm_with_a_further_parameter():
    model, x = nn.LSTM(8, 8), torch.randn(5, 2, 8)
    model.weight_hh_l0_raw = nn.Parameter(model.weight_hh_l0.detach().clone())
    q = gq.quantize_dynamic(model)
    assert_close([q(x), q.weight_hh_l0_raw], [model(x), model.weight_hh_l0_raw])


def test_tying_again_and_resizing():
    model, inputs = tiny("gpt2")
    q, batch = gq.quantize_dynamic(model), inputs(1, 5)
    before = q(**batch).logits
    q.tie_weights()
    with pytest.raises(gq.GraphQuantError, match="change the float model"):
        q.resize_token_embeddings(130)
    assert_same_bits(q(**batch).logits, before)


def test_torch_aos_embedding_spec():
    ao = pytest.importorskip("torch.ao.quantization")
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8))
    for spec in ({nn.Embedding: ao.float_qparams_weight_only_qconfig}, None):
        q = gq.quantize_dynamic(model, spec, dtype=torch.quint8)
        assert [(x.name, x.scheme) for x in gq.summary(q).quantized] == [("0", "int8 by row")]


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(layout):
    model, parts = mlp(), [torch.randn(3, 32), torch.randn(5, 32)]
    found = gq.quantize_dynamic(model)(torch.nested.nested_tensor(parts, layout=layout))
    assert_close(list(found.unbind()), [model(part) for part in parts])


def test_compiling_an_lstm():
    model, x = Net(lambda m, x: m.rnn(x)[0] * 2, rnn=nn.LSTM(8, 8)), torch.randn(5, 2, 8)
    assert_close(torch.compile(gq.quantize_dynamic(model), backend="aot_eager")(x), model(x))


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.GRUCell])
def test_recurrent_layers_under_autocast(quantize, kind):
    model, x = Net(lambda m, x: m.rnn(x)[0], rnn=kind(16, 16)), torch.randn(5, 16)
    q = quantize(model, x)
    expected = model(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(q(x).float(), expected)


def residual():
    return Net(lambda m, x: m.fc(m.norm(x)) + x, norm=nn.LayerNorm(32), fc=nn.Linear(32, 32))


def test_an_inputs_gradient_goes_through_the_dequantized_weight():
    model, x = residual(), torch.randn(4, 32, requires_grad=True)
    q = gq.quantize_dynamic(model)
    found, expected = (torch.autograd.grad(m(x).square().sum(), x)[0] for m in (q, model))
    assert_close(found, expected)


def test_an_output_takes_numpy_with_no_no_grad():
    q = gq.quantize_dynamic(nn.Sequential(nn.LayerNorm(32), mlp()))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for form in (q, copy.deepcopy(q)):
            assert form(torch.randn(4, 32)).numpy().shape == (4, 16)


PICKS = {
    "index": lambda weight, rows: weight[rows],
    "index_select": lambda weight, rows: weight.index_select(0, rows.flatten().abs()),
    "slice": lambda weight, rows: weight[2 : 2 + rows.shape[1]] * 2,
}


class Picks(nn.Module):
    def __init__(self, pick):
        super().__init__()
        self.table, self.pick = nn.Embedding(500, 64), pick

    def forward(self, rows):
        return self.pick(self.table.weight, rows)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("pick", PICKS)
def test_only_the_rows_that_are_read_are_decoded(pick, compiled, dtype):
    q, rows = (
        gq.quantize_dynamic(Picks(PICKS[pick]).to(dtype), gq.Config()),
        torch.tensor([[3, -1, 3]] * 2),
    )
    expected = PICKS[pick](q.table(torch.arange(500)), rows)
    q = gq.compile(q) if compiled else q
    assert_same_bits(q(rows), expected)
    with torch.profiler.profile(profile_memory=True) as profile:
        q(rows)
    assert max(event.cpu_memory_usage for event in profile.events()) < 500 * 64


@pytest.mark.parametrize(
    "pick",
    [
        lambda weight, rows: weight[:, rows],
        lambda weight, rows: weight[rows, rows],
        lambda weight, rows: weight.T[rows],
        lambda weight, rows: weight[:, 2:5] + weight[rows].sum(),
    ],
)
def test_other_picks_from_a_weight_read_the_right_values(pick):
    q, rows = gq.quantize_dynamic(Picks(pick), gq.Config()), torch.tensor([[3, -1, 7]] * 2)
    expected = pick(q.table(torch.arange(500)), rows)
    assert_close(q(rows), expected, 1e-6)
    assert_close(gq.compile(q)(rows), expected, 1e-6)
