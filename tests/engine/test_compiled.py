import contextvars
import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from compiled_models import Block, net_pair, pair
from tiny_models import tiny
from torch import nn

import graph_quant as gq
from graph_quant.engine import plans
from helpers import (
    assert_close,
    assert_same_bits,
    calls_of,
    eager_notes,
    mlp,
    ops_run_by,
    reloaded,
    run_python,
)


def test_it_is_the_same_object_and_runs_as_one_op():
    plain, x = gq.quantize_dynamic(nn.Sequential(Block(), Block())), torch.randn(3, 32)
    expected, keys, signature = plain(x), [*plain.state_dict()], inspect.signature(plain.forward)
    assert gq.compile(plain) is plain
    assert_close(plain(x), expected, 1e-3)
    assert ([*plain.state_dict()], inspect.signature(plain.forward)) == (keys, signature)
    assert [name for name in ops_run_by(lambda: plain(x)) if "graph_quant" in name] == [
        "graph_quant::run"
    ]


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


def test_many_threads_may_make_the_first_call():
    (plain, fast), inputs = pair(), [torch.randn(n, 32) for n in range(2, 30)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(fast, inputs)), [*map(plain, inputs)], 2e-3)


@pytest.mark.parametrize("make", [mlp, lambda: gq.quantize(mlp(), torch.ones(1, 32)), lambda: None])
def test_other_models_are_refused_with_the_way_out(make):
    with pytest.raises(gq.GraphQuantError, match=r"quantize_dynamic|fused already"):
        gq.compile(make())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "mpnet", "vit", "distilbert"])
def test_encoders_are_fused_and_give_their_hidden_states(name):
    model, inputs = tiny(name)
    plain, fast = pair(model)
    for settings in ({}, {"output_hidden_states": True}):
        batch = inputs(3, 9) | settings
        assert_close(fast(**batch), plain(**batch), 0.01)
    assert not any(x in eager_notes(fast) for x in ("attention", "softmax", "whole graph"))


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


@pytest.mark.parametrize("name", ["bert", "llama", "t5"])
@torch.no_grad()
def test_other_sizes_need_no_new_plan(name):
    model, inputs = tiny(name)
    plain, fast = pair(model)
    # Its batch is as large as its number of heads, and as its length.
    for shape in [(4, 4), (1, 4)] * 2:
        fast(**inputs(*shape))
    with calls_of(plans, "fuse") as fuse:
        for shape in [(2, 9), (5, 16), (1, 7), (3, 64)]:
            given = inputs(*shape)
            assert_close(fast(**given).logits, plain(**given).logits, 0.02)
    assert fuse.call_count == 0


@torch.no_grad()
def test_no_fusion_rests_on_sizes_that_were_equal_by_chance():
    def forward(m, x, other):
        y = m.a(x) + other
        return m.b(y.expand(5, -1, -1) if len(y) == 1 else y.expand(len(y), -1, -1))

    plain, fast = net_pair(forward)
    for shapes in [(5, 3, 5, 3), (5, 3, 1, 3), (5, 3, 5, 1), (1, 3, 1, 3), (1, 1, 5, 3)]:
        x, other = torch.randn(*shapes[:2], 32), torch.randn(*shapes[2:], 32)
        assert_close(fast(x, other), plain(x, other), 1e-3)
    assert "a fault" not in eager_notes(fast)


@torch.no_grad()
def test_layers_are_merged_only_while_their_rotations_are_equal():
    (plain, fast), x = net_pair(lambda m, x: m.a(x) - 2 * m.b(x)), torch.randn(3, 32)
    fast(x)
    for model in (plain, fast):
        model.b.matrix.rotation[:7].neg_()
    assert_close(fast(x), plain(x), 1e-3)


def test_it_is_fused_with_a_default_device():
    (plain, fast), x = pair(), torch.randn(3, 32)
    with torch.device("cpu"):
        assert_close(fast(x), plain(x), 1e-3)
        assert "graph_quant::run" in ops_run_by(lambda: fast(x))


def test_it_runs_eagerly_where_compiling_is_turned_off(monkeypatch):
    (plain, fast), x = pair(), torch.randn(3, 32)
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    assert_same_bits(fast(x), plain(x))
    assert "graph_quant::run" not in ops_run_by(lambda: fast(x))


@pytest.mark.slow
def test_compiling_imports_neither_dynamo_nor_sympy():
    run_python(
        "import sys, torch, graph_quant as gq\n"
        "model = torch.nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)\n"
        "q = gq.compile(gq.quantize_dynamic(model.eval(), gq.Config()))\n"
        "before = set(sys.modules)\n"
        "q(torch.randn(2, 3, 32))\n"
        "assert not {'torch._dynamo', 'sympy'} & (set(sys.modules) - before)"
    )


@torch.no_grad()
def test_a_model_that_never_repeats_itself_stops_fusing(monkeypatch):
    def forward(m, x):
        m.gain += 0.001
        return m.b(m.a(x) * m.gain)

    monkeypatch.setattr(plans, "_FREE_CALLS", 0)
    (plain, fast), x = net_pair(forward, gain=1.0), torch.randn(3, 32)
    with calls_of(plans, "fuse") as fuse:
        for _ in range(100):
            assert_close(fast(x), plain(x), 1e-3)
    assert fuse.call_count < 20
    assert "keeps calling other ops" in eager_notes(fast)
