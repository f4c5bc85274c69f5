"""Only the positions that are read are computed, and they keep their bits."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graph_quant as gq
from graph_quant.graph.nodes import arguments, calls
from graph_quant.ops import LINEARS
from helpers import Net, assert_close, reloaded

WIDTH = 32


def batch(texts, length):
    x = torch.randn(texts, length, WIDTH, generator=torch.Generator().manual_seed(length))
    return x, torch.arange(length) <= torch.arange(texts)[:, None] * 2 + 1


def layer(m, x, **options):
    heads = (part(x).unflatten(2, (2, 16)).transpose(1, 2) for part in (m.q, m.k, m.v))
    attended = F.scaled_dot_product_attention(*heads, **options).transpose(1, 2).flatten(2)
    x = m.norm(x + m.out(attended))
    return x + m.down(F.gelu(m.up(x)))


def encoded(m, x, mask):
    return layer(m, x, attn_mask=mask[:, None, None])


def banded(m, x, mask):
    positions = torch.arange(x.shape[1])
    return layer(m, x, attn_mask=(positions - positions[:, None]).abs() < 3)


def causal(m, x, mask):
    return layer(m, x, is_causal=True)


def with_one_projection(m, x, mask):
    heads = (part.unflatten(2, (2, 16)).transpose(1, 2) for part in m.qkv(x).split(WIDTH, 2))
    return m.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


def twice(m, x, mask):
    return encoded(m, encoded(m, x, mask), mask)


def first(h, mask):
    return h[:, 0] * 2


def last_real(h, mask):
    return h[torch.arange(h.shape[0]), mask.sum(1) - 1]


def network(body, read):
    torch.manual_seed(0)
    layers = {name: nn.Linear(WIDTH, WIDTH) for name in ("q", "k", "v", "out", "up", "down")}
    layers["qkv"] = nn.Linear(WIDTH, 3 * WIDTH)
    return Net(lambda m, x, mask: read(body(m, x, mask), mask), norm=nn.LayerNorm(WIDTH), **layers)


def narrowed_linears(q):
    """How many linears have a fixed number of positions."""
    return sum(
        isinstance(node.meta["val"].sizes[1], int)
        for node in q.graph.nodes
        if calls(node, *LINEARS)
    )


@pytest.mark.parametrize(
    ("body", "read", "narrowed"),
    [
        (encoded, first, 4),
        (encoded, last_real, 3),
        (with_one_projection, first, 1),
        (banded, lambda h, mask: h[:, -1], 4),
        (banded, lambda h, mask: h[:, -1:], 4),
        (causal, lambda h, mask: h[:, -1], 3),
        (encoded, lambda h, mask: h[:, 0] + h.amax(1), 0),
        (encoded, lambda h, mask: h[:, :, 0], 0),
        (encoded, lambda h, mask: h.cumsum(1)[:, -1], 0),
    ],
)
@torch.no_grad()
def test_the_rows_that_are_read_keep_their_bits(body, read, narrowed):
    config = gq.Config(probe=False)
    q = gq.quantize(network(body, read), batch(3, 7), config=config)
    whole = gq.quantize(network(body, lambda h, mask: h), batch(3, 7), config=config)
    compiled = gq.compile(
        gq.quantize_dynamic(network(body, read), config), gq.Config(attention="bfloat16")
    )
    assert narrowed_linears(q) == narrowed
    for x, mask in (batch(3, 7), batch(2, 1), batch(4, 40)):
        expected = read(whole(x, mask), mask)
        assert torch.equal(q(x, mask), expected)
        assert_close(compiled(x, mask), expected, 0.02)


@torch.no_grad()
def test_one_scale_for_a_whole_tensor_still_sees_every_row():
    config = gq.Config(activations="tensor", probe=False)
    q = gq.quantize(network(encoded, first), batch(3, 7), config=config)
    assert narrowed_linears(q) == 0


@torch.no_grad()
def test_a_classifier_skips_padding_and_unread_rows_together():
    model, (x, mask) = network(twice, first), batch(4, 40)
    q = gq.quantize(model, batch(3, 7), config=gq.Config(skip_padding=True, probe=False))
    whole = gq.quantize(
        network(twice, lambda h, mask: h), batch(3, 7), config=gq.Config(probe=False)
    )
    assert narrowed_linears(q) == 4
    assert "pack_rows" in str(gq.to_torchscript(q).inlined_graph)
    for form in (q, reloaded(q)):
        assert torch.equal(form(x, mask), first(whole(x, mask), mask))
    assert_close(reloaded(q, portable=True)(x, mask), model(x, mask))


@torch.no_grad()
def test_a_compiled_classifier_asks_one_query_of_its_last_layer(monkeypatch):
    from graph_quant.engine import fusing

    lengths, lower = [], fusing._as_program

    def spy(graph, *args, **kwargs):
        attentions = graph.find_nodes(
            op="call_function", target=torch.ops.graph_quant.attention.default
        )
        lengths.extend(arguments(x)["query"].meta["val"].shape[1].observed for x in attentions)
        return lower(graph, *args, **kwargs)

    monkeypatch.setattr(fusing, "_as_program", spy)
    gq.compile(gq.quantize_dynamic(network(twice, first), gq.Config(skip_padding=True)))(
        *batch(3, 7)
    )
    assert lengths == [7, 1]
