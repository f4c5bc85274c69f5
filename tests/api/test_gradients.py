"""A gradient is right, or an error. It is never partial."""

import pickle

import pytest
import torch
from torch import fx, nn

import graph_quant as gq
from helpers import Net, assert_close, every_form, mlp, reloaded


def gradient(model, x):
    return torch.autograd.grad(model(x).square().sum() + x.sum(), x)[0]


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(32, 32)

    def forward(self, x):
        return self.fc(x) * x


def by_the_passes(model):
    graph = gq.passes.normalize(fx.symbolic_trace(model))
    return gq.passes.fuse(gq.passes.rewrite_linear(gq.passes.insert_choose_qparams(graph)))


@pytest.mark.parametrize("build", [Gated, mlp])
def test_a_graph_refuses_a_backward_pass_in_every_form(build, tmp_path):
    model, x = build(), torch.randn(4, 32, requires_grad=True)
    q = gq.quantize(model, x)
    forms = [*every_form(q, tmp_path), pickle.loads(pickle.dumps(q))]
    forms += [by_the_passes(model), reloaded(gq.quantize_dynamic(model))]
    forms.append(torch.export.load(tmp_path / "model.pt2").module())
    for form in forms:
        assert_close(form(x), model(x))
        assert not form(x.detach()).requires_grad
        with pytest.raises(RuntimeError, match="no gradient can pass"):
            gradient(form, x)


def test_a_portable_file_gives_the_gradient(quantize):
    model, x = Gated(), torch.randn(4, 32, requires_grad=True)
    portable = reloaded(quantize(model, x), portable=True)
    assert_close(gradient(portable, x), gradient(model, x))


def test_an_output_that_no_quantized_layer_reaches_keeps_its_gradient():
    model = Net(lambda m, x: (m.fc(x), x.sin()), fc=nn.Linear(32, 32))
    x = torch.randn(4, 32, requires_grad=True)
    assert_close(torch.autograd.grad(gq.quantize(model, x)(x)[1].sum(), x)[0], x.cos())


def test_a_recurrent_layer_refuses_a_backward_pass(quantize):
    model, x = Net(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(32, 32)), torch.randn(4, 2, 32)
    with pytest.raises(gq.GraphQuantError, match="no gradient can pass"):
        gradient(quantize(model, x), x.requires_grad_())


def test_the_models_own_parameters_get_a_whole_gradient_or_an_error():
    model, x = nn.Sequential(nn.LayerNorm(32), Gated()), torch.randn(4, 32)
    q = gq.quantize_dynamic(model)
    with pytest.raises(gq.GraphQuantError, match="partial gradient"):
        q(x).sum().backward()
    found, expected = (
        torch.autograd.grad(m(x.requires_grad_()).sum(), m[0].weight) for m in (q, model)
    )
    assert_close(found, expected)
