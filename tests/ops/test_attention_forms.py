"""Attention on caches, packed rows and bfloat16, and the ops around it."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from graph_quant.ops import native
from helpers import assert_close, assert_same_bits, on_every_path, ops, threads

seeds = st.integers(0, 2**31)
floats = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
has_kernels = pytest.mark.skipif(len(native.available_paths()) == 1, reason="needs the kernels")


def window(batch, queries, keys, kind):
    places = torch.arange(keys)
    ends = torch.randint(keys + 1, (batch, 1, queries, 1))
    keep = (places < ends) & (places >= ends - torch.randint(1, keys + 1, ()))
    hidden = {"infinite": -torch.inf, "lowest": torch.finfo().min}.get(kind)
    return (
        None
        if kind == "none"
        else keep
        if kind == "keep"
        else torch.randn(keep.shape).where(keep, hidden)
    )


masks = st.sampled_from(["none", "keep", "infinite", "lowest"])


@given(
    st.integers(1, 8),
    st.sampled_from([1, 1, 2, 7, 30]),
    st.integers(1, 140),
    st.sampled_from([6, 16, 64]),
    masks,
    floats,
    seeds,
)
def test_a_cache_is_read_where_it_lies(group, queries, keys, size, kind, dtype, seed):
    torch.manual_seed(seed)
    q = torch.randn(2, queries, 2 * group * size)
    k, v = torch.randn(2, 2, 2, keys + 9, size).to(dtype)[:, :, :, 3 : 3 + keys]
    rest = (window(2, queries, keys, kind), size, 0.2, False)
    with threads(3):
        results = on_every_path(lambda: ops.attention(q, k, v, *rest))
    rows = [x.transpose(1, 2).flatten(2).float() for x in (k, v)]
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=1e-4, atol=1e-5)
        assert_same_bits(result, ops.attention(q, *rows, *rest))
    assert_close(ops.attention(q, k, v, *rest, True), results[0], 0.01)


@given(st.integers(1, 4), st.integers(1, 70), st.booleans(), seeds)
def test_packed_rows_attend_as_padded_ones_do(batch, length, is_boolean, seed):
    torch.manual_seed(seed)
    first, last = torch.randint(length + 1, (2, batch, 1)).sort(0).values
    real = (
        (torch.arange(length) >= first)
        & (torch.arange(length) < last)
        & (torch.rand(batch, length) < 0.9)
    )
    mask = real[:, None, None]
    mask = mask if is_boolean else torch.randn(batch, 2, length, length).where(mask, -torch.inf)
    padded = torch.randn(3, batch, length, 32)
    expected = ops.attention(*padded, mask, 16, 0.25, False)

    def packed():
        rows = [ops.pack_rows(x, real) for x in padded]
        return ops.unpack_rows(ops.attention(*rows, mask, 16, 0.25, False, False, real), real)

    for result in on_every_path(packed):
        torch.testing.assert_close(result[real], expected[real], rtol=1e-4, atol=1e-5)
        assert not result[real.cumsum(1) == 0].any()


@given(
    st.integers(0, 3),
    st.integers(0, 9),
    st.integers(1, 3),
    st.integers(1, 20),
    st.booleans(),
    floats,
    seeds,
)
def test_rope_gives_the_references_bits(batch, length, heads, half, is_shared, dtype, seed):
    torch.manual_seed(seed)
    x = torch.randn(batch, length, 2 * half * heads + 5).to(dtype)[..., 5:]
    cos, sin = torch.randn(2, 1 if is_shared else batch, length, 2 * half).to(dtype)
    results = on_every_path(lambda: ops.rope(x, cos, sin))
    for result in results:
        assert_same_bits(result, results[0])


@given(
    st.lists(
        st.tuples(st.integers(0, 30), st.integers(0, 60), st.sampled_from([None, None, -2, 3])),
        max_size=12,
    ),
    floats,
)
def test_append_is_cat_whichever_earlier_cache_it_grows(steps, dtype):
    caches = [(torch.empty(0, dtype=dtype), torch.empty(2, 3, 0, 4, dtype=dtype))]
    for back, count, cut in steps:
        cache, expected = caches[-1 - (back % len(caches) if back > 20 else 0)]
        if cut and cache.dim() == 4:
            kept = slice(cut) if cut < 0 else slice(cut, None)
            cache, expected = cache[:, :, kept], expected[:, :, kept]
        added = torch.randn(2, count, 3, 4).to(dtype).transpose(1, 2)
        caches.append((ops.append(cache, added), torch.cat([expected, added], 2)))
    assert all(torch.equal(*pair) for pair in caches[1:])


@has_kernels
def test_a_growing_cache_is_seldom_copied():
    caches = [torch.empty(0)]
    for _ in range(500):
        caches.append(ops.append(caches[-1], torch.randn(1, 2, 1, 8)))
    assert len({cache.data_ptr() for cache in caches[1:]}) < 8


@pytest.mark.parametrize(
    "call",
    [
        lambda: ops.append(torch.ones(1, 2, 3, 4), torch.ones(1, 3, 3, 4)),
        lambda: ops.append(torch.ones(1, 2, 3, 4), torch.ones(1, 2, 3, 4).half()),
        lambda: ops.rope(torch.ones(1, 2, 8), torch.ones(1, 3, 4), torch.ones(1, 3, 4)),
        lambda: ops.pack_rows(torch.ones(2, 3, 4), torch.ones(2, 5).bool()),
        lambda: ops.unpack_rows(torch.ones(1, 3, 4), torch.ones(2, 5).bool()),
        lambda: ops.attention(
            *torch.ones(3, 1, 3, 4), None, 4, 1.0, False, False, torch.ones(2, 5).bool()
        ),
    ],
)
def test_arguments_that_do_not_fit_are_refused(path, call):
    with pytest.raises(RuntimeError, match=r"not fit|real spans"):
        call()
