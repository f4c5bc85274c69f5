"""Spellings from current models that the fusions take, and near misses that they must not."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graph_quant as gq
from helpers import Net, assert_close, count, ops, reloaded

aten = torch.ops.aten


def attend(m, x, weights_of, value_size=16):
    q, k, v = (y.unflatten(2, (2, 16)).transpose(1, 2) for y in m.wide(x).split(32, -1)[:3])
    heads = weights_of(m, q @ k.transpose(2, 3) / 2) @ v[..., :value_size]
    return m.out(heads.repeat(1, 1, 1, 16 // value_size).transpose(1, 2).flatten(2))


def with_sinks(m, scores, kept=slice(-1)):
    joined = torch.cat([scores, m.gain[:2].view(1, 2, 1, 1).expand(*scores.shape[:3], 1)], -1)
    return (joined - joined.max(-1, keepdim=True).values).softmax(-1)[..., kept]


def turned(x):
    return torch.cat([-x[..., 8:], x[..., :8]], -1)


def rope_after_positions(m, x):
    heads, angles = m.out(x).unflatten(2, (2, 16)), x[:, :, None, :16]
    return m.out((heads * angles.cos() + turned(heads) * angles.sin()).flatten(2))


def gated(m, x, combine):
    return combine(*m.wide(x).chunk(2, -1))


def rms(x):
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-3).pow(-0.5)


# Each with an op, and how many of those must be left.
CASES = {
    "cap": (
        lambda m, x: attend(m, x, lambda m, s: (torch.tanh(s / 0.5) * 0.5).softmax(-1)),
        aten.softmax,
        0,
    ),
    "a bias under the cap": (
        lambda m, x: attend(m, x, lambda m, s: torch.tanh(s + x[:, None, :, :1]).softmax(-1)),
        aten.softmax,
        1,
    ),
    "sinks": (lambda m, x: attend(m, x, with_sinks), aten.softmax, 0),
    "another column dropped": (
        lambda m, x: attend(m, x, lambda m, s: with_sinks(m, s, slice(1, None))),
        aten.softmax,
        1,
    ),
    "narrow values": (lambda m, x: attend(m, x, lambda m, s: s.softmax(-1), 8), ops.attention, 1),
    "rope": (rope_after_positions, ops.rope, 1),
    "packed gate": (lambda m, x: gated(m, x, lambda a, b: b * F.gelu(a)), aten.chunk, 0),
    "gate second": (lambda m, x: gated(m, x, lambda a, b: a * F.gelu(b)), aten.chunk, 1),
    "gate read twice": (lambda m, x: gated(m, x, lambda a, b: F.silu(a) * b + a), aten.chunk, 1),
    "quick GELU": (lambda m, x: (y := m.out(x)) * torch.sigmoid(1.702 * y), aten.mul, 0),
    "pow": (lambda m, x: m.out(rms(x) * (1 + m.gain)), aten.mul, 0),
    "no gain": (lambda m, x: rms(m.out(x)), ops.norm, 1),
    "a LayerNorm alone": (lambda m, x: F.layer_norm(m.out(x), [32], m.gain), ops.norm, 1),
    "another clamp": (lambda m, x: F.hardtanh(m.out(x), 0, 0.5), aten.hardtanh, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_it_fuses_and_keeps_its_value(name):
    function, op, left = CASES[name]
    model = Net(function, wide=nn.Linear(32, 128), out=nn.Linear(32, 32), gain=torch.randn(32))
    q = gq.quantize(model, torch.randn(2, 5, 32), config=gq.Config(probe=False))
    assert count(q, op) == left
    x = 2 * torch.randn(3, 7, 32)
    for form in (q, reloaded(q, portable=True)):
        assert_close(form(x), model(x))
