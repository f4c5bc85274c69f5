"""Float convolutions, pooling and activations, against torch's own."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from helpers import assert_same_bits, on_every_path, ops, threads

seeds = st.integers(0, 2**16)


def pairs(low, high):
    return st.lists(st.integers(low, high), min_size=2, max_size=2)


def assert_every_path_gives(expected, function, tolerance=1e-5):
    with threads(3):
        results = on_every_path(function)
    for result in results:
        torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    for result in results[1:]:
        assert_same_bits(result, results[-1])


@settings(max_examples=50)
@given(
    # The groups, and the inputs and outputs of each.
    st.sampled_from([(7, 1, 1), (32, 1, 1), (150, 1, 1), (1, 3, 16), (1, 5, 70), (6, 4, 4)]),
    st.integers(1, 2),
    st.tuples(pairs(1, 3), pairs(1, 2), pairs(0, 2), pairs(0, 2), pairs(1, 2), pairs(5, 23)),
    seeds,
)
def test_float_convolution(channels, rank, geometry, seed):
    torch.manual_seed(seed)
    groups, inputs, outputs = channels
    kernel, stride, before, after, dilation, size = (x[:rank] for x in geometry)
    x, weight = (
        torch.randn(2, groups * inputs, *size),
        torch.randn(groups * outputs, inputs, *kernel),
    )
    bias, mean, gain, shift = torch.randn(4, len(weight))
    variance, sides = torch.rand(len(weight)) + 1, [*zip(before, after, strict=True)]
    padded = F.pad(x, [n for side in reversed(sides) for n in side])
    y = (F.conv1d, F.conv2d)[rank - 1](padded, weight, bias, stride, 0, dilation, groups)
    y = F.hardswish(F.batch_norm(y, mean, variance, gain, shift, eps=0.1)).movedim(1, -1)
    residual = torch.randn(y.shape)
    window = kernel, stride, [n for side in sides for n in side], dilation, groups
    stage = "hardswish", residual, [mean, variance, gain, shift], 0.1
    assert_every_path_gives(
        y + residual,
        lambda: ops.float_convolution(x.movedim(1, -1), weight, bias, *window, *stage),
        3e-5,
    )


def test_a_nan_stays_in_its_own_channel_and_window(path):
    x = torch.randn(1, 5, 5, 20)
    x[0, 0, 0, 3] = torch.nan
    y = ops.float_convolution(x, torch.ones(20, 9), None, [3, 3], [1, 1], [1] * 4, [1, 1], 20)
    assert y.isnan().nonzero().tolist() == [[0, i, j, 3] for i in (0, 1) for j in (0, 1)]


@given(
    st.sampled_from(["max", "mean", "mean_with_padding"]),
    st.tuples(pairs(1, 4), pairs(1, 3), pairs(0, 2), pairs(4, 9)),
    st.booleans(),
    seeds,
)
def test_pool(kind, geometry, ceil_mode, seed):
    torch.manual_seed(seed)
    kernel, stride, padding, size = geometry
    assume(all(2 * p <= k for p, k in zip(padding, kernel, strict=True)))
    x = torch.randn(2, 21, *size)
    x[0, 1, 2, 3] = torch.nan
    if kind == "max":
        y = F.max_pool2d(x, kernel, stride, padding, ceil_mode=ceil_mode)
    else:
        y = F.avg_pool2d(x, kernel, stride, padding, ceil_mode, kind != "mean")
    assert_every_path_gives(
        y.movedim(1, -1),
        lambda: ops.pool(x.movedim(1, -1), kind, kernel, stride, padding, ceil_mode),
    )


def test_the_mean_of_a_large_picture_is_accurate():
    x = torch.rand(1, 700, 700, 3) + 100
    expected = x.double().mean((1, 2), keepdim=True).float()
    assert_every_path_gives(expected, lambda: ops.pool(x, "mean", [], [], []), 2e-6)


FUNCTIONS = {
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu6": F.relu6,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "leaky_relu(0.2)": lambda x: F.leaky_relu(x, 0.2),
    "leaky_relu(-1e-05)": lambda x: F.leaky_relu(x, -1e-5),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_activate(name):
    x = torch.cat([torch.linspace(-9, 9, 1001), torch.tensor([torch.nan, 1e30, -1e30])])
    assert_every_path_gives(FUNCTIONS[name](x), lambda: ops.activate(x, name), 2e-6)
