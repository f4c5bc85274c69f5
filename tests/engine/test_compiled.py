import contextvars
import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny_models import tiny
from torch import nn

import graph_quant as gq
from helpers import (
    Net,
    assert_close,
    assert_same_bits,
    eager_notes,
    graph_count,
    mlp,
    ops_run_by,
    reloaded,
)

SHIFTS = {}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gain = nn.LayerNorm(32), 1.0
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x)))) * self.gain


def pair(model=None):
    plain = gq.quantize_dynamic(model or nn.Sequential(Block(), Block()))
    return plain, gq.compile(copy.deepcopy(plain))


def test_it_is_the_same_object_and_runs_as_one_op(caplog):
    plain, x = gq.quantize_dynamic(nn.Sequential(Block(), Block())), torch.randn(3, 32)
    expected, keys, signature = plain(x), [*plain.state_dict()], inspect.signature(plain.forward)
    assert gq.compile(plain) is plain
    assert_close(plain(x), expected, 1e-3)
    assert "is compiling" in caplog.text
    assert ([*plain.state_dict()], inspect.signature(plain.forward)) == (keys, signature)
    assert [name for name in ops_run_by(lambda: plain(x)) if "graph_quant" in name] == [
        "graph_quant::run"
    ]


def test_new_sizes_do_not_recompile():
    (plain, fast), before = pair(), graph_count()
    for rows in (5, 9, 32, 1, 100, 1, 7):
        x = torch.randn(rows, 32)
        assert_close(fast(x), plain(x), 1e-3)
    assert graph_count() - before == 2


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
    assert "the graph breaks at" in eager_notes(fast)


def test_a_write_is_seen_by_the_reads_after_it_alone():
    def forward(m, x):
        y = m.norm(x)
        first = m.a(y)
        y[:, :8].mul_(-3)
        x.add_(1)
        return first, m.b(y), y

    plain, fast = pair(
        Net(forward, norm=nn.LayerNorm(32), a=nn.Linear(32, 32), b=nn.Linear(32, 32))
    )
    x, other = torch.randn(3, 32).expand(2, 3, 32).clone()
    assert_close((*fast(x), x), (*plain(other), other), 1e-3)
    assert "mul_" in eager_notes(fast)


def test_it_copies_pickles_and_saves(tmp_path):
    (plain, fast), x = pair(), torch.randn(3, 32)
    expected = fast(x)
    for duplicate in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert_same_bits(duplicate(x), expected)
        duplicate[0].norm.bias.data += 1
    assert_same_bits(fast(x), expected)
    gq.save(fast, tmp_path / "model.safetensors")
    loaded = gq.load(tmp_path / "model.safetensors", model=nn.Sequential(Block(), Block()))
    for form in (
        loaded,
        reloaded(fast),
        reloaded(fast, portable=True),
        torch.export.export(fast, (x,)).module(),
    ):
        assert_close(form(x), plain(x))


def test_gradients_and_autocast_run_eagerly_and_say_so():
    plain, fast = pair()
    x = torch.randn(3, 32, requires_grad=True)
    assert_same_bits(*(torch.autograd.grad(m(x).sum(), x) for m in (fast, plain)))
    with torch.no_grad(), torch.autocast("cpu"):
        assert_same_bits(fast(x), plain(x))
    assert all(word in eager_notes(fast) for word in ("gradient", "autocast"))


def test_it_runs_eagerly_where_dynamo_is_turned_off():
    (plain, fast), x = pair(), torch.randn(3, 32)
    with torch._dynamo.config.patch(disable=True):
        assert_same_bits(fast(x), plain(x))


def test_many_threads_may_make_the_first_call():
    (plain, fast), inputs = pair(), [torch.randn(n, 32) for n in range(2, 30)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(fast, inputs)), [*map(plain, inputs)], 2e-3)
    assert not torch._dynamo.config.install_free_tensors


def test_a_deleted_model_frees_its_weights():
    fast = pair()[1]
    fast(torch.randn(3, 32))
    codes = weakref.ref(fast[0].up.matrix.codes.untyped_storage())
    del fast
    for _ in range(3):
        gc.collect()
    assert codes() is None


@pytest.mark.parametrize("make", [mlp, lambda: gq.quantize(mlp(), torch.ones(1, 32)), lambda: None])
def test_other_models_are_refused_with_the_way_out(make):
    with pytest.raises(gq.GraphQuantError, match=r"quantize_dynamic|fused already"):
        gq.compile(make())


@pytest.mark.parametrize("as_constants", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_the_back_end_refuses_a_float_model(as_constants, grad):
    torch._dynamo.reset()
    fast = torch.compile(mlp(), backend="graph_quant")
    settings = torch._dynamo.config.patch(install_free_tensors=as_constants, suppress_errors=True)
    refusal = pytest.raises(gq.GraphQuantError, match=r"gq\.quantize_dynamic\(model\)")
    with settings, torch.set_grad_enabled(grad), refusal:
        fast(torch.randn(3, 32))


def test_the_back_end_follows_a_quantized_models_weights():
    x, config = torch.randn(3, 32), gq.Config("uint4", skip=["up"])
    plain, other = (gq.quantize_dynamic(Block().eval(), config) for _ in range(2))
    fast = torch.compile(plain, backend="graph_quant", options={"config": config})
    with torch.no_grad():
        assert_close(fast(x), plain(x), 1e-3)
        assert_same_bits(torch.compile(plain.up, backend="graph_quant")(x), plain.up(x))
        plain.up.weight.data.neg_()
        assert_close(fast(x), plain(x), 1e-3)
    with torch.inference_mode():
        plain.load_state_dict(other.state_dict())
        assert_close(fast(x), other(x), 1e-3)


def test_the_back_end_gives_an_adapter_its_gradient():
    q, x = gq.quantize_dynamic(mlp()), torch.randn(3, 32)
    q.insert(0, adapter := nn.Linear(32, 32))
    models = (torch.compile(q, backend="graph_quant"), q)
    found, expected = (torch.autograd.grad(m(x).square().sum(), adapter.weight) for m in models)
    assert_close(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "mpnet", "vit", "distilbert"])
def test_encoders_are_fused_and_give_their_hidden_states(name):
    model, inputs = tiny(name)
    plain, fast = pair(model)
    for settings in ({}, {"output_hidden_states": True}):
        batch = inputs(3, 9) | settings
        assert_close(fast(**batch), plain(**batch), 0.01)
    assert not any(x in eager_notes(fast) for x in ("attention", "softmax", "whole graph"))


def test_blocks_that_break_the_graph_each_keep_their_own_weights():
    class Branching(Block):
        def forward(self, x):
            return super().forward(x) if x.abs().sum() > 0 else x

    (plain, fast), x = pair(nn.Sequential(*(Branching() for _ in range(3)))), torch.randn(3, 32)
    assert_close(fast(x), plain(x), 1e-3)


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


def test_a_bad_input_gives_the_layers_error_and_the_model_goes_on():
    (plain, fast), x = pair(), torch.randn(3, 32)
    with pytest.raises(RuntimeError, match="32"):
        fast(torch.randn(3, 31))
    assert_close(fast(x), plain(x), 1e-3)
    assert "graph_quant::run" in ops_run_by(lambda: fast(x))


def test_a_call_leaves_nothing_in_the_threads_context():
    q, x = pair()[1], torch.randn(3, 32)
    q(x)
    before = len(contextvars.copy_context())
    for _ in range(5):
        q(x)
    assert len(contextvars.copy_context()) == before
