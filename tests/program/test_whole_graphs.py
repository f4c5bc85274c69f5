"""An ordinary model is one native call, with its guards."""

import pytest
import torch
from torch import fx, nn

import graph_quant as gq
from helpers import (
    Net,
    assert_close,
    assert_same_bits,
    every_form,
    ops_run_by,
    relative_error,
    reloaded,
)
from tools.bench.plain_models import MODELS


@pytest.mark.parametrize("name", MODELS)
def test_a_plain_model_is_one_call_in_memory_and_in_its_file(name):
    model, inputs = MODELS[name].build().eval(), MODELS[name].inputs(3)
    q = gq.quantize(model, MODELS[name].inputs(2))
    for form in (q, reloaded(q)):
        with torch.no_grad():
            assert_same_bits(form(*inputs), q(*inputs))
            called = ops_run_by(lambda form=form: form(*inputs))
        assert [x for x in called if "::" in x] == ["graph_quant::run"]
    assert_close(q(*inputs), fx.Interpreter(q).run(*inputs), 0.01)


@pytest.mark.parametrize("name", ["ranker", "transformer"])
def test_a_traced_model_is_one_call_too(name):
    model, inputs = MODELS[name].build().eval(), MODELS[name].inputs(3)
    graph = gq.passes.rewrite_embedding(gq.passes.rewrite_linear(fx.symbolic_trace(model)))
    expected = graph(*inputs)
    gq.passes.fuse(graph)
    assert_close(graph(*inputs), expected, 0.01)
    assert [x for x in ops_run_by(lambda: graph(*inputs)) if "::" in x] == ["graph_quant::run"]


def test_a_native_guard_raises_the_error_of_each_form(path):
    model = Net(lambda m, größe: m.fc(größe).sigmoid() * größe, fc=nn.Linear(8, 8))
    q, x = gq.quantize(model, torch.randn(3, 8)), torch.randn(3, 9)
    with pytest.raises(gq.GraphQuantError, match=r"shape \(\*, 8\).*\(3, 9\)"):
        q(x)
    with pytest.raises(torch.jit.Error, match=r"shape \(\*, 8\).*\[3, 9\]"):
        reloaded(q)(x)


def test_a_gradient_still_passes_beside_the_quantized_layers(tmp_path):
    model = Net(lambda m, x, y: (m.fc(x), (y * 2).exp().sum(1) + 1), fc=nn.Linear(8, 8))
    x, y = torch.randn(3, 8), torch.randn(3, 8)
    for form in every_form(gq.quantize(model, (x, y)), tmp_path):
        (gradient,) = torch.autograd.grad(form(x, y.requires_grad_())[1].sum(), y)
        assert_close(gradient, 2 * (y * 2).exp(), 1e-6)


def test_a_replaced_buffer_is_used_at_the_next_call():
    model = Net(lambda m, x: (m.fc(x) * m.gain).tanh() + x, fc=nn.Linear(8, 8), gain=torch.ones(8))
    q = gq.quantize(model, x := torch.randn(3, 8))
    q(x)
    q.load_state_dict(q.state_dict() | {"gain": torch.zeros(8)}, assign=True)
    assert_same_bits(q(x), x)


def test_a_deep_graph_is_saved_though_its_nodes_round_otherwise():
    def forward(m, x):
        for layer in m.layers:
            x = layer(x.softmax(-1) * 99 + x.sin() * 3)
        return x

    layers = nn.ModuleList(nn.Linear(256, 256) for _ in range(12))
    q = gq.quantize(Net(forward, layers=layers), x := torch.randn(300, 256), floor_db=None)
    assert relative_error(q(x), fx.Interpreter(q).run(x)) > 1e-3
    assert_same_bits(reloaded(q)(x), q(x))
