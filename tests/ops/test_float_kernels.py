"""Norm, attention and recurrence: near the reference, and the same bits on every native path."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from graph_quant.config import Scheme
from graph_quant.ops.recurrent import GATE_COUNTS
from graph_quant.quant.weight import quantize_weight
from helpers import assert_close, assert_same_bits, on_every_path, ops, threads

seeds = st.integers(0, 2**31)


@given(
    st.integers(0, 40), st.integers(2, 400), st.booleans(), st.sampled_from([-1, 32, 128]), seeds
)
def test_norm_quantize(rows, width, center, group, seed):
    torch.manual_seed(seed)
    x, weight, bias = torch.randn(rows, width) + 3, torch.randn(width), torch.randn(width)
    if center:
        expected = functional.layer_norm(x.double(), [width], weight.double(), bias.double(), 1e-2)
    else:
        expected, bias = functional.rms_norm(x.double(), [width], weight.double(), 1e-2), None
    results = on_every_path(lambda: ops.norm_quantize(x, weight, bias, 1e-2, center, group, True))
    for codes, scale, zero_point, values in results:
        torch.testing.assert_close(values, expected.float(), rtol=1e-5, atol=2e-5)
        qparams = ops.choose_qparams(values, [group])
        assert_same_bits(
            (codes, scale, zero_point), (ops.quantize(values, *qparams, [group]), *qparams)
        )
    for result in results[1:]:
        assert_same_bits(result, results[-1])
    without = ops.norm_quantize(x, weight, bias, 1e-2, center, group, False)
    assert_same_bits(without[:3], ops.norm_quantize(x, weight, bias, 1e-2, center, group, True)[:3])


def make_mask(kind, batch, heads, queries, keys):
    return {
        "padding": (torch.arange(keys) < torch.randint(keys + 1, (batch, 1)))[:, None, None],
        "holes": torch.rand(batch, heads, queries, keys) < 0.6,
        "transposed": (torch.rand(keys, queries) < 0.6).T,
        "float": torch.randn(1, heads, queries, keys),
        "infinite": torch.zeros(queries, keys).masked_fill(
            torch.rand(queries, keys) < 0.5, -torch.inf
        ),
        "lowest": (torch.rand(batch, 1, 1, keys) < 0.5) * torch.finfo().min,
    }.get(kind)


@given(
    st.tuples(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3)),
    st.tuples(st.integers(1, 70), st.integers(1, 90), st.integers(1, 80)),
    st.sampled_from(
        ["none", "causal", "padding", "holes", "transposed", "float", "infinite", "lowest"]
    ),
    seeds,
)
def test_attention(counts, sizes, kind, seed):
    torch.manual_seed(seed)
    (batch, key_heads, sharing), (queries, keys, size) = counts, sizes
    q = torch.randn(batch, queries, key_heads * sharing * size)
    k, v = torch.randn(batch, keys, 2 * key_heads * size).chunk(2, -1)
    mask, causal = make_mask(kind, batch, key_heads * sharing, queries, keys), kind == "causal"
    split = [x.unflatten(2, (-1, size)).transpose(1, 2) for x in (q, k, v)]
    expected = functional.scaled_dot_product_attention(
        *split, mask, 0, causal, scale=0.3, enable_gqa=True
    )
    results = on_every_path(lambda: ops.attention(q, k, v, mask, size, 0.3, causal))
    for result in results:
        torch.testing.assert_close(
            result, expected.transpose(1, 2).flatten(2), rtol=1e-4, atol=1e-5
        )
    for result in results[1:]:
        assert_same_bits(result, results[-1])


def test_attention_keeps_nan_to_its_own_row(path):
    q, k, v = torch.randn(3, 2, 9, 16)
    q[0, 3, 0] = torch.nan
    assert ops.attention(q, k, v, None, 16, 0.25, False).isnan().any(-1).nonzero().tolist() == [
        [0, 3]
    ]


@pytest.mark.parametrize("shape", [(0, 3, 8), (2, 0, 8)])
def test_empty_attention(path, shape):
    x = torch.zeros(shape)
    assert ops.attention(x, x, x, None, 4, 1.0, False).shape == shape


@given(st.sampled_from(list(GATE_COUNTS)), st.integers(1, 70), st.booleans(), st.booleans(), seeds)
def test_recurrent(mode, size, reverse, packed, seed):
    torch.manual_seed(seed)
    width = GATE_COUNTS[mode] * size
    weight = (*quantize_weight(torch.randn(width, size) / size, Scheme()), torch.randn(width))
    gates = torch.randn(11, width) if packed else torch.randn(5, 4, width)
    sizes = torch.tensor([4, 4, 2, 1]) if packed else None
    state = (torch.randn(4, size), torch.randn(4, size) if mode == "lstm" else None)
    with threads(3):
        results = on_every_path(
            lambda: ops.recurrent(gates, sizes, *state, *weight, mode, reverse, 128)
        )
    for result in results[1:]:
        # A last-bit difference can move a code of the hidden state by one.
        assert_close(result, results[0], 2e-3)
        assert_same_bits(result, results[-1])
