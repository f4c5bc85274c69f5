"""The drop-in on modules that users write, and on what they then do with it."""

import copy
import pickle

import pytest
import torch
from torch import fx, nn
from torch.nn import functional as F

import graph_quant as gq
from graph_quant._support.compat import torch_script
from helpers import Net, assert_close, assert_same_bits, mlp, ops_run_by, reloaded


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(48, 32)), nn.Parameter(torch.randn(48))

    def forward(self, x):
        return F.linear(x, self.weight, self.bias)


class GraphConvolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix, self.drop = nn.Parameter(torch.randn(48, 16)), nn.Dropout()

    def forward(self, x, adjacency):
        return adjacency @ torch.mm(self.drop(x), self.matrix)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Dense(), GraphConvolution()

    def forward(self, x, adjacency):
        return self.second(self.first(x).relu(), adjacency)


def test_a_module_that_multiplies_by_its_own_matrix_is_int8_in_every_form(tmp_path):
    model, inputs = Network().eval(), (torch.randn(9, 32), torch.rand(9, 9))
    q = gq.quantize_dynamic(model)
    assert [(x.name, x.kind) for x in gq.summary(q).quantized] == [
        ("first", "linear"),
        ("second", "linear"),
    ]
    assert ops_run_by(lambda: q(*inputs)).count("graph_quant::dynamic_linear") == 2
    assert isinstance(q.second, GraphConvolution)
    assert type(model.second.matrix) is nn.Parameter
    gq.save(q, tmp_path / "model.safetensors")
    loaded = gq.load(tmp_path / "model.safetensors", model=Network().eval())
    for form in (loaded, copy.deepcopy(q), pickle.loads(pickle.dumps(q))):
        assert_same_bits(form(*inputs), q(*inputs))
    for form in (q, gq.compile(copy.deepcopy(q)), reloaded(q), torch_script.jit_script(q)):
        assert_close(form(*inputs), model(*inputs))
    q.load_state_dict(model.state_dict())
    assert_same_bits(q(*inputs), model(*inputs))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: x + m.table[:2],
        lambda m, x: F.linear(x, F.normalize(m.table)),
        lambda m, x: F.linear(x, m.table) / m.table.norm(dim=1),
        lambda m, x: x,
    ],
)
def test_a_matrix_that_has_another_use_stays_in_float(forward):
    q = gq.quantize_dynamic(Net(forward, table=torch.randn(32, 32)))
    assert [x.reason for x in gq.summary(q).layers] == ["quantize_dynamic has no int8 form of Net"]


def test_the_trial_call_leaves_the_model_and_the_generator_alone():
    def forward(m, x):
        m.calls += 1
        return (x + torch.randn_like(x)) @ m.weight.T

    model = Net(forward, weight=torch.randn(16, 32), calls=0)
    state = torch.get_rng_state()
    assert gq.summary(gq.quantize_dynamic(model, inplace=True)).quantized
    assert model.calls == 0
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("make", [Dense, mlp])
def test_sparse_features(layout, make):
    model, x = make(), (torch.rand(6, 32) < 0.1).float()
    q = gq.quantize_dynamic(model)
    for form in (q, gq.compile(copy.deepcopy(q))):
        assert_close(form(x.to_sparse(layout=layout)), model(x))


@pytest.mark.parametrize("compiles", [False, True])
def test_fx_traces_it_and_torchscript_compiles_it(compiles):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.conv = nn.Embedding(20, 32), nn.Conv1d(32, 32, 3)
            self.rnn, self.head = nn.GRU(32, 32), nn.Sequential(mlp(), nn.Linear(16, 32), Dense())

        def forward(self, ids):
            x = self.conv(self.table(ids).transpose(1, 2)).transpose(1, 2)
            return self.head(self.rnn(input=x)[0])

    q, ids = gq.quantize_dynamic(Mixed().eval(), gq.Config()), torch.randint(20, (3, 7))
    expected = q(ids)
    q = gq.compile(q) if compiles else q
    assert_same_bits(fx.symbolic_trace(q)(ids), expected)
    assert_close(torch_script.jit_script(q)(ids), expected)
    assert_close(q(ids), expected)


def test_the_summary_says_what_to_pass_for_a_layer_that_the_default_leaves_out():
    model = nn.Sequential(nn.Embedding(20, 32), nn.Linear(32, 32))
    assert "pass gq.Config()" in gq.summary(gq.quantize_dynamic(model)).layers[0].reason
    assert not gq.summary(gq.quantize_dynamic(model, gq.Config())).left_in_float
