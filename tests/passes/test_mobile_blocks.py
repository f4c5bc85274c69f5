"""The parts of a mobile CNN become one run, and give what torch's own ops do."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graph_quant as gq
from helpers import Net, assert_close, assert_same_bits, count, eager_notes, ops, reloaded

UNFUSED = gq.Config(fuse=False, probe=False)
FUSED = gq.Config(probe=False)


def normed(convolution):
    norm = nn.BatchNorm2d(convolution.out_channels)
    norm.running_mean.normal_(0, 0.2), norm.running_var.uniform_(0.1, 0.5)
    return nn.Sequential(convolution, norm)


def forward(m, x):
    x = F.max_pool2d(F.hardswish(m.stem(x), inplace=True), 3, 2, 1)
    y = F.relu6(m.depthwise(F.pad(F.leaky_relu(m.expand(x), 0.1), (1, 3, 2, 2))))
    gate = m.excite(m.squeeze(y.mean((2, 3), keepdim=True)).relu())
    y = m.grouped(m.project(y * F.hardsigmoid(gate))) + x
    return m.head(F.adaptive_avg_pool2d(F.avg_pool2d(y, 2, ceil_mode=True), 1).flatten(1))


def network():
    return Net(
        forward,
        stem=normed(nn.Conv2d(3, 16, 3, 2, 1)),
        expand=normed(nn.Conv2d(16, 40, 1)),
        depthwise=normed(nn.Conv2d(40, 40, 5, groups=40)),
        squeeze=nn.Conv2d(40, 16, 1),
        excite=nn.Conv2d(16, 40, 1),
        project=normed(nn.Conv2d(40, 16, 1)),
        grouped=nn.Conv2d(16, 16, 3, padding="same", groups=4),
        head=nn.Linear(16, 32),
    )


@pytest.mark.slow
@torch.no_grad()
def test_a_graph_is_one_run_in_every_form(tmp_path):
    model, x, other = network(), torch.randn(2, 3, 36, 36), torch.randn(3, 3, 30, 44)
    q = gq.quantize(model, x, config=FUSED)
    assert (count(q, ops.float_convolution), count(q, ops.pool)) == (3, 4)
    assert str(gq.to_torchscript(q).inlined_graph).count("graph_quant::") == 2
    assert_close(q(other), gq.quantize(model, x, config=UNFUSED)(other), 3e-3)
    assert_same_bits(reloaded(q)(other), q(other))
    assert_close(reloaded(q, portable=True)(other), model(other), 0.02)


@torch.no_grad()
def test_a_compiled_model_leaves_nothing_outside():
    plain, x = gq.quantize_dynamic(network(), FUSED), torch.randn(2, 3, 36, 36)
    fast = gq.compile(copy.deepcopy(plain), gq.Config(attention="int8"))
    for given in (x, x[:1, :, 3:], x.contiguous(memory_format=torch.channels_last)):
        assert_close(fast(given), plain(given), 3e-3)
    assert not eager_notes(fast)


@pytest.mark.slow
@torch.no_grad()
def test_layers_that_a_state_has_in_float_run_natively_and_can_be_quantized_again():
    model, x = network(), torch.randn(2, 3, 36, 36)
    q = gq.quantize(model, x, config=FUSED)
    state, expected = copy.deepcopy(q.state_dict()), q(x)
    q.load_state_dict(model.state_dict())
    assert_close(q(x), model(x), 1e-5)
    q.load_state_dict(state)
    assert_same_bits(q(x), expected)
    assert str(gq.to_torchscript(q).inlined_graph).count("graph_quant::") == 2


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@torch.no_grad()
def test_a_result_lies_as_torchs_does(layout):
    layers = nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 3, groups=32), nn.MaxPool2d(2)
    model, x = nn.Sequential(*layers).eval(), torch.randn(2, 32, 9, 9).to(memory_format=layout)
    for fast in (gq.quantize(model, x), gq.compile(gq.quantize_dynamic(model, FUSED))):
        assert fast(x).stride() == model(x).stride()
        assert_close(fast(x), model(x))


def test_a_gradient_through_a_fused_float_layer_is_refused_and_not_lost():
    model = Net(
        lambda m, x: m.linear(x.detach()) + m.depthwise(x),
        linear=nn.Linear(8, 8),
        depthwise=nn.Conv1d(4, 4, 1, groups=4),
    )
    x = torch.randn(2, 4, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="gradient"):
        gq.quantize(model, x.detach())(x).sum().backward()


def test_a_3d_patch_embedding_is_quantized_in_the_drop_in():
    model = nn.Sequential(nn.Conv3d(3, 32, (2, 4, 4), (2, 4, 4)), nn.Conv3d(32, 8, 3, padding=1))
    q, x = gq.quantize_dynamic(model.eval(), gq.Config()), torch.randn(2, 3, 4, 8, 12)
    assert [layer.name for layer in gq.summary(q).quantized] == ["0"]
    with torch.no_grad():
        assert_close(q(x), model(x))
        assert_close(q[0].weight + 0, model[0].weight)
