"""The copy that both entry points work on is tied to its source in no way."""

import copy
import functools

import pytest
import torch
from torch import nn

import graph_quant as gq
from helpers import Net, assert_all_int8, assert_close, assert_same_bits, mlp


def wrapper(forward):
    @functools.wraps(forward)
    def wrapped(*args, **kwargs):
        return forward(*args, **kwargs)

    return wrapped


def with_forward(make):
    def wrap(model):
        model.forward = make(model)
        return model

    return wrap


WRAPPERS = {
    "compiled": lambda m: torch.compile(m, backend="eager"),
    "compiled forward": with_forward(lambda m: torch.compile(m.forward, backend="eager")),
    "decorated twice": with_forward(lambda m: wrapper(torch.no_grad()(m.forward))),
    "lambda": with_forward(lambda m: lambda x: m[2](m[1](m[0](x)))),
    "default argument": with_forward(lambda m: lambda x, f=m.forward: f(x)),
    "partial": with_forward(lambda m: functools.partial(wrapper(m.forward))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapped_forward_runs_the_copys_layers(quantize, name):
    model, x = mlp(), torch.randn(4, 32)
    expected = quantize(copy.deepcopy(model), x)(x)
    q = quantize(WRAPPERS[name](model), x)
    assert_all_int8(q)
    model[0].weight.data.zero_()
    assert_same_bits(q(x), expected)


@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_that_closes_over_the_model(quantize, is_global):
    model = Net(lambda m, x: m.head(m.fc(x) + m.features), fc=nn.Linear(8, 8), head=nn.Linear(8, 8))
    source = "lambda _, i, o: setattr(model, 'features', o)"
    hook = (
        eval(source, {"model": model})
        if is_global
        else lambda _, i, o: setattr(model, "features", o)
    )
    model.fc.register_forward_hook(hook)
    model(torch.randn(3, 8))
    features, q, x = model.features, quantize(model, torch.randn(3, 8)), torch.randn(5, 8)
    found = q(x)
    assert model.features is features
    assert_close(found, model(x))


def test_a_hook_still_reaches_the_callers_own_list():
    model, seen = mlp(), []
    model[0].register_forward_hook(lambda _, i, o: seen.append((len(model), o)))
    gq.quantize_dynamic(model)(torch.randn(2, 32))
    assert len(seen) == 1


class Merging(nn.Linear):
    """Folds an adapter into its weight for inference."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -0.1 if mode else 0.1
        return super().train(mode)


def test_an_override_of_train_runs_on_the_copy(quantize):
    model, x = nn.Sequential(Merging(32, 32)), torch.randn(4, 32)
    before = copy.deepcopy(model.state_dict())
    q = quantize(model, x)
    assert_same_bits(model.state_dict(), before)
    assert_all_int8(q)
    assert_close(q(x), model.eval()(x))


def test_a_layer_with_no_qconfig_stays_in_float(quantize):
    model = nn.Sequential(mlp(out=32), mlp())
    model[0].qconfig = model[1][2].qconfig = None
    assert [x.name for x in gq.summary(quantize(model, torch.randn(2, 32))).quantized] == ["1.0"]
