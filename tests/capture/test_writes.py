"""Writes in place, to values, to inputs and to the model's own weights."""

import copy

import pytest
import torch
from torch import fx, nn

import graph_quant as gq
from graph_quant import passes
from helpers import (
    REFUSALS,
    Net,
    assert_all_int8,
    assert_close,
    assert_same_bits,
    every_form,
    reloaded,
)


def zeroed_after_reading(m, x):
    h = m.a(x)
    y = m.b(h)
    h[..., :32] = 0
    return y + h


def raised_after_a_formula(m, x):
    h = x * x.sigmoid()
    s = h.sigmoid()
    h[..., :32].add_(3)
    return m.a(h * s)


def one_of_two_equal_values(m, x):
    first, second = m.a(x), m.a(x)
    first.transpose(0, 1)[0].mul_(-1)
    return m.b(first) + second


def after_a_norm(m, x):
    h = m.norm(x)
    y = m.a(h)
    h.view(-1)[::2].zero_()
    return y + m.b(h)


def a_copy_that_seems_needless(m, x):
    h = m.a(x)
    kept = h + 0
    h.narrow(-1, 32, 32).fill_(2)
    return m.b(kept) * h


WRITERS = [
    *(zeroed_after_reading, raised_after_a_formula, one_of_two_equal_values),
    *(after_a_norm, a_copy_that_seems_needless),
]


class Writer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.norm = nn.Linear(64, 64), nn.Linear(64, 64), nn.LayerNorm(64)
        self.function = function

    def forward(self, x):
        return self.function(self, x)


@pytest.mark.slow
@pytest.mark.parametrize("function", WRITERS)
def test_a_write_through_a_view(function, tmp_path):
    model, x = Writer(function), torch.randn(3, 5, 64)
    q = gq.quantize(model, torch.randn(2, 4, 64))
    assert_all_int8(q)
    for form in every_form(q, tmp_path):
        assert_close(form(x), model(x))
    assert_close(q(x[:1, :1]), model(x[:1, :1]))


@pytest.mark.parametrize("function", WRITERS)
@pytest.mark.parametrize("way", ["traced", "exported"])
def test_the_passes_alone_are_as_safe(function, way):
    model, x = Writer(function), torch.randn(3, 5, 64)
    if way == "exported":
        graph = torch.export.export(model, (x,)).module()
    elif function is zeroed_after_reading:
        pytest.skip("FX cannot trace an assignment to a slice")
    else:
        graph = fx.symbolic_trace(model)
    for step in (passes.simplify, passes.normalize, passes.insert_choose_qparams):
        step(graph)
    passes.fuse(passes.rewrite_linear(graph))
    assert_all_int8(graph)
    assert_close(graph(x), model(x))


def first_token_assigned(m, x):
    y = m.a(x)
    y[:, 0] = x[:, 0]
    return m.b(y)


def columns_assigned(m, x):
    y = m.a(x)
    y[..., :8] = x[..., 8:16] * 0.5
    return m.b(y)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [first_token_assigned, columns_assigned, one_of_two_equal_values]
)
def test_a_write_keeps_the_sizes_of_a_single_sample_dynamic(function, tmp_path):
    model = Writer(function)
    for form in every_form(gq.quantize(model, torch.randn(1, 4, 64)), tmp_path):
        for shape in ((1, 4), (3, 5), (2, 1), (1, 1)):
            x = torch.randn(*shape, 64)
            assert_close(form(x), model(x))


def test_a_program_takes_size_one_after_a_reshape(tmp_path):
    def forward(m, x):
        return m.fc(x.unflatten(2, (2, 8)).transpose(1, 2).cumsum(2).transpose(1, 2).flatten(2))

    model, x = Net(forward, fc=nn.Linear(16, 16)), torch.randn(2, 1, 16)
    for form in every_form(gq.quantize(model, torch.randn(2, 4, 16)), tmp_path):
        assert_close(form(x), model(x))


def test_inputs_that_share_memory_with_a_written_one_are_refused(tmp_path):
    model = Net(lambda m, x, y: m.fc(x.mul_(2)) + y, fc=nn.Linear(8, 8))
    q, x = gq.quantize(model, tuple(torch.randn(2, 3, 8))), torch.randn(6, 8)
    forms = [*every_form(q, tmp_path), reloaded(q, portable=True)]
    forms.append(torch.export.load(tmp_path / "model.pt2").module())
    for form in forms:
        ours, theirs = x.clone(), x.clone()
        assert_close([form(*ours.split(3)), ours], [model(*theirs.split(3)), theirs])
        ours, theirs = x.T.contiguous().T, x.clone()
        assert_close([form(ours, x), ours], [model(theirs, x), theirs])
        ours = x.clone()
        for pair in ((ours, ours), (ours[:3], ours[:3]), (ours[:3], ours[2:5])):
            with pytest.raises((RuntimeError, *REFUSALS), match="share no memory"):
                form(*pair)


class RescalesOnce(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.is_rescaled = nn.Linear(8, 8), False

    def forward(self, ids):
        if not self.is_rescaled:
            self.fc.weight.data.div_(2)
            self.is_rescaled = True
        return self.fc(ids[..., None] * torch.arange(8.0))


@pytest.mark.parametrize(
    "build", [RescalesOnce, lambda: nn.Sequential(nn.Embedding(9, 8, max_norm=1), nn.Linear(8, 8))]
)
def test_a_forward_that_writes_a_parameter_leaves_the_source_alone(build):
    model, ids = build().eval(), torch.arange(9).view(3, 3)
    before = copy.deepcopy(model.state_dict())
    q = gq.quantize(model, ids[:1])
    gq.compare(model, q, [ids])
    assert_same_bits(model.state_dict(), before)
    assert gq.summary(q).quantized
    for _ in range(2):
        assert_close(q(ids), model(ids))


def test_channels_last(tmp_path):
    def forward(m, x):
        y = m.conv(x)
        return y.permute(0, 2, 3, 1).view(len(y[:1]), -1, 24), y

    model = Net(forward, conv=nn.Conv2d(16, 24, 1).to(memory_format=torch.channels_last))
    x = torch.randn(2, 16, 5, 6).contiguous(memory_format=torch.channels_last)
    q = gq.quantize(model, x[:1])
    assert_all_int8(q)
    for form in every_form(q, tmp_path):
        assert_close(form(x), model(x))
        assert [y.stride() for y in form(x)] == [y.stride() for y in model(x)]
