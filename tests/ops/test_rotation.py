import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import graph_quant as gq
from graph_quant.quant.weight import QuantizedWeight
from helpers import assert_close, assert_same_bits, on_every_path, ops, relative_error, threads

seeds = st.integers(0, 2**31)
blocks = st.sampled_from([1, 2, 4, 8, 16, 32, 64, 128])


def stored(weight, **settings):
    return QuantizedWeight.of(weight, gq.Config(**settings).scheme_for("").fitted(weight.shape[1]))


def product(x, weight):
    group = weight.scheme.activation_group
    return ops.dynamic_linear(x, *weight.packed, None, x.shape[-1], group, rotation=weight.rotation)


@given(st.integers(0, 9), st.integers(1, 5), blocks, seeds)
def test_rotate_is_a_hadamard_product_with_the_same_bits_on_every_path(rows, count, block, seed):
    torch.manual_seed(seed)
    x, factors = torch.randn(rows, count * block), torch.rand(count, block) + 0.5
    hadamard = torch.ones(1, 1)
    while len(hadamard) < block:
        hadamard = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), hadamard)
    results = on_every_path(lambda: ops.rotate(x, factors))
    expected = ((x.view(rows, count, block) * factors) @ hadamard).flatten(1)
    torch.testing.assert_close(results[0], expected, rtol=1e-4, atol=1e-4)
    backs = on_every_path(lambda: ops.rotate(results[0], factors, True))
    torch.testing.assert_close(backs[0], x, rtol=1e-4, atol=1e-5)
    for result, back in zip(results, backs, strict=True):
        assert_same_bits((result, back), (results[0], backs[0]))


@given(
    st.integers(0, 14),
    st.sampled_from([32, 96, 128, 200, 576]),
    st.integers(1, 150),
    st.sampled_from(["int8", "uint8", "int4", "uint4"]),
    st.sampled_from(["auto", "group", "tensor"]),
    seeds,
)
def test_every_path_gives_the_references_bits(rows, width, out, weights, activations, seed):
    torch.manual_seed(seed)
    x, weight = (
        torch.randn(rows, width),
        stored(torch.randn(out, width), weights=weights, activations=activations),
    )
    weight.check()
    results = on_every_path(lambda: product(x, weight))
    for result in results:
        assert_same_bits(result, results[0])
    assert_close(results[0], x @ weight.dequantize().T, 0.02)


@pytest.mark.parametrize("weights", ["int8", "uint4"])
def test_a_row_has_the_same_bits_in_any_batch_and_on_any_thread_count(weights):
    x, weight = torch.randn(150, 384), stored(torch.randn(200, 384), weights=weights)
    alone = torch.cat([product(row[None], weight) for row in x])
    for number, rows in [(1, 150), (2, 4), (3, 5), (3, 150)]:
        with threads(number):
            assert_same_bits(product(x[:rows], weight), alone[:rows])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_row_spoils_only_itself(path, bad):
    x, weight = torch.randn(5, 256), stored(torch.randn(20, 256))
    clean = product(x, weight)
    x[2, 7] = bad
    found = product(x, weight)
    assert found[2].isnan().all()
    assert_same_bits(found[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


def test_the_largest_floats_stay_finite_when_rotated(path):
    rotation = stored(torch.randn(4, 128)).rotation
    assert ops.rotate(rotation.sign().view(1, 128) * torch.finfo().max, rotation).isfinite().all()
    x, weight = torch.randn(3, 128) * 1e32, torch.randn(20, 128)
    assert_close(product(x, stored(weight)), x @ weight.T)


def test_rotation_tames_outlier_channels():
    x, weight = torch.randn(64, 512), torch.randn(64, 512)
    x[:, ::128] *= 60
    errors = [
        relative_error(product(x, stored(weight, rotate=x_)), x @ weight.T) for x_ in (True, False)
    ]
    assert errors[0] < 0.85 * errors[1]


@pytest.mark.parametrize(
    ("width", "block", "activations"),
    [(768, 128, "auto"), (576, 64, "auto"), (96, 32, "auto"), (80, 0, "group"), (4000, 0, "group")],
)
def test_the_shape_alone_decides_where_to_rotate(width, block, activations):
    scheme = gq.Config().scheme_for("").fitted(width)
    assert (scheme.rotation, scheme.activations) == (block, activations)
