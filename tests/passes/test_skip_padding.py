"""Padding is left out only where nothing reads it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graph_quant as gq
from helpers import Net, assert_all_int8, assert_close, reloaded

SKIPPING = gq.Config(skip_padding=True)
X = torch.randn(3, 7, 32, generator=torch.Generator().manual_seed(0))
MASK = torch.arange(7) < torch.tensor([[7], [3], [5]])


def attend(layer, x, mask):
    heads = layer(x).unflatten(2, (2, 16)).transpose(1, 2)
    y = F.scaled_dot_product_attention(heads, heads, heads, mask[:, None, None])
    return x + y.transpose(1, 2).flatten(2)


def network(after):
    layers = {name: nn.Linear(32, 32) for name in ("first", "second")}
    convolution = nn.Conv1d(32, 32, 3, padding=1)
    return Net(
        lambda m, x, mask: after(m, attend(m.first, x, mask), mask), **layers, conv=convolution
    )


def convolved(m, h):
    return m.conv(h.transpose(1, 2)).transpose(1, 2)


READERS = {
    "convolution, attention": lambda m, h, mask: attend(m.second, convolved(m, h), mask)[:, 2],
    "plain mean": lambda m, h, mask: h.mean(1),
    "last position": lambda m, h, mask: h[:, -1],
    "slice": lambda m, h, mask: h[:, 2:5].sum(1),
    "another mask": lambda m, h, mask: (h * mask.roll(1, 0)[..., None].float()).sum(1),
    "gather": lambda m, h, mask: h.gather(
        1, mask.sum(1).clamp(max=6)[:, None, None].expand(-1, 1, 32)
    ),
    "index": lambda m, h, mask: h[torch.arange(h.shape[0]), mask.sum(1).clamp(max=6)],
    "unmasked attention": lambda m, h, mask: attend(m.second, h, torch.ones_like(mask))[:, 0],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", READERS)
@torch.no_grad()
def test_padding_is_computed_wherever_it_is_read(name):
    model = network(READERS[name])
    q = gq.quantize(model, (X, MASK), config=SKIPPING)
    assert_all_int8(q)
    with_padding = gq.quantize(model, (X, MASK))
    for form in (q, reloaded(q)):
        assert_close(form(X, MASK), with_padding(X, MASK), 1e-5)


@pytest.mark.parametrize(
    "pool",
    [
        lambda m, h, mask: h[:, 0],
        lambda m, h, mask: (h * mask[..., None].float()).sum(1),
        lambda m, h, mask: h.masked_fill(~mask[..., None], -9.0).amax(1),
    ],
)
@torch.no_grad()
def test_pooling_that_reads_no_padding_still_saves_its_time(pool):
    model = network(pool)
    q = gq.quantize(model, (X, MASK), config=SKIPPING)
    assert "pack_rows" in str(gq.to_torchscript(q).inlined_graph)
    assert_close(q(X, MASK), model(X, MASK), 0.01)


@torch.no_grad()
def test_a_compiled_model_computes_padding_that_code_after_a_graph_break_reads():
    def after_a_break(m, h, mask):
        torch._dynamo.graph_break()
        return h.mean(1)

    model = network(after_a_break)
    compiled = gq.compile(gq.quantize_dynamic(model, SKIPPING))
    assert_close(compiled(X, MASK), model(X, MASK), 0.01)
