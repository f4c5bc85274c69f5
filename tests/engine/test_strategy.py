"""`compile` steps aside where it cannot win, and decides so before its first result."""

import copy
import pickle

import pytest
import torch
from compiled_models import Block, net_pair, pair
from tiny_models import tiny
from torch import nn

import graph_quant as gq
from graph_quant.engine.recorder import Recorder
from graph_quant.engine.recording import Recording
from helpers import Net, assert_close, assert_same_bits, calls_of, eager_notes, mlp, ops_run_by

pytestmark = pytest.mark.real_costs


@pytest.mark.parametrize("make", [lambda: nn.Sequential(Block(), Block()).eval(), mlp])
@torch.no_grad()
def test_a_small_call_has_the_uncompiled_bits_from_the_first_and_is_then_not_recorded(make):
    (plain, fast), x = pair(make()), torch.randn(3, 32)
    assert_same_bits(fast(x), plain(x))
    with calls_of(Recorder, "call") as recorded:
        assert_same_bits(fast(x), plain(x))
    assert not recorded.called
    assert "cost more to record than fusing saves; gq.quantize would be" in eager_notes(fast)


@torch.no_grad()
def test_a_large_call_is_fused_and_no_input_ever_changes_its_bits():
    plain, fast = pair()
    small, large = torch.randn(3, 32), torch.randn(20_000, 32)
    first = fast(large), fast(small)
    for _ in range(3):
        assert_same_bits((fast(large), fast(small)), first)
    assert_same_bits(pickle.loads(pickle.dumps(fast))(large), first[0])
    assert "graph_quant::run" in ops_run_by(lambda: fast(large))
    assert_close(first[0], plain(large), 1e-3)


@torch.no_grad()
def test_a_loop_of_short_recordings_after_a_long_one_is_hardly_recorded():
    def forward(m, x):
        y = m.a(x).sigmoid().mul(x).tanh()[0]
        for _ in range(200):
            y = m.b(y) + float(y[0] > 0)
        return y

    (plain, fast), x = net_pair(forward), torch.randn(60_000, 32)
    first = fast(x)
    with calls_of(Recording, "finish") as finished:
        assert_same_bits(fast(x), first)
    assert 1 < finished.call_count < 15
    assert_close(first, plain(x), 0.05)


def test_an_uncompiled_call_gives_gradients_only_where_they_are_wanted():
    model = nn.Sequential(Block(), Block(), nn.LayerNorm(32)).eval()
    (plain, fast), x = pair(model), torch.randn(3, 32)
    assert [fast(x).requires_grad for _ in range(3)] == [False] * 3
    x.requires_grad_()
    assert_same_bits(*(torch.autograd.grad(m(x).square().sum(), x) for m in (fast, plain)))


def test_a_deep_model_of_torchs_layers_is_fused_and_replayed():
    (plain, fast), x = (
        pair(nn.Sequential(*(mlp(32, 32, 32) for _ in range(5))).eval()),
        torch.randn(3, 32),
    )
    first = fast(x)
    fast(x)
    with calls_of(Recorder, "call") as recorded:
        assert_same_bits(fast(x), first)
    assert not recorded.called
    assert_close(first, plain(x), 1e-2)


def test_a_librarys_model_replays_inside_the_users_wrapper():
    def forward(m, ids):
        m.count += 1
        return m.norm(m.head(m.bert(ids).last_hidden_state.mean(1)))

    model, inputs = tiny("bert")
    wrapper = Net(forward, bert=model.bert, head=nn.Linear(64, 8), norm=nn.LayerNorm(8), count=0)
    (plain, fast), ids = pair(wrapper), inputs(1, 7)["input_ids"]
    first = fast(ids)
    fast(ids)
    with calls_of(Recorder, "call") as recorded:
        assert_same_bits(fast(ids), first)
    assert (recorded.called, fast.count, first.requires_grad) == (False, 3, False)
    assert_close(first, plain(ids), 0.01)


@pytest.mark.parametrize("setting", [{"skip_padding": True}, {"attention": "int8"}])
def test_a_setting_that_is_part_of_the_result_is_never_dropped(setting):
    fast = gq.compile(copy.deepcopy(pair()[0]), gq.Config(**setting))
    x = torch.randn(3, 32)
    for _ in range(2):
        assert "graph_quant::run" in ops_run_by(lambda: fast(x))
