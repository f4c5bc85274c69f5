import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from graph_quant.config import Scheme
from graph_quant.program.program import Slot
from graph_quant.program.running import Held
from graph_quant.program.text import step_text
from graph_quant.quant.weight import quantize_weight
from helpers import assert_same_bits, on_every_path, ops, threads

FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def program(inputs, *steps):
    """Each step gives one tensor, and the last is returned."""
    lines = (step_text(1, name, operands) for name, *operands in steps)
    return (
        step_text(inputs, "inputs")
        + "".join(lines)
        + step_text(0, "return", [Slot(inputs + len(steps) - 1)])
    )


def two_linears():
    weights = [*quantize_weight(torch.randn(256, 256), Scheme())]
    rest = (*map(Slot, (1, 2, 3)), None, 256, -1, "relu")
    return program(
        4, ("dynamic_linear", Slot(0), *rest), ("dynamic_linear", Slot(4), *rest)
    ), weights


@given(st.lists(st.integers(0, 4), min_size=1, max_size=4), st.sampled_from(FLOATS), st.data())
def test_views_and_arithmetic_give_atens_bits(shape, dtype, data):
    x = torch.randn(shape).to(dtype)
    value, steps = x, []
    for _ in range(6):
        last, axes = Slot(len(steps)), st.integers(-value.dim(), value.dim() - 1)
        a, b, bound = data.draw(axes), data.draw(axes), data.draw(st.integers(-5, 5))
        choices = [
            ("transpose", last, a, b),
            ("permute", last, data.draw(st.permutations(range(value.dim())))),
            ("reshape", last, data.draw(st.permutations([*value.shape, 1]))),
            ("flatten", last, *sorted((a % value.dim(), b % value.dim()))),
            ("unflatten", last, a, [1, value.shape[a]]),
            ("unsqueeze", last, a),
            ("slice", last, a, bound, 3),
            ("contiguous", last),
            ("cat", [last, last], a),
            ("add", last, last),
            ("mul", last, 0.3),
            ("to", last, data.draw(st.sampled_from(FLOATS))),
            *[("select", last, a, -1)] * (value.dim() > 1 and value.shape[a] > 0),
        ]
        steps.append(data.draw(st.sampled_from(choices)))
        value, *others = (y for (y,) in on_every_path(lambda: ops.run(program(1, *steps), [x], [])))
        for other in others:
            assert_same_bits(other, value)


@pytest.mark.parametrize("other", [(), (5,), (3, 1), (2, 1, 5), (2, 3, 1)])
def test_arithmetic_broadcasts_both_ways(path, other):
    x, y = torch.randn(3, 5), torch.randn(other)
    steps = program(2, ("add", Slot(0), Slot(1)), ("mul", Slot(1), Slot(2)))
    assert_same_bits(ops.run(steps, [x, y], [])[0], y * (x + y))


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_every_16_bit_value_and_every_tie_converts_as_in_torch(dtype):
    narrow = torch.arange(-(2**15), 2**15).short().view(dtype)
    wide = narrow.float()
    assert_same_bits(ops.run(program(1, ("to", Slot(0), torch.float32)), [narrow], [])[0], wide)
    wide = torch.cat([wide, wide[1:] / 2 + wide[:-1] / 2, wide * 1.0003, wide * 1.003])
    assert_same_bits(ops.run(program(1, ("to", Slot(0), dtype)), [wide], [])[0], wide.to(dtype))


def test_results_are_their_own_under_many_callers_and_more_threads_than_cores():
    steps, weights = two_linears()
    inputs = [torch.randn(rows, 256) for rows in (1, 3, 40, 200) * 10]
    linear = lambda x: ops.dynamic_linear(x, *weights, None, 256, -1, "relu")  # noqa: E731
    with threads(5), ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda x: ops.run(steps, [x, *weights], [])[0], inputs))
    assert_same_bits(found, [linear(linear(x)) for x in inputs])


def test_held_tensors_may_move_and_are_released(path):
    (steps, weights), x = two_linears(), torch.randn(2, 256)
    expected, held = ops.run(steps, [x, *weights], []), Held(weights)
    number = held.ready()
    assert_same_bits(ops.run(steps, [x], [], number), expected)
    weights[0].share_memory_()
    weights[1].data = weights[1] * 2
    assert_same_bits(ops.run(steps, [x], [], number)[0], expected[0] * 4)
    del held
    gc.collect()
    with pytest.raises(RuntimeError, match="no tensors are held"):
        ops.run(steps, [x], [], number)


def test_an_error_inside_a_run_leaves_the_next_one_whole(path):
    steps, weights = two_linears()
    with threads(2):
        with pytest.raises(RuntimeError, match="in_features"):
            ops.run(steps, [torch.randn(2, 7), *weights], [])
        assert ops.run(steps, [torch.randn(2, 256), *weights], [])[0].isfinite().all()


def test_a_newer_step_is_named(path):
    with pytest.raises(RuntimeError, match="'levitate', which needs a newer"):
        ops.run(program(1, ("levitate", Slot(0))), [torch.ones(1)], [])


@given(
    st.integers(0, 200), st.sampled_from(["", "%9", "#4", "-1", "[", ";", "_", "~x", "99999999999"])
)
def test_a_damaged_program_never_crashes(place, token):
    steps, weights = two_linears()
    words = steps.split(" ")
    words[place % len(words)] = token
    try:
        results = ops.run(" ".join(words), [torch.randn(2, 256), *weights], [])
    except (RuntimeError, ValueError, IndexError, TypeError):
        return
    assert all(isinstance(x, torch.Tensor) for x in results)
