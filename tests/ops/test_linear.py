import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import graph_quant as gq
from graph_quant import formats
from graph_quant.config import Scheme
from graph_quant.formats import unpack
from graph_quant.formats.base import PackedWeight, WeightCodes
from graph_quant.quant.weight import quantize_weight
from helpers import assert_same_bits, on_every_path, ops, relative_error, threads

schemes = st.builds(
    Scheme,
    st.sampled_from(["int8", "uint8", "int4", "uint4"]),
    st.sampled_from(["group", "token", "tensor"]),
    st.sampled_from([16, 32, 64, 128]),
    st.sampled_from([None, None, 16, 32, 128]),
)
seeds = st.integers(0, 2**31)


def layer(out, width, scheme=None):
    return *quantize_weight(torch.randn(out, width), scheme or Scheme()), torch.randn(out), width


@given(st.integers(0, 27), st.integers(1, 300), st.integers(1, 150), schemes, seeds)
def test_every_path_gives_the_references_bits(rows, width, out, scheme, seed):
    torch.manual_seed(seed)
    x, weight = torch.randn(rows, width) * 3 + 1, layer(out, width, scheme)
    group, residual = scheme.activation_group, torch.randn(rows, out)
    results = on_every_path(lambda: ops.dynamic_linear(x, *weight, group, "relu", residual))
    block = [group] if group else []
    scale, zero_point = ops.choose_qparams(x, block)
    quantized = (ops.quantize(x, scale, zero_point, block), scale, zero_point)
    results += on_every_path(lambda: ops.linear(*quantized, *weight, group, "relu", residual))
    for result in results[1:]:
        assert_same_bits(result, results[0])


@given(st.integers(0, 9), st.lists(st.integers(1, 150), min_size=2, max_size=4), schemes, seeds)
def test_several_weights_give_the_bits_of_each_alone(rows, outs, scheme, seed):
    torch.manual_seed(seed)
    x, group = torch.randn(rows, 70), scheme.activation_group
    first, *others = [layer(out, 70, scheme)[:4] for out in outs]
    others[0] = (*others[0][:3], None)
    alone = [ops.dynamic_linear(x, *one, 70, group) for one in (first, *others)]
    more = [part for one in others for part in one]
    for result in on_every_path(lambda: ops.dynamic_linear(x, *first, 70, group, more=more)):
        assert_same_bits(result, torch.cat(alone, 1))
    up = layer(outs[0], 70, scheme)
    gated = on_every_path(
        lambda: ops.dynamic_linear(x, *first, 70, group, "relu_gate", None, up[:4])
    )
    for result in gated:
        assert_same_bits(result, alone[0].relu() * ops.dynamic_linear(x, *up, group))


def integer_product(codes, zero_point, weight):
    form = formats.INT8 if weight.zero_point is None else formats.UINT8
    packed, width = form.pack(weight), codes.shape[1]
    ones = torch.ones(len(codes), 1)
    expected = (codes.long() - zero_point) @ weight.centered().long().T
    return on_every_path(
        lambda: ops.linear(codes, ones, zero_point, *packed, None, width, -1)
    ), expected


@given(st.integers(1, 13), st.integers(1, 400), st.integers(1, 70), st.booleans(), seeds)
def test_extreme_codes_equal_an_int64_product(rows, width, out, asymmetric, seed):
    torch.manual_seed(seed)

    def choose(values, *shape):
        return torch.tensor(values)[torch.randint(len(values), shape)]

    zero_point = None
    if asymmetric:
        codes = choose([-128, 127], out, width)
        zero_point = choose([-128, 0, 127], out, 1).int().repeat(1, -(-width // 128))
    else:
        pairs = [[64, 64], [-64, -64], [127, 1], [-1, -127], [127, -127], [-128, 0]]
        codes = choose(pairs, out, width).flatten(1)[:, :width]
    weight = WeightCodes(codes.to(torch.int8), torch.ones(out), zero_point, None, 128, 8)
    x = choose([0, 255, 255], rows, width).to(torch.uint8)
    results, expected = integer_product(x, choose([0, 255], rows, 1).int(), weight)
    for result in results:
        assert_same_bits(result, expected.float())


@pytest.mark.parametrize("width", [32768, 32769, 200_000])
def test_very_long_rows_do_not_overflow(width):
    zero_point = torch.full((3, -(-width // 128)), -128, dtype=torch.int32)
    weight = WeightCodes(
        torch.full((3, width), 127).char(), torch.ones(3), zero_point, None, 128, 8
    )
    codes = torch.full((2, width), 255, dtype=torch.uint8)
    results, expected = integer_product(codes, torch.zeros(2, 1, dtype=torch.int32), weight)
    assert expected[0, 0] == width * 255 * 255
    for result in results:
        # Exact up to 32768 products; past that, exact parts are added in float32.
        torch.testing.assert_close(result, expected.float(), rtol=2e-7 * (width > 32768), atol=0)


def test_a_row_has_the_same_bits_in_any_batch_and_on_any_thread_count():
    x, weight = torch.randn(300, 520), layer(200, 520)
    x[1] *= 1000
    with threads(1):
        alone = torch.cat([ops.dynamic_linear(row[None], *weight) for row in x])
    for number in (1, 2, 3, 7):
        with threads(number):
            for rows in (2, 17, 300):
                for result in on_every_path(lambda n=rows: ops.dynamic_linear(x[:n], *weight))[1:]:
                    assert_same_bits(result, alone[:rows])


@pytest.mark.parametrize("gate", ["", "_gate"])
@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_output_stage(activation, gate):
    x, weight = torch.randn(9, 70) * torch.logspace(-3, 3, 9)[:, None], layer(288, 70)
    x[4, 0] = torch.nan
    reference, *native = on_every_path(
        lambda: ops.dynamic_linear(x, *weight, 128, activation + gate)
    )
    assert reference[4].isnan().all()
    size = ops.dynamic_linear(x, *weight).abs().clamp(min=1)
    size = size[:, :144] * size[:, 144:] if gate else size
    for result in native:
        torch.testing.assert_close(
            result / size, reference / size, rtol=0, atol=1e-6, equal_nan=True
        )
        assert_same_bits(result, native[0])


@given(st.integers(0, 14), st.integers(1, 300), st.sampled_from([16, 32, 64, 128]), seeds)
def test_linear_quantize_is_linear_then_quantize(rows, out, group, seed):
    torch.manual_seed(seed)
    x, weight = torch.randn(rows, 40), layer(out, 40)
    scale, zero_point = ops.choose_qparams(x, [128])
    inputs = (ops.quantize(x, scale, zero_point, [128]), scale, zero_point, *weight, 128, "relu")
    y = ops.linear(*inputs)
    qparams = ops.choose_qparams(y, [group])
    for result in on_every_path(lambda: ops.linear_quantize(*inputs, group)):
        assert_same_bits(result, (ops.quantize(y, *qparams, [group]), *qparams))


def test_static_linear_clips_and_keeps_nan(path):
    weight, x = layer(5, 20), torch.randn(3, 20) * 3
    x[1, 2] = torch.inf
    qparams = (torch.tensor(0.02), torch.tensor(100, dtype=torch.int32))
    y = ops.static_linear(x, *qparams, *weight)
    assert y[1].isnan().all()
    assert_same_bits(y[::2], ops.linear(ops.quantize(x[::2], *qparams), *qparams, *weight, 0))


@given(st.integers(1, 40), st.integers(1, 300), schemes, seeds)
def test_weights_round_trip(out, width, scheme, seed):
    torch.manual_seed(seed)
    weight = torch.randn(out, width) + 2 * torch.randn(out, 1)
    packed = PackedWeight(*quantize_weight(weight, scheme))
    codes = unpack(packed, width)
    assert_same_bits(scheme.format(width).pack(codes), packed)
    scheme.format(width).check(packed, (out, width), scheme.grouping)
    assert relative_error(codes.dequantize(), weight) < (0.02 if scheme.bits == 8 else 0.2)
    for rows in on_every_path(lambda: ops.embedding(torch.arange(out), *packed, width)):
        assert_same_bits(rows, codes.dequantize())


@pytest.mark.parametrize("size", [1e-42, 1e-38, 1e-3, 1.0, 3e38])
def test_weights_are_pair_safe_at_any_size(size):
    weight = (torch.rand(500, 64) * 0.01 + 0.99) * size
    codes = unpack(PackedWeight(*quantize_weight(weight, Scheme())), 64).codes
    assert codes.int().unflatten(1, (-1, 2)).sum(-1).abs().max() <= 128


def test_packing_refuses_codes_that_would_saturate():
    with pytest.raises(gq.GraphQuantError, match="overflow"):
        formats.INT8.pack(
            WeightCodes(torch.tensor([[127, 2]]).char(), torch.ones(1), None, None, 128, 8)
        )


@pytest.mark.parametrize("weights", ["uint8", "uint4"])
def test_asymmetric_weights_keep_zero_and_beat_symmetric_on_one_sign(weights):
    weight = torch.rand(16, 64) + 1
    weight[:, 5] = 0
    found, symmetric = (
        unpack(PackedWeight(*quantize_weight(weight, Scheme(name))), 64).dequantize()
        for name in (weights, weights[1:])
    )
    assert (found[:, 5] == 0).all()
    assert relative_error(found, weight) < 0.7 * relative_error(symmetric, weight)


def test_the_four_bit_search_beats_min_and_max():
    weight = torch.randn(64, 256)
    qparams = gq.choose_qparams(weight, (1, 32), dtype=torch.uint4)
    plain = gq.dequantize_tensor(gq.quantize_tensor(weight, *qparams, dtype=torch.uint4), *qparams)
    searched = unpack(PackedWeight(*quantize_weight(weight, Scheme("uint4"))), 256).dequantize()
    assert relative_error(searched, weight) < 0.97 * relative_error(plain, weight)
