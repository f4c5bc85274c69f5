"""Kinds of input that trip quantizers, through both entry points."""

import math

import pytest
import torch
from torch import nn

import graph_quant as gq
from helpers import assert_all_int8, assert_close, assert_same_bits, mlp, reloaded


@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8)])
def test_empty(quantize, shape):
    model, x = mlp(8), torch.zeros(shape)
    for example in (x, torch.randn([size or 3 for size in shape])):
        q = quantize(model, example)
        assert_close(q(x), model(x))
        assert_close(reloaded(q)(x), model(x))


@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("sizes", [(10, 1), (1, 10), (7, 3)])
def test_ranks_and_sizes(quantize, rank, sizes):
    model, x = nn.Linear(*sizes), torch.randn(*[3] * (rank - 1), sizes[0])
    q = quantize(model, x)
    assert_all_int8(q)
    assert_close(q(x), model(x))


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_non_finite_row_stays_alone(quantize, bad):
    model, x = nn.Sequential(nn.Linear(200, 32), nn.ReLU(), nn.Linear(32, 8)), torch.randn(4, 200)
    q = quantize(model, x)
    clean = q(x)
    x[2, 150] = bad
    assert not q(x)[2].isfinite().any()
    assert_same_bits(q(x)[[0, 1, 3]], clean[[0, 1, 3]])


@pytest.mark.parametrize("value", [0.0, 2.5, -7.0, 1e-38, 1e30])
def test_degenerate_values(quantize, value):
    model = nn.Linear(64, 16)
    model.weight.data[3] = 0
    q = quantize(model, torch.randn(2, 64))
    for x in (torch.full((2, 64), value), torch.randn(2, 64) * value):
        assert_close(q(x), model(x))
        assert_same_bits(q(x)[:, 3], model.bias[3].expand(2))
    assert_same_bits(q(torch.zeros(1, 64))[0], model.bias)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_dtypes(quantize, dtype):
    model = nn.Sequential(nn.Embedding(9, 32), nn.LayerNorm(32), *mlp()).to(dtype)
    ids = torch.randint(9, (4, 3))
    q = quantize(model, ids)
    assert_all_int8(q)
    for form in (q, reloaded(q), reloaded(q, portable=True)):
        assert_close(form(ids), model(ids))


def test_fp16_near_its_limit(quantize):
    model = nn.Linear(64, 16).half()
    model.weight.data /= 4
    x = (torch.rand(4, 64) * 120_000 - 60_000).half()
    assert_close(quantize(model, x)(x), model(x))


class Residual(nn.Sequential):
    def forward(self, x):
        return self[0](x) + x


@pytest.mark.parametrize(
    "model", [mlp(), Residual(mlp(out=32)), nn.Sequential(nn.LayerNorm(32), mlp())]
)
def test_autocast(quantize, model):
    x = torch.randn(4, 32)
    q = quantize(model, x)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(q(x), model(x))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(32, 6).T,
        lambda: torch.randn(12, 64)[::2, ::2],
        lambda: torch.randn(32).expand(6, 32),
    ],
)
def test_strides(quantize, make):
    q, x = quantize(mlp(), torch.randn(2, 32)), make()
    assert_same_bits(q(x), q(x.contiguous()))


def test_a_row_ignores_its_batch(quantize):
    model, x = nn.Sequential(nn.LayerNorm(300), mlp(300)), torch.randn(2, 300)
    x[1] *= 1000
    q = quantize(model, x)
    assert_same_bits(q(x)[:1], q(x[:1]))


@pytest.mark.parametrize("width", [128, 70_000])
def test_extremes(quantize, width):
    model = nn.Linear(width, 3, bias=False)
    model.weight.data = torch.tensor([[127.0, 0], [0, -127], [127, -127]]).repeat(1, width // 2)
    x = torch.full((2, width), 255.0)
    expected = (x.long() @ model.weight.long().T).float()
    # The integer sum of each group is exact; 547 groups are then added in float32.
    config = gq.Config(rotate=False)
    q = (
        gq.quantize(model, x, config=config)
        if quantize.is_graph
        else gq.quantize_dynamic(model, config)
    )
    torch.testing.assert_close(q(x), expected, rtol=1e-5 * (width > 128), atol=0)


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (torch.ones(2, 31), "32"),
        (torch.ones(2, 32, dtype=torch.int64), "dtype"),
        (torch.ones(2, 32, device="meta"), "device"),
    ],
)
def test_wrong_input(quantize, x, cause):
    q = quantize(mlp(), torch.randn(2, 32))
    for form in (q, reloaded(q)):
        with pytest.raises((RuntimeError, torch.jit.Error), match=cause):
            form(x)


def test_a_damaged_packed_weight(quantize):
    q = quantize(mlp(), torch.randn(2, 32))
    codes = next(x for x in q.buffers() if x.dtype == torch.int8)
    codes.data = codes[:, :3].clone()
    with pytest.raises(RuntimeError, match="packed weight"):
        q(torch.randn(2, 32))
