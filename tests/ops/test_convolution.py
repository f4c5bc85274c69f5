"""The convolution's kernels against its reference, and the reference against torch's."""

import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn import functional

from graph_quant.config import Scheme
from graph_quant.ops import stock_ops
from graph_quant.ops.geometry import Window, tap_rows
from graph_quant.quant.weight import QuantizedWeight
from helpers import assert_close, assert_same_bits, on_every_path, ops, threads

FUNCTIONS = {
    False: (functional.conv1d, functional.conv2d),
    True: (functional.conv_transpose1d, functional.conv_transpose2d),
}


class Case:
    def __init__(self, kernel, inputs, outputs, sizes, transposed=False, batch=(2,), **options):
        groups, self.options = options.get("groups", 1), options
        shape = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
        self.weight, self.bias = torch.randn(*shape, *kernel), torch.randn(outputs * groups)
        self.x = torch.randn(*batch, inputs * groups, *sizes)
        self.window, self.axis = Window.of(kernel, options, transposed), -len(kernel) - 1
        scheme = Scheme(activations="token", rotation=128).fitted(inputs)
        self.stored = QuantizedWeight.of(tap_rows(self.weight, groups, transposed), scheme)

    def expected(self):
        function = FUNCTIONS[self.window.transposed][len(self.window.kernel) - 1]
        return function(self.x, self.weight, self.bias, **self.options).movedim(self.axis, -1)

    def found(self, x=None, **stage):
        x, groups = (self.x if x is None else x).movedim(self.axis, -1), self.window.groups
        x = x.unflatten(-1, (groups, -1)) if groups > 1 else x
        layer = (*self.stored.packed, self.bias, x.shape[-1], *self.window)
        return ops.dynamic_convolution(x, *layer, rotation=self.stored.rotation, **stage)


@st.composite
def cases(draw):
    rank, transposed = draw(st.integers(1, 2)), draw(st.booleans())

    def per_axis(low, high):
        return [draw(st.integers(low, high)) for _ in range(rank)]

    options = {"stride": per_axis(1, 3), "padding": per_axis(0, 3), "dilation": per_axis(1, 3)}
    if transposed:
        options["output_padding"] = [draw(st.integers(0, n - 1)) for n in options["stride"]]
    channels = (draw(st.sampled_from(x)) for x in ([1, 3, 7, 32, 40, 130], [1, 5, 16, 27, 64, 83]))
    batch = draw(st.sampled_from([(), (1,), (3,)]))
    kernel, groups = per_axis(1, 4), draw(st.integers(1, 3))
    case = Case(kernel, *channels, per_axis(1, 13), transposed, batch, groups=groups, **options)
    try:
        assume(case.expected().numel())
    except RuntimeError:
        assume(False)
    return case


@given(cases())
def test_every_path_gives_the_references_bits_and_is_close_to_torch(case):
    expected, results = case.expected(), on_every_path(case.found)
    # Each product has unit variance and an error of about 1%, whatever the sum comes to.
    products = case.stored.form.in_features * math.prod(case.window.kernel)
    torch.testing.assert_close(results[0], expected, rtol=0, atol=0.08 * math.sqrt(products))
    # A few outputs may all be near zero by chance.
    if expected.numel() > 30:
        assert_close(results[0], expected, 0.025)
    for result in results:
        assert_same_bits(result, results[0])


@given(
    cases(), st.sampled_from(["relu", "relu_last"]), st.lists(st.booleans(), min_size=4, max_size=4)
)
def test_the_output_stage(case, activation, present):
    plain = case.found()
    parts = torch.rand(4, plain.shape[-1]) + 0.5
    residual, norm = (
        torch.randn_like(plain) * 9,
        [x if given else None for x, given in zip(parts, present, strict=True)],
    )
    mean, variance, gain, shift = (
        x if x is not None else y for x, y in zip(norm, (0, 0.9, 1, 0), strict=True)
    )
    y = (plain - mean) / (variance + 0.1) ** 0.5 * gain + shift
    expected = y.relu() + residual if activation == "relu" else (y + residual).relu()
    results = on_every_path(
        lambda: case.found(activation=activation, residual=residual, norm=norm, eps=0.1)
    )
    torch.testing.assert_close(results[0], expected, rtol=1e-5, atol=1e-4)
    for result in results:
        assert_same_bits(result, results[0])


@pytest.mark.parametrize("transposed", [False, True])
def test_neither_the_batch_nor_the_threads_change_a_bit(transposed):
    case = Case([3, 3], 64, 150, [19, 23], transposed, (3,), stride=2, padding=1)
    case.x[1] *= 1000
    with threads(1):
        alone = torch.cat([case.found(x[None]) for x in case.x])
    with threads(4):
        assert_same_bits(case.found(), alone)


def test_a_position_spoils_only_the_outputs_that_see_it(path):
    case = Case([3], 32, 16, [12], padding=1)
    before = case.found()
    case.x[0, 5, 6], case.x[1, 0, 0] = math.nan, 1e20
    after = case.found()
    assert after[0, 5:8].isnan().all()
    for untouched in ((0, slice(5)), (0, slice(8, None)), (1, slice(2, None))):
        assert_same_bits(after[untouched], before[untouched])


def test_zeros_give_the_bias_and_an_empty_batch_nothing(path):
    case = Case([3, 2], 32, 20, [5, 5])
    assert_same_bits(case.found(case.x * 0), case.bias.expand(2, 3, 4, 20))
    assert case.found(case.x[:0]).shape == (0, 3, 4, 20)


def test_an_input_that_does_not_fit(path):
    case = Case([3], 3, 16, [2])
    with pytest.raises(RuntimeError, match="size 2 is too short for a kernel that spans 3"):
        case.found()
    with pytest.raises(RuntimeError, match="1 spatial axes and 1 group"):
        ops.dynamic_convolution(torch.ones(1, 9, 4), *case.stored.packed, None, 3, *case.window)


@given(st.data(), st.integers(1, 3), st.sampled_from([Scheme(), Scheme("uint4", "token")]))
def test_a_linear_over_patches_gives_the_bits_of_one_over_their_copy(data, rank, scheme):
    def per_axis(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    kernel, channels = per_axis(1, 4), data.draw(st.sampled_from([1, 3, 20]))
    options = {"stride": per_axis(1, 3), "padding": per_axis(0, 2), "dilation": per_axis(1, 2)}
    x = torch.randn(*data.draw(st.sampled_from([(), (2,)])), channels, *per_axis(7, 11))
    if data.draw(st.booleans()):
        x = x.movedim(-rank - 1, -1).contiguous().movedim(-1, -rank - 1)
    weight, window = torch.randn(19, channels, *kernel), Window.of(kernel, options, False).by_axis
    rows, matrix = stock_ops.patches(x, window), weight.flatten(1)
    convolved = getattr(functional, f"conv{rank}d")(x, weight, **options)
    assert_close(rows @ matrix.T, convolved.movedim(-rank - 1, -1), 1e-5)
    layer = (
        *QuantizedWeight.of(matrix, scheme).packed,
        None,
        matrix.shape[1],
        scheme.activation_group,
    )
    for found in on_every_path(lambda: ops.dynamic_linear(x, *layer, window=window)):
        assert_same_bits(found, ops.dynamic_linear(rows, *layer))


@pytest.mark.parametrize(
    "window", [[3, 1, 0, 0], [3, 0, 0, 0, 1], [9, 1, 0, 0, 1], [2, 1, 0, 0, 1]]
)
def test_a_window_that_does_not_fit(path, window):
    stored = QuantizedWeight.of(torch.randn(4, 9), Scheme())
    with pytest.raises(RuntimeError, match=r"axes of window|out of range|too short|4 channels"):
        ops.dynamic_linear(torch.ones(2, 3, 8), *stored.packed, None, 9, window=window)


@given(
    st.lists(st.sampled_from([1, 2, 5, 17, 70]), min_size=4, max_size=4), st.permutations(range(4))
)
def test_a_copy_that_moves_axes(sizes, order):
    x = torch.randn(2, *sizes[1:]).permute(order)
    text = "1 inputs;1 contiguous %0;0 return %1;"
    for found in on_every_path(lambda: ops.run(text, [x], [])[0]):
        assert found.is_contiguous()
        assert_same_bits(found, x)
