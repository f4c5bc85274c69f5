"""Whatever the uncompiled model would notice, the compiled one does."""

import pytest
import torch
from compiled_models import Block, net_pair, pair
from torch import nn
from torch.nn import functional as F

import graph_quant as gq
from helpers import Net, assert_close, assert_same_bits, eager_notes

SHIFTS = {}
CHANGES = {
    "hook": lambda m: m[1].up.register_forward_hook(lambda *x: x[2] * 3),
    "pre-hook": lambda m: m[0].register_forward_pre_hook(
        lambda _, a, k: ((a[0] * 2,), k), with_kwargs=True
    ),
    "attribute": lambda m: setattr(m[0], "gain", 4.0),
    "layer": lambda m: setattr(m[0], "norm", nn.Tanh()),
    "forward": lambda m: setattr(m[1].norm, "forward", torch.sin),
    "write": lambda m: m[0].norm.weight.data.mul_(3),
    "data": lambda m: setattr(m[0].norm.bias, "data", torch.ones(32)),
    "shorter data": lambda m: setattr(
        m[0].norm.bias, "data", m[0].norm.bias.data[:1].expand(32) + 2
    ),
    "state": lambda m: m.load_state_dict(
        gq.quantize_dynamic(nn.Sequential(Block(), Block()), gq.Config("uint4")).state_dict()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_compiling_is_followed(change):
    (plain, fast), x = pair(), torch.randn(3, 32)
    before = fast(x)
    for model in (plain, fast):
        torch.manual_seed(1)
        CHANGES[change](model)
    assert not torch.allclose(plain(x), before, atol=0.05)
    assert_close(fast(x), plain(x), 1e-3)


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(32, 32), nn.Linear(32, 32)
        self.routes = {"main": [self.a, self.b]}

    def activate(self, x):
        return x.relu()

    def forward(self, x, head=None):
        for layer in self.routes["main"] if head is None else [head]:
            x = self.activate(layer(x))
        return x


@torch.no_grad()
def test_a_layer_that_is_reached_another_way_is_followed():
    (plain, fast), x = pair(Routed()), torch.randn(3, 32)
    for name in "ab":
        assert_close(fast(x, getattr(fast, name)), plain(x, getattr(plain, name)), 1e-3)
    fast(x)
    for model in (plain, fast):
        model.routes["main"].reverse()
    assert_close(fast(x), plain(x), 1e-3)


@torch.no_grad()
def test_a_patched_class_and_a_global_hook_are_followed(monkeypatch):
    (plain, fast), x = pair(Routed()), torch.randn(3, 32)
    fast(x)
    with nn.modules.module.register_module_forward_hook(lambda *given: given[2] * 2):
        assert_close(fast(x), plain(x), 1e-3)
    monkeypatch.setattr(Routed, "activate", lambda self, x: x.tanh())
    assert_close(fast(x), plain(x), 1e-3)


def test_a_vector_that_a_hook_holds_gets_its_gradient():
    x, gradients = torch.randn(3, 32), []
    for model in pair(Routed()):
        vector = torch.ones(32, requires_grad=True)
        model.a.register_forward_hook(lambda _, __, y, vector=vector: y * vector)
        gradients += torch.autograd.grad(model(x).sum(), vector)
    assert_close(*gradients, 1e-3)


def test_a_cast_after_compiling_is_followed():
    (plain, fast), x = pair(), torch.randn(3, 32)
    fast(x)
    assert_close(fast.bfloat16()(x.bfloat16()), plain.bfloat16()(x.bfloat16()))


def test_state_and_control_flow_survive():
    def forward(m, x):
        m.calls += 1
        m.memory = m.memory / 2 + m.a(x).mean(0)
        return m.b(x + m.memory) if x.sum() > 0 else m.a(x) * min(m.calls, 2)

    model = Net(forward, a=nn.Linear(32, 32), b=nn.Linear(32, 32), calls=0)
    model.register_buffer("memory", torch.zeros(32))
    plain, fast = pair(model)
    for sign in (1, -1, 1, 1, -1, -1):
        x = torch.rand(2, 32) * sign
        assert_close(fast(x), plain(x), 1e-3)
    assert fast.calls == 6


def test_a_tensor_from_outside_the_model_is_read_anew():
    outside = {"shift": torch.zeros(32)}
    model = Net(
        lambda m, x: m.b(m.a(x)) + SHIFTS["now"] + outside["shift"],
        a=nn.Linear(32, 32),
        b=nn.Linear(32, 32),
    )
    (plain, fast), x = pair(model), torch.randn(3, 32)
    for _ in range(2):
        SHIFTS["now"], outside["shift"] = torch.randn(2, 32).clone()
        assert_close(fast(x), plain(x), 1e-3)


def test_blocks_that_break_the_graph_each_keep_their_own_weights():
    class Branching(Block):
        def forward(self, x):
            return super().forward(x) if x.abs().sum() > 0 else x

    (plain, fast), x = pair(nn.Sequential(*(Branching() for _ in range(3)))), torch.randn(3, 32)
    assert_close(fast(x), plain(x), 1e-3)


@torch.no_grad()
def test_a_parameter_that_is_cut_and_other_buffers_are_followed():
    plain, fast = net_pair(
        lambda m, x: m.b(m.a(x))[:, None] * m.gains + m.shift, gains=torch.randn(4, 1)
    )
    x = torch.randn(3, 32)
    for model in (plain, fast):
        model.register_buffer("shift", torch.zeros(32))
        model(x)
        model.gains.data = model.gains.data[:2]
    assert_close(fast(x), plain(x), 1e-3)
    others = {"shift": torch.randn(32)}
    assert_close(*(torch.func.functional_call(m, others, (x,)) for m in (fast, plain)), 1e-3)


@pytest.mark.parametrize(("owner", "name"), [(F, "layer_norm"), (F, "gelu"), (torch.Tensor, "mul")])
@pytest.mark.parametrize("grad", [False, True])
def test_a_patched_torch_function_applies_once(monkeypatch, owner, name, grad):
    def forward(m, x):
        return m.b(F.gelu(F.layer_norm(m.a(x), (32,))).mul(0.5))

    (plain, fast), x, stock = net_pair(forward), torch.randn(3, 32), getattr(owner, name)
    fast(x)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: stock(*args, **kwargs) + 3)
    with torch.set_grad_enabled(grad):
        assert_close(fast(x), plain(x), 1e-3)


class _Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x, vector):
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * 2, gradient.sum(0)


@pytest.mark.parametrize("use", [torch.mul, _Doubled.apply, lambda x, vector: x + vector.exp()])
def test_a_trained_tensor_from_outside_the_model_gets_its_gradient(use):
    vector, x = torch.ones(32, requires_grad=True), torch.randn(3, 32)
    models = net_pair(lambda m, x: m.b(use(m.a(x), vector).tanh()))
    expected, found = (torch.autograd.grad(m(x).square().sum(), vector) for m in models)
    assert_close(found, expected, 1e-3)
    assert "gradient" in eager_notes(models[1])


@torch.no_grad()
def test_a_model_may_take_a_gradient_inside_its_call():
    def forward(m, x):
        y = m.a(x)
        with torch.enable_grad():
            y.requires_grad_()
            return torch.autograd.grad(m.b(y).square().sum(), y)[0]

    (plain, fast), x = net_pair(forward), torch.randn(3, 32)
    assert_close(fast(x), plain(x), 1e-3)


def test_without_a_trained_tensor_the_output_has_no_gradient():
    (_, fast), x = (
        net_pair(lambda m, x: m.b(m.a(x)).topk(32)[0] * m.gain, gain=torch.ones(32)),
        torch.randn(3, 32),
    )
    assert_same_bits(torch.from_numpy(fast(x).numpy()), fast(x))
