"""Every op passes opcheck, takes any strides, and refuses bad arguments without a crash."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import graph_quant as gq
from graph_quant._support.compat import torch_ops
from graph_quant.config import TABLE, Scheme
from graph_quant.ops.spec import SPECS
from graph_quant.quant.weight import quantize_weight
from helpers import assert_close, assert_same_bits, on_every_path, ops, run_python


def examples():
    torch.manual_seed(0)
    x, residual = torch.randn(2, 3, 40), torch.randn(2, 3, 32)
    qparams, fixed = ops.choose_qparams(x, [32]), ops.choose_qparams(x)
    codes = (ops.quantize(x, *qparams, [32]), *qparams)
    layer = (*quantize_weight(torch.randn(32, 40), Scheme(group_size=32)), torch.randn(32), 40)
    more = [*quantize_weight(torch.randn(32, 40), Scheme(group_size=32)), None]
    hidden = (*quantize_weight(torch.randn(40, 10), Scheme("uint4")), torch.randn(40))
    states, real = torch.randn(2, 3, 10), torch.arange(3) < torch.tensor([[2], [1]])
    by_position = ops.choose_qparams(x, [-1])
    taps = (*quantize_weight(torch.randn(64, 40), Scheme(activations="token")), torch.randn(32), 40)
    stage = ("relu_last", residual, [*(torch.rand(3, 32) + 1), None], 1e-3)
    convolution = (*taps, [2], [1], [1, 0], [1], 1, False, *stage)
    return {
        "convolution": (
            ops.quantize(x, *by_position, [-1]),
            *by_position,
            *convolution,
            torch.float32,
        ),
        "dynamic_convolution": (x, *convolution, torch.rand(5, 8) + 1),
        "float_convolution": (
            x,
            torch.randn(32, 10, 2),
            torch.randn(32),
            *([2], [1], [1, 0], [1], 4),
            *stage,
        ),
        "pool": (x.view(2, 3, 5, 8), "mean", [2, 3], [2, 1], [1, 1], True),
        "activate": (x, "leaky_relu(0.1)"),
        "experts": (
            x,
            *layer[:3],
            torch.randn(2, 16),
            *(40, 32, "relu", torch.rand(5, 8) + 1, 2),
            torch.tensor([[0, 1, 2], [1, 1, 0]]),
        ),
        "choose_qparams": (x, [2, 16], 0, 255, False, 0.0, torch.float16),
        "choose_qparams_per_tensor": (x, False),
        "quantize": (x, *qparams, [32], 0, 255, torch.uint8),
        "dequantize": (*codes, [32], torch.float32),
        "linear": (*codes, *layer, 32, *stage[:2], torch.float32, None, *stage[2:]),
        "linear_quantize": (*codes, *layer, 32, "relu_gate", 16, more),
        "dynamic_linear": (x, *layer, 32, "relu_gate", residual, more),
        "static_linear": (x, *fixed, *layer, "relu", None, more),
        "embedding": (
            torch.tensor([[1, 4]]),
            *quantize_weight(torch.randn(5, 9), TABLE),
            None,
            9,
            None,
        ),
        "norm_quantize": (x, torch.randn(40), torch.randn(40), 1e-5, True, 32, True),
        "norm": (x, torch.randn(40), torch.randn(40), 1e-5, True),
        "rotate": (x, torch.rand(5, 8) + 1, False, torch.float32),
        "rope": (x, torch.randn(1, 3, 8), torch.randn(1, 3, 8)),
        "append": (torch.randn(2, 3, 5, 4), torch.randn(2, 3, 1, 4)),
        "pack_pages": ([x, x[:1]], [x + 1, x[1:]], False),
        "adjust_scores": (
            x[0],
            torch.randint(40, (3, 5)),
            torch.tensor([1.2, 0.7, 9, 0.9, 0.1], dtype=torch.float64),
            torch.tensor([[4, 0, 9], [5, 0, 2]]),
        ),
        "draw_tokens": (x[0], torch.arange(3), torch.arange(3)),
        "pack_rows": (x, real),
        "unpack_rows": (x[:1], real),
        "attention": (
            *(x, x + 1, x + 2, torch.rand(2, 1, 3, 3) < 0.7, 8, 0.3, False),
            *(False, None, False, 2.0, torch.randn(1, 5, 1, 1)),
        ),
        "recurrent": (
            x.flatten(0, 1),
            torch.tensor([3, 2, 1]),
            *states,
            *hidden,
            "lstm",
            False,
            32,
        ),
    }


EXAMPLES = examples()


def call(name, **changes):
    op = getattr(ops, name).default
    names = [argument.name for argument in torch_ops.schema(op).arguments]
    return op(*(dict(zip(names, EXAMPLES[name], strict=False)) | changes).values())


def test_python_numbers_are_never_baked_into_a_trace():
    def scale(x):
        return x * ops.choose_qparams_per_tensor(x)[0]

    compiled = torch.compile(scale, backend="eager")
    for x in (torch.rand(4), torch.rand(4) * 9):
        assert_same_bits(compiled(x), scale(x))


# opcheck traces an op. The first gives Python numbers, and no traced graph holds the others.
UNTRACED = {"choose_qparams_per_tensor", "append", "decode", "hold", "pack_rows", "run"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", sorted({name for name, x in SPECS.items() if x.is_native} - UNTRACED)
)
def test_opcheck(name):
    results = torch.library.opcheck(getattr(ops, name).default, EXAMPLES[name])
    assert set(results.values()) == {"SUCCESS"}


def restrided(value):
    if isinstance(value, list):
        return list(map(restrided, value))
    if not isinstance(value, torch.Tensor) or value.dim() == 0:
        return value
    return value.repeat_interleave(2, -1).transpose(0, -1).contiguous().transpose(0, -1)[..., ::2]


@pytest.mark.parametrize("name", EXAMPLES)
def test_strides_do_not_matter(path, name):
    op = getattr(ops, name)
    assert_same_bits(op(*map(restrided, EXAMPLES[name])), op(*EXAMPLES[name]))


DTYPES = [
    torch.uint8,
    torch.int8,
    torch.int32,
    torch.int64,
    torch.bool,
    torch.float16,
    torch.float32,
    torch.float64,
    torch.complex64,
]


@st.composite
def damaged(draw, value):
    if isinstance(value, torch.Tensor):
        axis = draw(st.integers(0, value.dim() - 1))
        shape = draw(st.lists(st.integers(0, 5), max_size=5))
        options = [
            value.to(draw(st.sampled_from(DTYPES))),
            value.narrow(axis, 0, draw(st.integers(0, value.shape[axis]))).clone(),
            torch.cat([value, value], axis),
            value.unsqueeze(axis),
            value.flatten(),
            torch.ones(shape, dtype=value.dtype),
        ]
        return options[draw(st.integers(0, len(options) - 1))]
    if isinstance(value, list) and isinstance(value[0], torch.Tensor):
        index = draw(st.integers(0, len(value) - 1))
        item = draw(st.none() | damaged(value[index]))
        return [*value[:index], item, *value[index + 1 :]][: draw(st.sampled_from([3, 4, 4, 4]))]
    numbers = st.integers(-2, 70) | st.sampled_from([2**31, 2**62, 2**63 - 1, -(2**63)])
    by_type = {
        bool: st.booleans(),
        int: numbers,
        float: st.sampled_from([0.0, 1.0, 1e30]),
        str: st.sampled_from(["", "gru", "relu_gate", "_gate", "none"]),
        list: st.lists(numbers, max_size=4),
        torch.dtype: st.sampled_from(DTYPES),
    }
    return draw(by_type.get(type(value), st.none()))


@pytest.mark.parametrize("name", EXAMPLES)
@settings(max_examples=120)
@given(data=st.data())
def test_kernels_and_reference_refuse_the_same_damage(name, data):
    arguments = list(EXAMPLES[name])
    for index in data.draw(st.sets(st.integers(0, len(arguments) - 1), min_size=1, max_size=2)):
        arguments[index] = data.draw(damaged(arguments[index]))

    def outcome():
        try:
            result = getattr(ops, name)(*arguments)
        except RuntimeError:
            return "refused"
        results = result if isinstance(result, tuple) else [result]
        return [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else x for x in results]

    reference, *native = on_every_path(outcome)
    assert native == [reference] * len(native)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("dynamic_linear", {"x": torch.ones(2, 39)}, "last dimension.*40"),
        ("dynamic_linear", {"x": torch.ones(2, 3, 40).long()}, "floating-point dtype"),
        ("dynamic_linear", {"x": torch.ones(2, 3, 40, device="meta")}, "device"),
        ("dynamic_linear", {"weight": torch.ones(2, 9, 16, 4).char()}, "not a packed weight"),
        ("dynamic_linear", {"weight_blocks": torch.ones(2, 7, 1, 16).int()}, "weight_blocks"),
        ("dynamic_linear", {"weight_scale": torch.ones(32).half()}, "cast a model before"),
        ("dynamic_linear", {"bias": torch.ones(31)}, "bias"),
        ("dynamic_linear", {"in_features": 2**24 + 1}, "from 1 to 16777216"),
        ("dynamic_linear", {"activation": "swish"}, "unknown activation"),
        ("linear", {"zero_point": torch.full((2, 3, 2), 256)}, "zero_point must lie"),
        ("embedding", {"indices": torch.tensor([5])}, "index 5 is out of range"),
        ("embedding", {"indices": torch.tensor([-1])}, "index -1 is out of range"),
        ("experts", {"indices": torch.tensor([[0, 1, 3], [0, 0, 0]])}, "index 3 is out of range"),
        ("experts", {"count": 4}, "multiple of 16 channels"),
        ("recurrent", {"batch_sizes": torch.tensor([2, 3, 1])}, "batch_sizes"),
    ],
)
def test_errors_name_the_cause(path, name, changes, cause):
    with pytest.raises(RuntimeError, match=cause):
        call(name, **changes)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_float_dtypes_come_back_as_they_went_in(path, dtype):
    x = EXAMPLES["dynamic_linear"][0].to(dtype)
    assert_close(call("dynamic_linear", x=x), call("dynamic_linear", x=x.float()).to(dtype), 1e-9)


def test_results_need_no_gradient(path):
    assert not call("dynamic_linear", x=torch.randn(2, 3, 40, requires_grad=True)).requires_grad


@pytest.mark.slow
def test_the_switch_is_checked():
    with pytest.raises(gq.GraphQuantError, match="reference"), gq.use_kernels("avx9"):
        pass
    code = "from graph_quant.ops import native; print(native.current_path())"
    assert run_python(code, GRAPH_QUANT_KERNELS="reference").stdout.strip() == "reference"
    assert "not available" in run_python(code, check=False, GRAPH_QUANT_KERNELS="avx9").stderr


def test_the_switch_changes_which_code_runs(path):
    with pytest.raises(RuntimeError) as refusal:
        call("dynamic_linear", activation="swish")
    assert isinstance(refusal.value, gq.GraphQuantError) == (path == "reference")
