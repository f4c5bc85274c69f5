"""The passes on a user's own graph, traced or exported."""

import copy

import pytest
import torch
from torch import fx, nn
from torch.nn import functional

import graph_quant as gq
from graph_quant import passes
from helpers import Net, assert_close, assert_same_bits, count, ops, reloaded


class Spellings(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.first = nn.Embedding(50, 32), nn.Linear(32, 32)
        self.block = nn.Sequential(nn.ReLU(), nn.LayerNorm(32), nn.Linear(32, 16))
        self.w, self.b = nn.Parameter(torch.randn(32, 32) / 6), nn.Parameter(torch.randn(32))

    def forward(self, ids):
        x = self.table(ids)
        y = self.first(x) + functional.linear(input=x, weight=self.w, bias=self.b)
        return self.block(y + torch.addmm(self.b, x, self.w))[:, :12]


def traced(model, x):
    return fx.symbolic_trace(model)


def exported(model, x):
    return torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)).module()


@pytest.mark.parametrize("graph_of", [traced, exported])
def test_each_pass_leaves_a_graph_that_runs(graph_of):
    model, ids = Spellings().eval(), torch.randint(50, (9,))
    before, expected = copy.deepcopy(model.state_dict()), model(ids)
    graph = graph_of(model, ids[:4])
    assert passes.normalize(passes.simplify(graph)) is graph
    assert count(graph, torch.ops.aten.linear) == 4
    assert_close(graph(ids), expected, 1e-5)

    passes.insert_choose_qparams(passes.insert_choose_qparams(graph))
    assert count(graph, ops.choose_qparams) == 2
    assert_close(graph(ids), expected)

    passes.rewrite_embedding(passes.rewrite_linear(graph))
    assert (count(graph, ops.linear), count(graph, ops.embedding)) == (4, 1)
    floats = (x for key, x in graph.state_dict().items() if not key.endswith(".rotation"))
    assert all(x.dim() < 2 for x in floats if x.is_floating_point())
    unfused = graph(ids)
    assert_close(unfused, expected)
    assert_same_bits(reloaded(graph)(ids), unfused)

    passes.fuse(graph)
    assert count(graph, ops.choose_qparams) == 0
    assert_close(graph(ids), unfused, 1e-3)
    assert_same_bits(reloaded(graph)(ids), graph(ids))
    assert_close(reloaded(graph, portable=True)(ids), expected)
    assert_same_bits(model.state_dict(), before)


@pytest.mark.parametrize("graph_of", [traced, exported])
@pytest.mark.parametrize("name", passes.__all__)
def test_a_pass_needs_no_other_before_it(graph_of, name):
    model, ids = Spellings().eval(), torch.randint(50, (9,))
    assert_close(getattr(passes, name)(graph_of(model, ids))(ids), model(ids))


class WritesBetweenReaders(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        y = self.a(x)
        first = self.b(y)
        y.view(-1).relu_()
        return first, self.c(y)


@pytest.mark.parametrize("graph_of", [traced, exported])
def test_a_write_in_place_is_kept_and_ends_the_sharing(graph_of):
    model, x = WritesBetweenReaders(), torch.randn(6, 32)
    graph = passes.insert_choose_qparams(passes.normalize(graph_of(model, x)))
    assert count(graph, ops.choose_qparams) == 3
    passes.fuse(passes.rewrite_linear(graph))
    assert_close(graph(x), model(x))
    assert_close(reloaded(graph)(x), model(x))


def test_a_pass_refuses_a_plain_module():
    with pytest.raises(gq.GraphQuantError, match="GraphModule"):
        passes.normalize(nn.Linear(2, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("activations", ["group", "token", "tensor"])
def test_unfused_graphs_give_the_same_bits(activations, dtype):
    layers = {name: nn.Linear(200, 208 if name < "c" else 200) for name in "abc"}
    model = Net(lambda m, x: (m.a(x), m.b(x).relu(), m.c(x) + x), **layers).to(dtype)
    x = torch.randn(3, 5, 200, dtype=dtype)
    fused, explicit = (
        gq.quantize(model, (x,), config=gq.Config(activations=activations, fuse=fuse))
        for fuse in (True, False)
    )
    assert [count(q, ops.choose_qparams) for q in (fused, explicit)] == [0, 1]
    assert count(explicit, ops.quantize) == 1
    assert_close(fused(x), model(x))
    for q in (explicit, reloaded(explicit), reloaded(fused)):
        assert_same_bits(q(x), fused(x))


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.rnn, self.fc = nn.Conv1d(4, 4, 3), nn.LSTM(6, 8), nn.Linear(8, 8)

    def forward(self, x):
        return self.fc(self.rnn(self.conv(x))[0])


@pytest.mark.parametrize("way", ["traced", "exported"])
def test_the_summary_lists_what_the_recipe_leaves_in_float(way):
    model, x = Speech().eval(), torch.randn(2, 4, 8)
    graph = (
        fx.symbolic_trace(model) if way == "traced" else torch.export.export(model, (x,)).module()
    )
    passes.fuse(passes.rewrite_linear(passes.insert_choose_qparams(passes.normalize(graph))))
    assert {layer.name.split(".")[0] for layer in gq.summary(graph).left_in_float} == {
        "conv",
        "rnn",
    }
    assert_close(graph(x), model(x))
