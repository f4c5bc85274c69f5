"""The `decode` op, on programs written by hand whose "logits" are one attention's output."""

import math

import numpy as np
import pytest
import torch

from graph_quant.cli.export.draft_table import table_of
from graph_quant.ops import native
from graph_quant.ops.pages import PagedLayer
from graph_quant.program.program import Slot
from graph_quant.program.running import Held
from graph_quant.program.text import step_text
from graph_quant_runtime.sequence import Field, Picking, Status, TokenSequence
from helpers import assert_close, assert_same_bits, on_every_path, ops, threads

POSITIONS, SCORED = Slot(1), Slot(2)
NO_SIGNAL = torch.zeros(1, dtype=torch.int64)


def tensors_of(text):
    return [*map(torch.from_numpy, text.arrays())]


def take_rows(x, indices):
    return step_text(1, "index", [x, 0, [indices], False])


def finish(program, tables, texts, narrow=False, drafts=None):
    while any(text.wants_a_step() for text in texts):
        tensors = [x for text in texts for x in tensors_of(text)]
        counts = [len(text.pages) for text in texts]
        ops.decode(program, tables, 0, tensors, counts, narrow, NO_SIGNAL, 10.0, drafts)


class Problem:
    """Each position's query, key and value come from tables."""

    def __init__(self, length, heads=4, key_heads=2, size=24, narrow=False, window=0, bias=False):
        self.layer = PagedLayer(0, key_heads, size, narrow)
        counts = heads, key_heads, key_heads
        self.q, self.k, self.v = (torch.randn(length, 1, n * size) for n in counts)
        self.first_keys = (torch.arange(length) - (window or length) + 1).clamp(min=0).int()
        self.bias = torch.randn(heads, length) * bias
        self.has_bias, self.scale = bias, size**-0.5

    def program(self, reads_source=False):
        q, k, v, first_keys, bias = map(Slot, range(3, 8))
        lookups = [take_rows(x, POSITIONS) for x in (q, k, v)]
        added = [None, None] if reads_source else [Slot(9), Slot(10)]
        place = reads_source, 0, self.layer.heads, self.layer.head_size, self.scale
        mask = first_keys, 0, bias if self.has_bias else None
        attention = step_text(1, "paged_attention", [None, Slot(8), *added, *place, *mask])
        ending = [take_rows(Slot(11), SCORED), step_text(0, "return", [Slot(12)])]
        return "".join([step_text(8, "inputs"), *lookups, attention, *ending])

    def outputs(self, lengths, texts=None, reads_source=False):
        """Of the last position of a text of each length."""
        texts = texts or [TokenSequence(self.layer.end) for _ in lengths]
        found = torch.empty(len(lengths), self.q.shape[-1])
        for text, length, row in zip(texts, lengths, found.numpy(), strict=True):
            text.set_tokens(np.zeros(length, np.int64))
            text.ask_for_logits(row)
        tables = [self.q, self.k, self.v, self.first_keys[:, None], self.bias]
        finish(self.program(reads_source), tables, texts, self.layer.is_int8)
        return found

    def by_head(self, x):
        return x.view(len(x), -1, self.layer.head_size).transpose(0, 1)

    def in_float(self, position, length):
        q, k, v = map(self.by_head, (self.q, self.k, self.v))
        first = int(self.first_keys[length - 1])
        k, v = (x[:, first:length].repeat_interleave(len(q) // len(x), 0) for x in (k, v))
        scores = q[:, position, None] @ k.mT * self.scale + self.bias[:, None, first - length :]
        return (scores.softmax(-1) @ v).flatten()


FORMS = [
    {},
    {"heads": 7, "key_heads": 1, "size": 64},
    {"heads": 3, "key_heads": 3, "size": 5},
    {"window": 9},
    {"bias": True},
    {"narrow": True, "size": 48},
]


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_attention_is_that_of_floats(path, form):
    lengths = [1, 2, 35] if path == native.REFERENCE else [1, 2, 32, 33, 256, 257, 300]
    problem = Problem(max(lengths), **form)
    expected = torch.stack([problem.in_float(n - 1, n) for n in lengths])
    for found, wanted, length in zip(problem.outputs(lengths), expected, lengths, strict=True):
        # The softmax weights of 256 keys share a 13-bit scale, so that their sums fit int32. That
        # rounding grows with the root of the number of keys, to between 4e-4 and 7e-4 at 256.
        tolerance = 8e-4 if length >= 256 else 5e-4
        assert_close(found, wanted, 0.02 if form.get("narrow") else tolerance)


@pytest.mark.parametrize("form", [{"heads": 6}, {"window": 70, "bias": True}, {"narrow": True}])
def test_a_position_has_the_same_bits_however_it_is_reached(form):
    problem, length = Problem(530, **form), 530
    expected = problem.outputs([length])
    for count in (1, 3):
        with threads(count):
            assert_same_bits(problem.outputs([40, length, 7])[1:2], expected)
            text = TokenSequence(problem.layer.end)
            for part in (3, 255, 260, 526, 529):
                problem.outputs([part], [text])
            assert_same_bits(problem.outputs([length], [text.fork(529)]), expected)
            assert_same_bits(problem.outputs([length], [text.fork(100)]), expected)


@pytest.mark.parametrize("narrow", [False, True])
def test_every_native_path_gives_the_same_bits(narrow):
    problem = Problem(40, narrow=narrow)
    _, first, *others = on_every_path(lambda: problem.outputs([40]))
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_no_value_is_too_large_or_too_small_for_a_page(path, scale):
    problem = Problem(5)
    problem.k, problem.q, problem.v = problem.k * scale, problem.q / scale, problem.v * scale
    assert_close(problem.outputs([5])[0], problem.in_float(4, 5), 5e-4)


def test_the_largest_sums_do_not_overflow(path):
    problem = Problem(33, size=512, heads=1, key_heads=1)
    for x in (problem.q, problem.k, problem.v):
        x.fill_(1)
    assert_close(problem.outputs([33]), torch.ones(1, 512), 5e-4)


@pytest.mark.parametrize("spoilt", ["q", "k", "v"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_shows_and_reaches_no_earlier_position(path, spoilt, value):
    problem = Problem(6)
    expected = problem.outputs([4])
    getattr(problem, spoilt)[4, 0, 0] = value
    text = TokenSequence(problem.layer.end)
    assert not problem.outputs([5], [text]).isfinite().all()
    assert_same_bits(problem.outputs([4], [text.fork(3)]), expected)


@pytest.mark.parametrize("narrow", [False, True])
def test_packed_pages_read_back_and_serve_as_a_source(path, narrow):
    problem, tolerance = Problem(45, narrow=narrow), 0.02 if narrow else 5e-4
    keys, values = problem.by_head(problem.k), problem.by_head(problem.v)
    pages = ops.pack_pages([keys], [values], narrow)
    assert_close(problem.layer.read(pages.unbind(), 45), (keys, values), tolerance)
    texts = [TokenSequence(64) for _ in range(3)]
    for text, length in zip(texts, (45, 45, 20), strict=True):
        text.set_source(pages.numpy(), length)
    expected = torch.stack([problem.in_float(*x) for x in ((0, 45), (2, 45), (1, 20))])
    assert_close(problem.outputs([1, 3, 2], texts, reads_source=True), expected, tolerance)


def counting(next_tokens):
    """A program and its table. The best token at each position is the given one."""
    table = torch.eye(10)[next_tokens][:, None]
    steps = [take_rows(*x) for x in ([Slot(3), POSITIONS], [Slot(4), SCORED])]
    return "".join([step_text(4, "inputs"), *steps, step_text(0, "return", [Slot(5)])]), [table]


def picking_text(prompt, end, stops=(), **more):
    text = TokenSequence(64)
    text.set_tokens(np.array(prompt))
    settings = np.array([1, 1, 0, 1, 0], np.float64)
    picking = Picking(settings, np.empty((0, 3), np.int64), np.array(stops, np.int64), **more)
    text.ask_for_tokens(picking, end, end)
    return text


@pytest.mark.parametrize("most_drafted", [0, 5])
def test_texts_end_at_their_length_or_their_stop_token(path, most_drafted):
    wanted = [1, 2, 3] * 6 + [4, 1, 2, 9, 3, 1]
    texts = [
        picking_text(wanted[:4], end, stops, most_drafted=most_drafted)
        for end, stops in ((11, [9]), (24, [9, 8]), (24, []))
    ]
    finish(*counting(wanted[1:]), texts)
    assert [x.tokens.tolist() for x in texts] == [wanted[:11], wanted[:22], wanted]
    assert [x.status for x in texts] == [Status.RUNNING, Status.STOPPED, Status.RUNNING]
    assert [x.cached for x in texts] == [10, 21, 23]


def take_one_step(model, held, texts, drafts):
    """The loop keeps what it has measured with `held`."""
    tensors = [x for text in texts for x in tensors_of(text)]
    counts = [len(text.pages) for text in texts]
    ops.decode(*model, held.ready(), tensors, counts, False, NO_SIGNAL + 1, 10.0, drafts)


def lengths_after_steps(wanted, texts, drafts=None, steps=2):
    held = Held([])
    for _ in range(steps):
        take_one_step(counting(wanted[1:]), held, texts, drafts)
    return [text.length for text in texts]


def test_a_right_draft_from_the_text_gives_several_tokens_in_one_step():
    wanted = [1, 2, 3] * 10
    text = picking_text(wanted[:14], 30, most_drafted=3)
    assert lengths_after_steps(wanted, [text]) == [14 + 1 + 4]
    assert text.tokens.tolist() == wanted[:19]


def test_a_table_drafts_what_is_new_to_a_text_and_another_text_does_not():
    wanted = [*range(10)] * 2
    table = table_of([[-1] * 4 + wanted] * 30)
    assert lengths_after_steps(wanted, [picking_text(wanted[:2], 9, most_drafted=4)], table) == [8]
    texts = [picking_text(wanted[:length], 19, most_drafted=4) for length in (2, 16)]
    assert lengths_after_steps(wanted, texts)[0] == 4


def test_a_table_with_tokens_that_the_model_lacks_is_harmless():
    wanted = [*range(10)]
    table = table_of([[-1] * 4 + [token, 999] for token in wanted] * 30)
    assert lengths_after_steps(wanted, [picking_text(wanted[:2], 9, most_drafted=4)], table) == [4]


def test_drafts_that_keep_failing_get_no_more_rows():
    """The table always guesses 0, and one right guess at the end shows whether it had a row."""
    table = table_of([[-1] * 4 + [token, 0] for token in range(10)] * 30)

    def gain_of_the_guess_after(misses):
        # Each miss is in a text of its own, so that no text can draft from itself.
        early = [picking_text([1, 2], 5, most_drafted=1) for _ in range(misses)]
        last = picking_text([1, 2], 6, most_drafted=1)
        held = Held([])
        for text in early:
            while text.wants_a_step():
                take_one_step(counting([2, 3, 4, 5, 6]), held, [text], table)
        for _ in range(2):
            take_one_step(counting([2, 3, 0, 5, 6]), held, [last], table)
        return last.length - 4

    assert (gain_of_the_guess_after(0), gain_of_the_guess_after(400)) == (1, 0)


def test_a_short_prompt_and_a_long_one_share_a_step():
    wanted = [1] * 2000
    for lengths in ([1500, 5], [1500, *[100] * 9]):
        long, short, *_ = texts = [picking_text(wanted[:x], x + 1) for x in lengths]
        lengths_after_steps(wanted, texts, steps=1)
        assert (short.length, long.cached >= 66) == (lengths[1] + 1, True)


@pytest.mark.parametrize(
    ("field", "value"),
    [(Field.CACHED, -1), (Field.CACHED, 9), (Field.LENGTH, 99), (Field.END, 99), (Field.PAUSE, 99)],
)
def test_the_kernel_refuses_a_state_that_leaves_its_tensors(field, value):
    tensors = tensors_of(picking_text([1, 2], 5))
    tensors[0][field] = value
    with pytest.raises(RuntimeError, match="does not fit"):
        ops.decode(*counting([1] * 200), 0, tensors, [1], False, NO_SIGNAL, 10.0)


def test_the_kernel_refuses_pages_and_tables_that_are_too_small():
    problem = Problem(40)
    with pytest.raises(RuntimeError, match="the pages have 64 bytes"):
        problem.outputs([3], [TokenSequence(64)])
    with pytest.raises(RuntimeError, match="the pages have 0 bytes"):
        problem.outputs([3], reads_source=True)
    with pytest.raises(RuntimeError, match="out of range"):
        problem.outputs([41])
    problem.first_keys = problem.first_keys[:5]
    with pytest.raises(RuntimeError, match="does not reach"):
        problem.outputs([6])
    with pytest.raises(RuntimeError, match="cannot hold"):
        ops.decode(
            *counting([1]), 0, tensors_of(picking_text([1], 2))[:-1], [0], False, NO_SIGNAL, 10.0
        )


@pytest.mark.parametrize("rank", [1, 8, 21, 200])
@pytest.mark.parametrize("factor", [None, 0.3])
def test_a_low_rank_product_is_right_and_the_same_beside_other_rows(path, rank, factor):
    x, down, up = torch.randn(40, 1, 70), torch.randn(rank, 70), torch.randn(150, rank)
    window = [[1], [1], [0, 0], [1], 1, "none"]
    steps = [
        step_text(6, "inputs"),
        take_rows(Slot(3), POSITIONS),
        step_text(1, "float_convolution", [Slot(6), Slot(4), None, *window]),
        step_text(1, "float_convolution", [Slot(7), Slot(5), None, *window]),
        *([step_text(1, "mul", [Slot(8), factor])] if factor else []),
    ]
    steps.append(take_rows(Slot(len(steps) + 4), SCORED))
    program = "".join([*steps, step_text(0, "return", [Slot(len(steps) + 4)])])

    def last_rows(*parts):
        text, found = TokenSequence(64), torch.empty(150)
        for length in parts:
            text.set_tokens(np.zeros(length, np.int64))
            text.ask_for_logits(found.numpy())
            finish(program, [x, down, up], [text])
        return found

    assert_close(last_rows(40), x[-1, 0] @ down.T @ up.T * (factor or 1), 1e-5)
    if path != native.REFERENCE:
        assert_same_bits(last_rows(40), last_rows(39, 40))
