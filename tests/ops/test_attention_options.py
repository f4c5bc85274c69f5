"""Attention with a cap on its scores, with sinks, and in integers."""

import pytest
import torch

from helpers import assert_close, assert_same_bits, on_every_path, ops

SIZE, HEADS = 24, 4


def expected_of(q, k, v, mask, cap, sinks):
    q, k, v = (x.double().unflatten(2, (-1, SIZE)).transpose(1, 2) for x in (q, k, v))
    scores = q @ k.repeat_interleave(2, 1).mT * 0.3
    scores = (cap * torch.tanh(scores / cap) if cap else scores).masked_fill(~mask, -torch.inf)
    total = scores.exp().sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp())
    heads = scores.exp() / total @ v.repeat_interleave(2, 1)
    return heads.transpose(1, 2).flatten(2).float()


@pytest.mark.parametrize(
    ("queries", "keys", "integers"), [(1, 40, False), (9, 40, False), (9, 600, True)]
)
@pytest.mark.parametrize(
    ("cap", "has_sinks"), [(0.0, False), (1.5, False), (0.0, True), (2.0, True)]
)
def test_caps_and_sinks(queries, keys, integers, cap, has_sinks):
    q, (k, v) = torch.randn(2, queries, HEADS * SIZE), torch.randn(2, 2, keys, 2 * SIZE)
    mask = torch.rand(2, 1, queries, keys) < 0.8
    mask[1, ..., : keys // 3] = False
    sinks = torch.randn(2, HEADS, queries, 1) + 5 if has_sinks else None
    options = {"integers": integers, "cap": cap, "sinks": sinks}
    results = on_every_path(lambda: ops.attention(q, k, v, mask, SIZE, 0.3, False, **options))
    for result in results:
        assert_close(result, expected_of(q, k, v, mask, cap, sinks), 1e-3 if integers else 1e-5)
    for result in results[1:]:
        assert_same_bits(result, results[-1])


def test_integers_are_used_from_256_keys_on():
    q, k, v = torch.randn(3, 1, 256, SIZE)
    for length, is_rounded in ((255, False), (256, True)):
        given = q, k[:, :length], v[:, :length], None, SIZE, 0.3, False
        assert ops.attention(*given, integers=True).equal(ops.attention(*given)) != is_rounded


def test_integers_bear_a_large_key_bias_and_a_huge_value():
    q, k, v = torch.randn(3, 1, 300, SIZE)
    k[..., :4] += 100
    v[:, 0] *= 1000
    given = q, k, v, None, SIZE, 0.3, True
    assert_close(
        ops.attention(*given, integers=True)[:, 100:], ops.attention(*given)[:, 100:], 5e-3
    )


@pytest.mark.parametrize("integers", [False, True])
def test_packed_rows_take_their_own_sinks(integers):
    real = torch.arange(290) >= torch.tensor([[0], [20]])
    q, k, v = (ops.pack_rows(x, real) for x in torch.randn(3, 2, 290, SIZE))
    options = {"real": real, "integers": integers, "sinks": 3 * torch.randn(2, 1, 290, 1) + 5}
    reference, *native = on_every_path(
        lambda: ops.attention(q, k, v, None, SIZE, 0.3, False, **options)
    )
    for result in native:
        assert_close(result, reference, 1e-3)
