"""Each fusion has a graph that it takes and graphs that it must leave alone."""

import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graph_quant as gq
from graph_quant.capture import capture
from graph_quant.graph.module import with_own_state
from graph_quant.graph.nodes import arguments, is_op
from graph_quant.passes.insert_choose_qparams import insert_choose_qparams
from graph_quant.passes.pipeline import finish, prepare
from graph_quant.quantized_graph.module import finished
from helpers import Net, assert_close, count, ops, reloaded

aten = torch.ops.aten


def fused(function, shape=(2, 7, 64), **settings):
    """The fused graph, checked at another size against the unfused one and the float model."""
    layers = {name: nn.Linear(64, 64, bias=name != "b") for name in "abc"}
    norm = nn.LayerNorm(64)
    nn.init.normal_(norm.weight, 1, 0.2), nn.init.normal_(norm.bias)
    model = Net(function, norm=norm, gain=torch.rand(64) + 1, narrow=nn.Linear(64, 16), **layers)
    # Capture takes most of the time, so both forms come from one float graph.
    config = gq.Config(**settings)
    graph = insert_choose_qparams(
        prepare(capture(model, (torch.randn(shape),), {}), config), config
    )
    q, explicit = (
        finished(finish(with_own_state(graph), dataclasses.replace(config, fuse=fuse)))
        for fuse in (True, False)
    )
    x = torch.randn(3, 9, 64)
    assert_close(q(x.clone()), explicit(x.clone()), 1e-3)
    assert_close(reloaded(q)(x.clone()), model(x.clone()))
    assert_close(reloaded(q, portable=True)(x.clone()), model(x.clone()))
    return q


def stages(q):
    """Each linear's activation, with "+" if it adds a residual."""
    given = [arguments(node) for node in q.graph.nodes if is_op(node)]
    linears = [x for x in given if "activation" in x and "weight" in x]
    return [x["activation"] + "+" * bool(x.get("residual")) for x in linears]


def tanh_gelu(x, cubic=0.044715):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * torch.pow(x, 3.0))))


def also_returned(y, function):
    return function(y), y


def normed_convolution(m, x):
    y = F.conv1d(x.mT, m.a.weight[..., None])
    return F.batch_norm(y, m.a.bias.detach(), m.gain.detach(), eps=0.5).relu()


def residual_then_write(m, x):
    y = m.a(x)
    x.mul_(2)
    return y + x


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: m.a(x).relu(), ["relu"]),
        (lambda m, x: m.a(x).relu_().add_(x), ["relu+"]),
        (lambda m, x: F.gelu(m.a(x)), ["gelu"]),
        (lambda m, x: F.gelu(m.a(x), approximate="tanh"), ["gelu_tanh"]),
        (lambda m, x: tanh_gelu(m.a(x)), ["gelu_tanh"]),
        (lambda m, x: (y := m.a(x)) * 0.5 * (1 + torch.erf(y / math.sqrt(2))), ["gelu"]),
        (lambda m, x: (y := m.a(x)) * y.sigmoid(), ["silu"]),
        (lambda m, x: x + F.dropout(m.a(x), 0.5, False), ["none+"]),
        (lambda m, x: m.b(x) * F.silu(m.a(x)), ["silu_gate"]),
        (lambda m, x: F.gelu(m.a(x)) * m.b(x) + x, ["gelu_gate+"]),
        # Misses
        (lambda m, x: tanh_gelu(m.a(x), 0.05), ["none"]),
        (lambda m, x: also_returned(m.a(x), F.gelu), ["none"]),
        (lambda m, x: torch.add(x, m.a(x), alpha=2), ["none"]),
        (lambda m, x: m.a(x) + x[:, :1], ["none"]),
        (lambda m, x: m.a(x) + x.double(), ["none"]),
        (lambda m, x: (m.a(x) + x).relu(), ["relu_last+"]),
        (lambda m, x: F.silu(m.a(x)) * m.b(x + 1), ["silu", "none"]),
        (lambda m, x: also_returned(m.b(x), lambda up: F.silu(m.a(x)) * up), ["none", "silu"]),
        (residual_then_write, ["none+"]),
        (normed_convolution, ["relu"]),
    ],
)
def test_output_stage(function, expected):
    assert stages(fused(function)) == expected


@pytest.mark.parametrize(
    ("function", "products"),
    [
        (lambda m, x: (m.a(x), m.b(x), m.narrow(x)), 1),
        (lambda m, x: m.a(x).view(-1) * m.b(x).view(-1), 1),
        (lambda m, x: (m.a(y := m.b(x) * m.a(x)) * 2, m.b(y)), 2),
        (lambda m, x: (m.a(x), m.b(x + 1)), 2),
        (lambda m, x: (m.a(x), m.b(x), m.a(x + 1)), 2),
    ],
)
def test_merge_linears(function, products):
    q = fused(function)
    assert len(stages(q)) == products
    outputs = q(torch.randn(2, 3, 64))
    assert all(y.is_contiguous() for y in (outputs if isinstance(outputs, tuple) else [outputs]))


def rms_norm(m, x, axis=-1, eps=1e-6):
    return m.gain * (x * torch.rsqrt(x.pow(2).mean(axis, keepdim=True) + eps))


@pytest.mark.parametrize(
    ("function", "hits"),
    [
        (lambda m, x: m.a(m.norm(x)), 1),
        (lambda m, x: m.a(y := m.norm(x)) + y, 1),
        (lambda m, x: m.a(rms_norm(m, x)), 1),
        (lambda m, x: m.a(F.rms_norm(x, [64])), 1),
        (lambda m, x: m.a(F.layer_norm(x, [64], eps=0.5)), 1),
        (lambda m, x: m.a(rms_norm(m, x, eps=0.5)), 1),
        (lambda m, x: m.a(rms_norm(m, x, axis=1)), 0),
        (lambda m, x: m.a(m.norm(x).mul_(3)), 0),
        (lambda m, x: m.norm(m.a(x)), 0),
    ],
)
def test_fuse_norm(function, hits):
    assert count(fused(function), ops.norm_quantize) == hits


@pytest.mark.parametrize(
    ("function", "hits"),
    [
        (lambda m, x: m.b(F.gelu(m.a(m.norm(x)))), 1),
        (lambda m, x: also_returned(F.gelu(m.a(m.norm(x))), m.b), 0),
    ],
)
def test_a_linear_quantizes_for_the_next(function, hits):
    assert count(fused(function, activations="group"), ops.linear_quantize) == hits


def heads(y):
    return y.view(*y.shape[:2], -1, 16).transpose(1, 2)


def attend(m, x, key=None, **options):
    k = heads(m.b(x)) if key is None else key
    y = F.scaled_dot_product_attention(
        heads(m.a(x)), k, heads(m.c(x)) if key is None else key * 2, **options
    )
    return y.transpose(1, 2).reshape(x.shape)


def repeated(y):
    return y[:, :, None].expand(-1, -1, 4, -1, -1).reshape(y.shape[0], 4, -1, 16)


@pytest.mark.parametrize(
    ("function", "hits"),
    [
        (attend, 1),
        (lambda m, x: attend(m, x, is_causal=True, scale=0.1), 1),
        (lambda m, x: attend(m, x, attn_mask=x[:, None, None, :, 0] > -1), 1),
        (lambda m, x: attend(m, x, heads(m.narrow(x)), enable_gqa=True), 1),
        (
            lambda m, x: F.scaled_dot_product_attention(
                heads(m.a(x)), k := repeated(heads(m.narrow(x))), k
            ),
            1,
        ),
        (lambda m, x: attend(m, x, attn_mask=x[:, None, :, :1]), 0),
        (lambda m, x: F.scaled_dot_product_attention(m.a(x), m.b(x), m.c(x)), 0),
    ],
)
def test_fuse_attention(function, hits):
    assert count(fused(function), ops.attention) == hits


def test_attention_with_a_soft_cap():
    def capped(m, x):
        q, k, v = map(heads, (m.a(x), m.b(x), m.c(x)))
        return (torch.tanh(q @ k.transpose(2, 3) / 1.5) * 1.5).softmax(-1) @ v + 0.01

    assert count(fused(capped), ops.attention) == 1


@pytest.mark.parametrize(("factor", "products"), [(0.25, 0), (0.3, 1), (-0.5, 1)])
def test_an_exact_factor_of_the_queries_joins_the_scale(factor, products):
    def scaled(m, x):
        parts = map(heads, (m.a(x) * factor, m.b(x), m.c(x)))
        return F.scaled_dot_product_attention(*parts, scale=2.0)

    assert count(fused(scaled), aten.mul) == products


def mask(x):
    return torch.arange(x.shape[1])[:, None] * 0.1


@pytest.mark.parametrize(
    ("function", "op", "left"),
    [
        (lambda m, x: m.a(x + mask(x)) * mask(x), aten.mul, 2),
        (lambda m, x: m.a(x + mask(x).add_(1)) * mask(x), aten.mul, 2),
        (lambda m, x: m.a(x) * torch.arange(64).sin(), aten.sin, 0),
        (lambda m, x: m.a(x) + torch.rand(64).sin() * 1e-6, aten.sin, 1),
        (
            lambda m, x: m.a(x.float().view(x.shape).transpose(0, 1).transpose(1, 0)),
            aten.transpose,
            0,
        ),
        (lambda m, x: m.a(x.transpose(0, 1)), aten.transpose, 1),
        (lambda m, x: m.a(x.float()), aten.to, 0),
        (lambda m, x: m.a(x.half().float()), aten.to, 2),
        (lambda m, x: m.a((x + 0).mul_(2)) + x, aten.add, 0),
    ],
)
def test_simplify_and_fold(function, op, left):
    assert count(fused(function), op) == left
