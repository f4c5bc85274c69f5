"""Each ATen op that has native steps, against torch, on every kind of tensor."""

import math
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

import graph_quant as gq
from graph_quant.ops import native
from graph_quant.passes import lower_to_program as lowering
from graph_quant.program.program import Slot
from graph_quant.program.running import bundled
from graph_quant.program.text import step_text
from helpers import assert_same_bits, ops, threads

FLOATS = [torch.float32] * 4 + [torch.float64, torch.bfloat16, torch.float16]
DTYPES = [*FLOATS, torch.int64, torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool]
SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 2.5])
# About two units in the last place of a 16-bit result, and a few of the others'.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 4e-6, torch.float16: 2e-3, torch.bfloat16: 2e-2}

sizes = st.sampled_from([0, 1, 1, 2, 2, 3, 3, 4, 5, 9, 17, 70])


def shapes(least=0, most=3):
    return st.lists(sizes, min_size=least, max_size=most)


class Case:
    """Draws tensors, and compares a function of them as native steps with torch's result."""

    def __init__(self, data):
        self.draw = data.draw
        torch.manual_seed(data.draw(st.integers(0, 99)))

    def one_of(self, *choices):
        return self.draw(st.sampled_from(choices))

    def axis(self, x):
        return self.draw(st.integers(-max(x.dim(), 1), max(x.dim(), 1) - 1))

    def tensor(self, shape, dtypes=DTYPES, finite=False):
        """Returns a tensor that may be transposed, have gaps, or hold NaN and infinities."""
        order = self.draw(st.permutations(range(len(shape))))
        gap = self.one_of(1, 1, 2)
        x = torch.randn([*(shape[axis] for axis in order), gap]) * 3
        dtype = self.one_of(*dtypes)
        if dtype.is_floating_point and not finite and self.one_of(False, True):
            x = x.where(torch.rand_like(x) > 0.3, SPECIAL[torch.randint(len(SPECIAL), x.shape)])
        x = x > 0 if dtype == torch.bool else (x if dtype.is_signed else x.abs()).to(dtype)
        return x[..., 0].permute([order.index(axis) for axis in range(len(shape))])

    def broadcasting(self, count, dtypes=DTYPES):
        shape = self.draw(shapes())
        ends = (shape[self.draw(st.integers(0, len(shape))) :] for _ in range(count))
        return [self.tensor([self.one_of(x, x, 1) for x in end], dtypes) for end in ends]

    def check(self, function, *inputs, exact=False, slack=1):
        """Returns whether native steps did the work. Inputs that torch refuses are passed over."""
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                expected = function(*inputs)
                graph = make_fx(lambda *x: function(*x), pre_dispatch=self.one_of(True, False))(
                    *inputs
                )
        except (RuntimeError, IndexError, ValueError, TypeError):
            return False
        program = lowering.lower_to_program(graph.graph, native_steps=True)
        weights = [getattr(graph, name) for name in program.weights.values()]
        path = self.one_of(*native.available_paths())
        with gq.use_kernels(path), threads(2), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = bundled(program).run(*inputs, *weights)
        pairs = zip(
            *(x if isinstance(x, tuple | list) else [x] for x in (found, expected)), strict=True
        )
        for a, b in pairs:
            tolerance = 0 if exact else slack * TOLERANCES.get(b.dtype, 0)
            torch.testing.assert_close(a, b, rtol=tolerance, atol=tolerance, equal_nan=True)
            assert a.is_contiguous() or not b.is_contiguous()
        return any(step.is_native for step in program.steps)


def cases(examples):
    """Runs a test on random cases. It returns whether one ran natively, as some must."""

    def decorate(test):
        def run(name, monkeypatch):
            monkeypatch.setattr(lowering, "_is_worthwhile", _reads_a_tensor)
            monkeypatch.setattr(lowering, "passing_gradients", lambda graph: set())
            were_native = []

            @settings(max_examples=examples)
            @given(st.data())
            def each(data):
                were_native.append(test(Case(data), name))

            each()
            assert any(were_native)

        return run

    return decorate


def _reads_a_tensor(stretch, translator):
    steps = [step.args for x in stretch.values() if x for step in x.steps]
    return any(x not in stretch for x in translator.sources(steps))


def each_of(functions):
    return pytest.mark.parametrize(
        "name", functions.split() if isinstance(functions, str) else functions
    )


EXACT_UNARY = "abs bitwise_not ceil clone floor isinf isnan logical_not neg relu round sign trunc"
UNARY = {
    **{x: getattr(torch, x) for x in EXACT_UNARY.split()},
    **{x: getattr(torch, x) for x in "cos erf exp expm1 log log1p log2 reciprocal".split()},
    **{x: getattr(torch, x) for x in "rsqrt sigmoid sin sqrt square tanh zeros_like".split()},
    **{x: getattr(F, x) for x in "elu gelu hardsigmoid hardswish hardtanh leaky_relu".split()},
    **{x: getattr(F, x) for x in "logsigmoid mish relu6 silu softplus".split()},
    **{f"pow {n}": lambda x, n=n: x**n for n in (2, 3, -2, 0.5, -0.5, 1.7, 0, -1)},
    "power of 2": lambda x: 2**x,
    "clamp": lambda x: x.clamp(-1, 2),
    "clamp_min": lambda x: x.clamp_min(0.5),
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "a long chain": lambda x: sum((x * n + 1).abs() for n in range(12)),
}


@each_of(UNARY)
@cases(14)
def test_a_function_of_one_tensor(case, name):
    (x,) = case.broadcasting(1)
    if "gelu" in name:
        # ATen's own kernels disagree on an infinity.
        x = x.nan_to_num(math.nan, 1e4, -1e4) if x.is_floating_point() else x
    # A result that nothing reads natively may come straight from torch.
    return case.check(lambda x: UNARY[name](x).clone(), x, exact=name in EXACT_UNARY.split())


BINARY = {
    **{x: getattr(torch, x) for x in "add sub rsub mul div eq ne lt le gt ge".split()},
    **{x: getattr(torch, x) for x in "maximum minimum remainder fmod floor_divide".split()},
    **{x: getattr(torch, x) for x in "bitwise_and bitwise_or bitwise_xor".split()},
    **{x: getattr(torch, x) for x in "logical_and logical_or logical_xor".split()},
    "alpha": lambda a, b: torch.add(a, b, alpha=3),
    "trunc": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "pow": torch.pow,
    "type_as": lambda a, b: (a * 1).abs().nan_to_num(0, 9, 9).type_as(b),
}


@each_of(BINARY)
@cases(30)
def test_a_function_of_two_operands(case, name):
    a, b = case.broadcasting(2)
    number = case.one_of(None, None, None, 2, 3, 0.3, True)
    is_exact = name not in ("alpha", "pow", "div") and "remainder" not in name
    if number is None:
        return case.check(BINARY[name], a, b, exact=is_exact)
    return case.check(lambda a: BINARY[name](a, number), a, exact=is_exact)


CHOICES = {
    "where": torch.where,
    "where with a number": lambda mask, a, b: torch.where(mask, a, 0.5) + b,
    "masked_fill": lambda mask, a, b: (a + b * mask).masked_fill(mask, -math.inf),
    "addcmul": lambda mask, a, b: torch.addcmul(a, b, mask.to(b.dtype), value=2),
}


@each_of(CHOICES)
@cases(40)
def test_a_choice_by_a_mask(case, name):
    mask, a, b = case.broadcasting(3)
    return case.check(CHOICES[name], mask > 0, a, b)


REDUCTIONS = {
    **{x: getattr(torch, x) for x in "sum mean amax amin var std any all".split()},
    **{x: getattr(torch, x) for x in "max min argmax argmin".split()},
    "biased var": lambda x, axes, keepdim: x.var(axes, keepdim=keepdim, correction=0),
    "float sum": lambda x, axes, keepdim: x.sum(axes, keepdim, dtype=torch.float32),
    **{
        f"norm {p}": lambda x, axes, keepdim, p=p: torch.linalg.vector_norm(x, p, axes, keepdim)
        for p in (1, 2, math.inf)
    },
}


@each_of(REDUCTIONS)
@cases(30)
def test_a_reduction(case, name):
    x = case.tensor(case.draw(shapes()))
    axes = case.one_of(case.axis(x), case.axis(x), (case.axis(x), case.axis(x)), None)
    keepdim = case.one_of(False, True)
    return case.check(lambda x: REDUCTIONS[name](x, axes, keepdim=keepdim), x, slack=10)


ALONG_AN_AXIS = {
    "softmax": torch.softmax,
    "log_softmax": torch.log_softmax,
    "cumsum": torch.cumsum,
    "glu": F.glu,
    "normalize": lambda x, axis: F.normalize(x, dim=axis),
    "topk": lambda x, axis: x.topk(min(2, x.shape[axis]), axis).values,
    "least k": lambda x, axis: x.gather(axis, x.topk(x.shape[axis], axis, largest=False).indices),
}


@each_of(ALONG_AN_AXIS)
@cases(30)
def test_a_function_along_an_axis(case, name):
    x = case.tensor(case.draw(shapes()))
    axis = case.axis(x)
    return case.check(
        lambda x: ALONG_AN_AXIS[name](x, axis), x, slack=10 if name == "cumsum" else 2
    )


# Each takes a tensor with six channels, and a small number.
ON_CHANNELS = {
    "avg_pool1d": lambda x, n: F.avg_pool1d(x.flatten(2), 3, n, 1, count_include_pad=n == 2),
    "max_pool2d": lambda x, n: F.max_pool2d(x, (2, 3), n, (1, 0)),
    "avg_pool2d": lambda x, n: F.avg_pool2d(x, n, ceil_mode=True),
    "whole maximum": lambda x, n: F.adaptive_max_pool2d(x, 1) + F.adaptive_max_pool1d(x[0], 1),
    "group_norm": lambda x, n: F.group_norm(x, n, x[0, :, 0, 0], x[0, :, 0, 1] if n > 1 else None),
    "selu": lambda x, n: F.selu(x),
}


@each_of(ON_CHANNELS)
@cases(12)
def test_a_pooling_or_a_group_norm(case, name):
    x, number = torch.randn(2, 6, case.one_of(3, 8), case.one_of(4, 7)), case.one_of(1, 2, 3)
    x = x.contiguous(memory_format=case.one_of(torch.channels_last, torch.contiguous_format))
    return case.check(lambda x: ON_CHANNELS[name](x, number), x, slack=10)


@each_of("group_norm")
@cases(12)
def test_many_positions_with_their_channels_last(case, name):
    x = (torch.randn(2, case.one_of(128, 129, 700), 6) + torch.arange(6.0) * 3).mT
    groups = case.one_of(1, 2, 6)
    return case.check(lambda x: F.group_norm(x, groups), x, slack=50)


# Each takes a tensor, two of its axes, and a small number.
COPIES = {
    "cat": lambda x, a, b, n: torch.cat([x, x[:0].flatten(), x.float(), x.flip(b)], a),
    "stack": lambda x, a, b, n: torch.stack([x, x.flip(b)], a),
    "pad": lambda x, a, b, n: F.pad(x, [n, 1, 2, 0][: 2 * min(x.dim(), 2)], value=2),
    "roll": lambda x, a, b, n: x.roll([n, 1], [a, b]),
    "flip": lambda x, a, b, n: x.flip(list({a % max(x.dim(), 1), b % max(x.dim(), 1)})),
    "repeat": lambda x, a, b, n: x.repeat(2, *[abs(n)] * x.dim()),
    "diff": lambda x, a, b, n: (x.diff(dim=a), x.diff(dim=a, prepend=x.flip(b), append=x)),
    "tile": lambda x, a, b, n: x.tile([2]),
    "expand": lambda x, a, b, n: x.unsqueeze(a).expand(2, *[-1] * (x.dim() + 1)).clone(),
    "slice": lambda x, a, b, n: x.movedim(a, 0)[n : n + 7 : 2].clone(),
    "narrow": lambda x, a, b, n: x.narrow(a, n, 1).clone(),
    "select": lambda x, a, b, n: x.select(a, n).clone(),
    "chunk": lambda x, a, b, n: [part.clone() for part in x.chunk(3, a)],
    "split": lambda x, a, b, n: [part.clone() for part in x.split(4, a)],
    "unbind": lambda x, a, b, n: torch.stack(x.unbind(a), b),
    "squeeze": lambda x, a, b, n: (x.squeeze(a).clone(), x.squeeze().clone()),
    "reshape": lambda x, a, b, n: x.transpose(a, b).reshape(*x.shape[::-1], 1).clone(),
    "triangles": lambda x, a, b, n: (x.tril(n), x.triu(n)),
    "arange": lambda x, a, b, n: x.flatten()[:1] * torch.arange(n, 9, 0.75 if a else 2),
    "full": lambda x, a, b, n: torch.cat([x.flatten(), x.new_full([2], 3), torch.ones(abs(n))]),
}


@each_of(COPIES)
@cases(20)
def test_a_copy(case, name):
    x = case.tensor(case.draw(shapes()))
    numbers = case.axis(x), case.axis(x), case.one_of(-2, -1, 0, 1, 3)
    return case.check(lambda x: COPIES[name](x, *numbers), x, exact=True)


GATHERS = {
    "index": lambda x, at: x[:, at - 1],
    "two indices": lambda x, at: x[at.flatten()[:1] % len(x), at],
    "index_select": lambda x, at: x.index_select(1, at.flatten()),
    "gather": lambda x, at: x.gather(1, at.flatten()[None, :, None].expand(len(x), -1, 1)),
    "scatter": lambda x, at: x.scatter(1, at.long().flatten()[None, :, None].expand(2, -1, 1), 3),
    "embedding": lambda x, at: F.embedding(at, x[0]),
}


@each_of(GATHERS)
@cases(20)
def test_a_gather(case, name):
    x = case.tensor([3, 5, case.draw(sizes)])
    at = torch.randint(5, case.draw(shapes(0, 2)), dtype=case.one_of(torch.int64, torch.int32))
    return case.check(GATHERS[name], x, at, exact=True)


PRODUCTS = {
    "matmul": lambda a, b: a @ b,
    "broadcast": lambda a, b: a[:, None] @ b,
    "vectors": lambda a, b: (a @ b.sum((0, 2)), a.sum((0, 1)) @ b),
    "linear": lambda a, b: F.linear(a, b.sum(0).T, b.sum((0, 1))),
    "baddbmm": lambda a, b: torch.baddbmm(b.sum(1, True), a, b),
    "einsum": lambda a, b: (torch.einsum("bik,bkj->jbi", a, b), torch.einsum("bik,bkj->ij", a, b)),
}


@each_of(PRODUCTS)
@cases(25)
def test_a_product(case, name):
    batch, rows, depth, columns = case.one_of(0, 1, 2, 3), *case.draw(shapes(3, 3))
    shapes_of_both = [batch, rows, depth], [batch, depth, columns]
    a, b = (case.tensor(shape, [torch.float32], finite=True) for shape in shapes_of_both)
    return case.check(PRODUCTS[name], a, b, slack=100)


@each_of("plain causal boolean added")
@cases(40)
def test_attention(case, name):
    outer = case.draw(st.lists(st.sampled_from([1, 2, 3]), max_size=3))
    queries, keys, size, value_size = (case.one_of(1, 3, 9, 17) for _ in range(4))

    def tensor(*ends):
        shape = [*(case.one_of(x, x, 1) for x in outer), *ends]
        return case.tensor(shape, [torch.float32], finite=True) / 3

    def attend(q, k, v, bias):
        mask = {"boolean": bias > -1, "added": bias}.get(name)
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=name == "causal", scale=scale
        )

    scale, bias = case.one_of(None, 0.3), torch.randn(case.one_of(1, queries), keys)
    tensors = tensor(queries, size), tensor(keys, size), tensor(keys, value_size)
    return case.check(attend, *tensors, bias, slack=10)


NORMS = {
    "layer_norm": lambda x, w: F.layer_norm(x.movedim(1, -1), w.shape, w, -w),
    "batch_norm": lambda x, w: F.batch_norm(x, w, w * w + 1, -w, w),
    "prelu": F.prelu,
    "pooling": lambda x, w: F.adaptive_avg_pool1d(x, 1) * 2,
}


@each_of(NORMS)
@cases(15)
def test_a_function_of_channels(case, name):
    x = case.tensor([case.draw(sizes), 9, case.draw(sizes)], FLOATS, finite=True)
    return case.check(NORMS[name], x, torch.randn(9).to(x.dtype), slack=5)


@each_of("sum mean max")
@cases(30)
def test_a_bag(case, name):
    table = case.tensor([6, case.one_of(1, 5, 70)], [torch.float32], finite=True)
    indices = torch.randint(6, [case.draw(sizes)])
    offsets = torch.tensor(
        [0, *sorted(torch.randint(len(indices) + 1, [3]).tolist()), len(indices)]
    )
    options = {"mode": name, "padding_idx": case.one_of(None, 2, -1)}
    if case.one_of(False, True):
        return case.check(
            lambda x, table: F.embedding_bag(x, table, **options),
            indices.repeat(2, 1),
            table,
            slack=10,
        )
    options["include_last_offset"] = case.one_of(False, True)

    def bag(indices, table, offsets, factors):
        factors = factors if name == "sum" else None
        return F.embedding_bag(indices, table, offsets, per_sample_weights=factors, **options)

    return case.check(bag, indices, table, offsets, torch.randn(len(indices)), slack=10)


def run_step(name, *operands, inputs):
    steps = [step_text(len(inputs), "inputs"), step_text(1, name, operands)]
    return ops.run("".join([*steps, step_text(0, "return", [Slot(len(inputs))])]), inputs, [])[0]


X, AT = Slot(0), Slot(1)


@pytest.mark.parametrize(
    "step",
    [
        ("sum", X, [1], False),
        ("var", X, [1], False, 1.0),
        ("softmax", X, 1),
        ("log_softmax", X, 1),
        ("erf", X),
        ("exp", X),
    ],
    ids=str,
)
def test_a_row_has_the_same_bits_whatever_the_other_rows_and_the_threads_are(step):
    x = torch.randn(300, 1001)
    with threads(3):
        whole = run_step(*step, inputs=[x])
    assert_same_bits(run_step(*step, inputs=[x[7:8]]), whole[7:8])


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (("index", X, 0, [AT], True), "out of range"),
        (("gather", X, 1, AT), "out of range"),
        (("scatter", X, 1, AT, 1), "out of range"),
        (("embedding_bag", AT, None, "sum", None, -1, False, X, None, None, 4), "out of range"),
        (("top_indices", X, 5, 1, True), "out of range"),
        (("sum", X, [2], False), "out of range"),
        (("floor_divide", AT, 0), "divided by zero"),
        (("add", X, AT), "do not broadcast"),
        (("matmul", X, X), "cannot be multiplied"),
        (("repeat", X, [2**40, 2**40]), "too large"),
        (("read_memory", None, 0, 1), "only decode"),
    ],
    ids=str,
)
def test_a_step_refuses_operands_that_it_cannot_take(step, cause):
    with pytest.raises(RuntimeError, match=cause):
        run_step(*step, inputs=[torch.randn(3, 4), torch.tensor([[0, 4]])])


@pytest.mark.parametrize("name", "cos erf exp expm1 log log1p sin".split())
def test_a_function_is_within_a_few_units_in_the_last_place(path, name):
    x = torch.cat([torch.linspace(-9, 9, 40_001), torch.logspace(-30, 30, 6001)])
    expected = getattr(torch, name)(x.double()).float()
    # Near its roots, a sine is only as exact as its argument.
    atol = 1e-7 if name in ("cos", "sin") else 0
    found = run_step(name, X, inputs=[x])
    torch.testing.assert_close(found, expected, rtol=5e-7, atol=atol, equal_nan=True)


def test_softmax_and_sigmoid_keep_small_values_and_reach_zero_as_in_torch(path):
    x = torch.tensor([[0.0, -1, -30, -60, -80, -200, -1e9, -math.inf] * 3])
    pairs = [(("softmax", X, 1), x.softmax(1)), (("activate", X, "sigmoid"), x.sigmoid())]
    for step, expected in pairs:
        torch.testing.assert_close(run_step(*step, inputs=[x]).log(), expected.log())
