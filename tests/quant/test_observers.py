import copy
import io
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import graph_quant as gq
from graph_quant._support.compat import torch_script
from graph_quant.observers import (
    MinMaxDynamicQuantObserver,
    MinMaxObserver,
    MovingAverageMinMaxObserver,
)
from helpers import Net, assert_close, assert_same_bits, count, mlp, ops, reloaded

MAKERS = [
    MinMaxObserver,
    MovingAverageMinMaxObserver,
    MinMaxDynamicQuantObserver,
    lambda: MinMaxObserver(torch.int8, symmetric=True, num_channels=3, ch_axis=-1),
    lambda: MovingAverageMinMaxObserver(0.5, num_channels=3, ch_axis=1),
]
batches = st.lists(st.lists(st.floats(-1e6, 1e6, width=32), max_size=6), min_size=1, max_size=4)


@pytest.mark.parametrize("make", MAKERS)
def test_buffers_are_updated_in_place(make):
    observer = make()
    low, high = observer.min_val, observer.max_val
    observer(torch.zeros(0, 3))
    assert (low == math.inf).all()
    assert (high == -math.inf).all()
    with pytest.warns(UserWarning, match="no data"):
        scale, zero_point = observer.calculate_qparams()
    assert (scale.tolist(), zero_point.tolist()) == ([1] * low.numel(), [0] * low.numel())
    x = torch.randn(5, 3, requires_grad=True)
    assert observer(x) is x
    assert observer.min_val is low
    assert not low.requires_grad
    assert_same_bits((low, high), tuple(x.detach().aminmax(dim=0 if low.dim() else None)))


@given(batches.filter(any))
def test_qparams_come_from_the_one_definition(path, values):
    plain, dynamic = MinMaxObserver(torch.int8, reduce_range=True), MinMaxDynamicQuantObserver()
    for batch in values:
        dynamic(plain(torch.tensor(batch)))
    everything = torch.cat([torch.tensor(batch) for batch in values])
    expected = gq.choose_qparams(everything, dtype=torch.int8, reduce_range=True)
    assert_same_bits(plain.calculate_qparams(), expected)
    found = tuple(x.item() for x in dynamic.calculate_qparams())
    assert found == ops.choose_qparams_per_tensor(everything)


def test_the_moving_average_starts_from_its_first_batch():
    observer = MovingAverageMinMaxObserver(0.25)
    observer(torch.tensor([-4.0, 8.0]))
    observer(torch.tensor([0.0, 16.0]))
    assert (observer.min_val.item(), observer.max_val.item()) == (-3, 10)


@pytest.mark.parametrize("used", [False, True])
@pytest.mark.parametrize("make", MAKERS)
def test_observers_survive_copies(make, used):
    observer, restored, buffer = make(), make(), io.BytesIO()
    if used:
        observer(torch.randn(4, 3) * 9)
    restored.load_state_dict(observer.state_dict())
    torch_script.jit_save(torch_script.jit_script(copy.deepcopy(observer)), buffer)
    buffer.seek(0)
    copies, x = (
        [restored, copy.deepcopy(observer), torch_script.jit_load(buffer)],
        torch.randn(4, 3),
    )
    for one in (observer, *copies):
        one(x)
    for one in copies:
        assert_same_bits(one.calculate_qparams(), observer.calculate_qparams())


def test_a_wrong_channel_count_is_refused():
    with pytest.raises(gq.GraphQuantError, match="3 channels"):
        MinMaxObserver(num_channels=3)(torch.ones(6, 2))


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("observer", [*MAKERS[:3], MinMaxObserver(reduce_range=True)])
def test_calibrate(observer, fuse, capsys):
    model, data = mlp(), [(torch.randn(64, 32),) for _ in range(3)]
    q = gq.calibrate(model, iter(data), observer=observer, config=gq.Config(fuse=fuse))
    assert "calibrating" in capsys.readouterr().err
    assert count(q, ops.choose_qparams) == count(q, ops.dynamic_linear) == 0
    assert count(q, ops.static_linear if fuse else ops.linear) == 2
    assert not list(q.children())
    x = data[0][0][:7]
    assert_close(q(x), model(x), 0.05)
    assert_same_bits(reloaded(q)(x), q(x))
    # The range is fixed, so a far larger input is clipped.
    assert q(x * 100).norm() < model(x * 100).norm() / 10


def test_calibration_uses_every_batch():
    model = Net(lambda m, x: m.fc(x), fc=nn.Linear(2, 2))
    q = gq.calibrate(model, [torch.tensor([[-1.0, 0]]), torch.tensor([[0, 254.0]] * 3)])
    assert (q.fc_input_scale.item(), q.fc_input_zero_point.item()) == (1, 1)


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ([], {}, "no batches"),
        (torch.ones(2, 32), {}, "iterable of batches"),
        ([torch.ones(0, 32)], {}, "no batch reached"),
        ([torch.ones(2, 32), torch.full((2, 32), math.nan)], {}, "NaN"),
        ([torch.ones(2, 32)], {"observer": MinMaxObserver(torch.int8)}, "uint8"),
    ],
)
def test_calibration_refusals(data, options, cause):
    with pytest.raises(gq.GraphQuantError, match=cause):
        gq.calibrate(mlp(), data, **options)
