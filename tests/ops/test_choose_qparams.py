import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import graph_quant as gq
from helpers import assert_same_bits, on_every_path

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
TARGETS = [torch.uint8, torch.int8, torch.uint4, torch.int4, torch.int16]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]


@st.composite
def blocked_tensors(draw):
    shape = draw(st.lists(st.integers(1, 6), max_size=3))
    shape += draw(st.lists(st.integers(1, 150), min_size=bool(shape), max_size=1))
    block = [draw(st.integers(1, size + 1)) for size in shape]
    torch.manual_seed(draw(st.integers(0, 2**31)))
    x = (torch.randn(shape) + draw(st.sampled_from([0, 5, -5]))) * 10 ** draw(st.integers(-3, 3))
    return x.to(draw(st.sampled_from(FLOATS))), block


def per_value(qparam, x, block):
    for axis, size in enumerate(block):
        qparam = qparam.repeat_interleave(size, axis).narrow(axis, 0, x.shape[axis])
    return qparam


@given(
    blocked_tensors(),
    st.sampled_from(TARGETS + FLOAT8),
    st.booleans(),
    st.booleans(),
    st.sampled_from(FLOATS),
)
def test_any_block_and_target(blocked, dtype, symmetric, reduce_range, scale_dtype):
    x, block = blocked
    target = {"dtype": dtype, "reduce_range": reduce_range}

    def round_trip():
        qparams = gq.choose_qparams(
            x, block, symmetric=symmetric, scale_dtype=scale_dtype, **target
        )
        codes = gq.quantize_tensor(x, *qparams, block_size=block, **target)
        zeros = gq.quantize_tensor(torch.zeros_like(x), *qparams, block_size=block, **target)
        values = (gq.dequantize_tensor(c, *qparams, block_size=block) for c in (codes, zeros))
        return *qparams, codes, *values

    reference, *native = on_every_path(round_trip)
    for result in native:
        assert_same_bits(result, reference)
    scale, zero_point, _, values, zeros = reference
    counts = tuple(math.ceil(size / step) for size, step in zip(x.shape, block, strict=True))
    assert scale.shape == zero_point.shape == counts
    assert (scale.dtype, zero_point.dtype) == (scale_dtype, torch.int32)
    assert (zeros == 0).all()
    step = per_value(scale.double(), x, block)
    allowed = (
        x.double().abs() / 8 + step / 512 if dtype in FLOAT8 else step / 2 + x.double().abs() * 1e-6
    )
    assert ((values.double() - x.double()).abs() <= allowed * (1 + 1e-4)).all()


@pytest.mark.parametrize("dtype", [torch.uint8, *FLOAT8])
def test_shape_rule_and_keepdim(path, dtype):
    x = torch.randn(10, 20)
    kept = gq.choose_qparams(x, (10, 4), dtype=dtype)
    dropped = gq.choose_qparams(x, (10, 4), dtype=dtype, keepdim=False)
    assert [one.shape for one in (*kept, *dropped)] == [(1, 5), (1, 5), (5,), (5,)]
    assert gq.choose_qparams(x, dtype=dtype)[0].shape == (1, 1)
    assert gq.choose_qparams(x, (1, -1), dtype=dtype, keepdim=False)[0].shape == (10,)
    inferred = gq.quantize_tensor(x, *kept, dtype=dtype)
    assert_same_bits(inferred, gq.quantize_tensor(x, *dropped, dtype=dtype, block_size=(10, 4)))


@pytest.mark.parametrize("size", [4, 5, 8])
def test_a_block_is_remembered_and_never_guessed(size):
    x = torch.logspace(-2, 2, 10)
    scale, zero_point = gq.choose_qparams(x, (size,))
    codes = gq.quantize_tensor(x, scale, zero_point)
    assert torch.equal(codes, gq.quantize_tensor(x, scale, zero_point, block_size=(size,)))
    values = gq.dequantize_tensor(codes, scale, zero_point)
    assert ((values - x).abs() <= scale.repeat_interleave(size)[:10] / 2 + 1e-6).all()


def test_a_block_that_several_sizes_would_explain_is_refused():
    x = torch.randn(10)
    scale, zero_point = (part.clone() for part in gq.choose_qparams(x, (8,)))
    for convert, values in ((gq.quantize_tensor, x), (gq.dequantize_tensor, x.byte())):
        with pytest.raises(gq.GraphQuantError, match="pass block_size"):
            convert(values, scale, zero_point)


@pytest.mark.parametrize(("sign", "expected"), [(-1, 255), (1, 0)])
def test_the_range_holds_zero(path, sign, expected):
    x = sign * torch.arange(15.0, 23)
    scale, zero_point = gq.choose_qparams(x)
    assert (scale.item(), zero_point.item()) == (torch.tensor(22 / 255).item(), expected)
    back = gq.dequantize_tensor(gq.quantize_tensor(x, scale, zero_point), scale, zero_point)
    assert (back - x).abs().max() <= scale / 2


@pytest.mark.parametrize(
    ("options", "scale", "zero_point"),
    [
        ({}, 4 / 255, 64),
        ({"dtype": torch.int8}, 4 / 255, -64),
        ({"reduce_range": True}, 4 / 127, 32),
        ({"dtype": torch.uint4}, 4 / 15, 4),
        ({"quant_min": 2, "quant_max": 10}, 0.5, 4),
        ({"symmetric": True}, 3 / 127.5, 128),
        ({"symmetric": True, "dtype": torch.int8}, 3 / 127.5, 0),
        ({"symmetric": True, "dtype": torch.int8, "quant_min": -127}, 3 / 127, 0),
        ({"dtype": torch.float8_e4m3fn}, 3 / 448, 0),
        ({"dtype": torch.float8_e5m2}, 3 / 57344, 0),
        ({"eps": 0.5}, 0.5, 2),
    ],
)
def test_known_values(path, options, scale, zero_point):
    found = gq.choose_qparams(torch.tensor([-1.0, 3.0]), **options)
    assert (found[0].item(), found[1].item()) == (torch.tensor(scale).item(), zero_point)


@st.composite
def finite_tensors(draw):
    dtype = draw(st.sampled_from([*FLOATS, torch.int8, torch.int32, torch.int64]))
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        edges = st.sampled_from([0.0, info.max, -info.max, info.tiny, -info.tiny * info.eps])
        values = edges | st.floats(-info.max, info.max) | st.floats(-info.tiny, info.tiny)
    else:
        values = st.integers(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return torch.tensor(draw(st.lists(values, min_size=1, max_size=12)), dtype=dtype)


@given(
    finite_tensors(),
    st.sampled_from(FLOATS),
    st.sampled_from([None, 0, 1e-45, 1e-6]),
    st.booleans(),
)
def test_scale_and_reciprocal_are_finite_and_positive(path, x, scale_dtype, eps, symmetric):
    low, high = min(x.min().item(), 0), max(x.max().item(), 0)
    options = {"scale_dtype": scale_dtype, "eps": eps, "symmetric": symmetric}
    if (max(-low, high) if symmetric else high / 2 - low / 2) / 127.5 > torch.finfo(
        scale_dtype
    ).max:
        with pytest.raises(gq.GraphQuantError, match="too wide for scale_dtype"):
            gq.choose_qparams(x, **options)
        return
    scale, zero_point = gq.choose_qparams(x, **options)
    for value in (scale, scale.float() if x.dtype in FLOATS[:3] else scale.double()):
        assert 0 < value < math.inf
        assert 0 < 1 / value < math.inf
    codes = gq.quantize_tensor(x, scale, zero_point)
    assert gq.dequantize_tensor(codes, scale, zero_point).isfinite().all()


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_floor_is_no_higher_than_needed(path, dtype):
    scale, _ = gq.choose_qparams(torch.zeros(3, dtype=dtype), scale_dtype=dtype)
    assert (1 / scale).isfinite()
    assert (1 / scale.nextafter(torch.zeros_like(scale))).isinf()


def test_a_tiny_range_uses_all_its_codes(path):
    x = torch.linspace(-1e-6, 1e-6, 2000)
    assert len(gq.quantize_tensor(x, *gq.choose_qparams(x)).unique()) == 256


@given(
    st.sampled_from([math.nan, -math.nan, math.inf, -math.inf]),
    st.integers(0, 69),
    st.sampled_from(FLOATS),
    st.booleans(),
)
def test_a_non_finite_block_gets_nan_and_spares_the_rest(path, bad, place, dtype, symmetric):
    x = torch.randn(3, 70).to(dtype)
    clean = gq.choose_qparams(x, (1, 70), symmetric=symmetric)
    x[1, place] = bad
    scale, zero_point = gq.choose_qparams(x, (1, 70), symmetric=symmetric)
    assert scale[1].isnan()
    assert_same_bits((scale[::2], zero_point[::2]), (clean[0][::2], clean[1][::2]))
    back = gq.dequantize_tensor(gq.quantize_tensor(x, scale, zero_point), scale, zero_point)
    assert back.isnan().all(1).tolist() == [False, True, False]


def test_ties_round_to_even(path):
    x = torch.tensor([0.5, 1.5, 2.5, -0.5, -1.5] * 30)
    assert gq.quantize_tensor(x, 1.0, 3).tolist() == [3, 5, 5, 3, 1] * 30


@pytest.mark.parametrize(("block", "shape"), [(None, (1, 1)), ((1, 4), (0, 2)), ((-1, 4), (1, 2))])
def test_empty(path, block, shape):
    x = torch.zeros(0, 8)
    scale, zero_point = gq.choose_qparams(x, block)
    assert scale.shape == shape
    assert (scale > 0).all()
    assert gq.quantize_tensor(x, scale, zero_point).shape == (0, 8)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"block_size": (2,)}, "one entry for each axis"),
        ({"block_size": (0, 2)}, "positive"),
        ({"dtype": torch.float32}, "cannot quantize to"),
        ({"quant_min": 5, "quant_max": 5}, "quant_min"),
        ({"quant_max": 300}, "quant_max"),
        ({"eps": -1}, "eps"),
        ({"scale_dtype": torch.int32}, "scale_dtype"),
    ],
)
def test_bad_options(path, options, cause):
    with pytest.raises(gq.GraphQuantError, match=cause):
        gq.choose_qparams(torch.ones(2, 2), **options)
