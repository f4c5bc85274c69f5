"""The passes on a user's own graph, traced or exported."""

import copy
import runpy
import sys

import pytest
import torch
from torch import fx, nn
from torch.nn import functional

import graph_quant as gq
from graph_quant import passes
from graph_quant._support.compat import torch_script
from graph_quant.files.onnx.files import Session
from helpers import ROOT, Net, assert_close, assert_same_bits, count, mlp, ops, reloaded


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


@pytest.mark.parametrize("graph_of", [traced, exported])
@pytest.mark.parametrize(
    ("name", "op", "expected"),
    [
        ("insert_choose_qparams", ops.choose_qparams, 2),
        ("insert_observers", ops.choose_qparams, 2),
        ("rewrite_linear", ops.linear, 4),
        ("rewrite_embedding", ops.embedding, 1),
    ],
)
def test_a_pass_first_runs_those_that_it_needs(graph_of, name, op, expected):
    graph = graph_of(Spellings().eval(), torch.randint(50, (9,)))
    assert count(getattr(passes, name)(graph), op) == expected


def test_the_needed_passes_get_the_config_and_are_not_run_twice():
    graph = passes.rewrite_linear(fx.symbolic_trace(mlp()), gq.Config(skip=["0"]))
    assert count(graph, ops.choose_qparams) == count(graph, ops.linear) == 1
    graph = passes.insert_choose_qparams(fx.symbolic_trace(mlp()), config=gq.Config(skip=["*"]))
    assert count(passes.rewrite_linear(copy.deepcopy(graph)), ops.linear) == 0


def through_the_passes(graph, fuses):
    passes.rewrite_linear(passes.insert_choose_qparams(passes.normalize(graph)))
    return passes.fuse(graph) if fuses else graph


@pytest.mark.parametrize("graph_of", [traced, exported])
@pytest.mark.parametrize("fuses", [False, True])
def test_torch_itself_scripts_and_saves_the_graph(graph_of, fuses, tmp_path):
    model, x = mlp(64, 128), torch.randn(5, 64)
    graph = through_the_passes(graph_of(model, x[:3]), fuses)
    torch_script.jit_save(torch_script.jit_script(graph), str(tmp_path / "model.pt"))
    loaded = torch_script.jit_load(str(tmp_path / "model.pt"))
    assert ("graph_quant::choose_qparams" in str(loaded.graph)) != fuses
    assert_same_bits(loaded(x), graph(x))
    assert_close(loaded(x), model(x))


def test_torch_itself_scripts_a_result_of_quantize_with_its_guards():
    x = torch.randn(5, 32)
    scripted = torch_script.jit_script(q := gq.quantize(mlp(), x))
    assert_same_bits(scripted(x), q(x))
    with pytest.raises(torch.jit.Error, match="must be a tensor of dtype"):
        scripted(x.double())


@pytest.mark.parametrize("fuses", [False, True])
@pytest.mark.slow
def test_an_exported_graph_is_saved_in_every_form(fuses, tmp_path):
    model, x = mlp(64, 128), torch.randn(5, 64)
    graph = through_the_passes(exported(model, x[:3]), fuses)
    assert_close(reloaded(graph, portable=True)(x), model(x))
    with pytest.raises(RuntimeError, match="no gradient can pass"):
        reloaded(graph)(x.clone().requires_grad_()).sum().backward()
    for portable in (False, True):
        gq.save(graph, tmp_path / "model.pt2", portable=portable)
        assert_close(gq.load(tmp_path / "model.pt2")(x), model(x))
    gq.save(graph, tmp_path / "model.onnx")
    assert_close(Session(tmp_path / "model.onnx")(x)["output"], model(x))


@pytest.mark.parametrize("name", ["model.pt2", "model.onnx"])
def test_a_traced_graph_has_no_shapes_and_is_told_to_export(name, tmp_path):
    graph = through_the_passes(fx.symbolic_trace(mlp()), fuses=True)
    with pytest.raises(gq.GraphQuantError, match=r"torch\.export\.export\(model, args\)"):
        gq.save(graph, tmp_path / name)
    assert not any(tmp_path.iterdir())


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


@pytest.mark.slow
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


@pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="this torch has no public TorchScript")
def test_the_example(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["passes.py", str(tmp_path / "model.pt")])
    runpy.run_path(str(ROOT / "examples" / "passes.py"), run_name="__main__")
    *nodes, error = capsys.readouterr().out.splitlines()
    assert ["graph_quant.choose_qparams" in line for line in nodes] == [True, True]
    assert 0 < float(error.split()[-1].removesuffix("%")) < 4
    assert gq.summary(gq.load(tmp_path / "model.pt")).quantized
