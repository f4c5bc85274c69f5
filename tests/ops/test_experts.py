"""The `experts` op gives each row what its expert's own linear would."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from graph_quant.config import Scheme
from graph_quant.quant.weight import QuantizedWeight
from helpers import assert_close, assert_same_bits, on_every_path, ops, threads

SCHEMES = [
    Scheme(activations="auto", rotation=128),
    Scheme("uint4", "auto", rotation=128),
    Scheme("uint8", group_size=32),
    Scheme("int4"),
]


@settings(max_examples=30)
@given(
    st.sampled_from(SCHEMES),
    st.sampled_from([(1, 4, 96), (2, 1, 40), (9, 3, 128), (170, 2, 64)]),
    st.sampled_from(["none", "silu_gate"]),
    st.booleans(),
    st.integers(0, 2**16),
)
def test_each_row_has_the_bits_of_its_experts_linear(scheme, sizes, activation, is_shared, seed):
    torch.manual_seed(seed)
    (rows, picks, width), count, channels = sizes, 4, 160
    weight = QuantizedWeight.of(torch.randn(count * channels, width), scheme.fitted(width))
    x, bias = torch.randn(rows, 1 if is_shared else picks, width), torch.randn(count, channels)
    # The last index picks no expert. With many rows, the first expert gets more than a block.
    indices = torch.randint(-3, count + 1, (rows, picks)).clamp(min=0)
    settings = width, weight.scheme.activation_group, activation

    def by_the_op():
        return ops.experts(x, *weight.packed, bias, *settings, weight.rotation, count, indices)

    with threads(3):
        reference, *native = on_every_path(by_the_op)
    expected = torch.zeros_like(reference)
    for index in range(count):
        own, inputs = weight.rows(index * channels, (index + 1) * channels), x.expand(-1, picks, -1)
        expected[indices == index] = ops.dynamic_linear(
            inputs[indices == index], *own.packed, bias[index], *settings, rotation=own.rotation
        )
    assert_close(reference, expected, 1e-5)
    for result in native:
        assert_same_bits(result, expected)


def test_no_rows(path):
    weight = QuantizedWeight.of(torch.randn(32, 8), Scheme())
    indices = torch.zeros(0, 2, dtype=torch.int64)
    y = ops.experts(torch.zeros(0, 1, 8), *weight.packed, None, 8, 128, "none", None, 2, indices)
    assert y.shape == (0, 2, 16)
