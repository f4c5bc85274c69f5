"""By default, long attention runs in 16-bit integers where its result is quantized anyway."""

import platform

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graph_quant as gq
from graph_quant.graph.nodes import arguments, calls
from helpers import Net, assert_close, ops


def attend(m, x):
    heads = (part(x).unflatten(2, (2, 16)).transpose(1, 2) for part in (m.q, m.k, m.v))
    return m.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


def quantized(**settings):
    torch.manual_seed(0)
    model = Net(attend, **{name: nn.Linear(32, 32) for name in ("q", "k", "v", "out")})
    return gq.quantize(model, torch.randn(2, 7, 32), config=gq.Config(probe=False, **settings))


@pytest.mark.parametrize(
    ("machine", "settings", "expected"),
    [
        ("x86_64", {}, True),
        ("AMD64", {}, True),
        ("aarch64", {}, False),
        ("aarch64", {"attention": "int8"}, True),
        ("x86_64", {"attention": "float32"}, False),
        ("x86_64", {"skip": ["out"]}, False),
    ],
)
def test_which_attention_may_use_integers(machine, settings, expected, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    (node,) = (x for x in quantized(**settings).graph.nodes if calls(x, ops.attention.default))
    assert arguments(node)["integers"] is expected


@torch.no_grad()
def test_short_inputs_keep_their_bits_and_long_ones_stay_close():
    default, in_floats = quantized(), quantized(attention="float32")
    short, long = torch.randn(2, 255, 32), torch.randn(2, 700, 32)
    assert torch.equal(default(short), in_floats(short))
    assert_close(default(long), in_floats(long), 5e-3)
