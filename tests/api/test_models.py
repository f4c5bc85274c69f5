"""Kinds of model that trip quantizers, through both entry points."""

import copy
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from transformers.pytorch_utils import Conv1D

import graph_quant as gq
from helpers import (
    REFUSALS,
    Net,
    assert_all_int8,
    assert_close,
    assert_same_bits,
    code_tensors,
    reloaded,
)


def check(quantize, model, *inputs):
    before = copy.deepcopy(model.state_dict())
    q = quantize(model, *inputs)
    assert_same_bits(model.state_dict(), before)
    assert_all_int8(q)
    assert_close(q(*inputs), model(*inputs))
    return q


def test_one_linear_called_twelve_times(quantize):
    def repeat(m, x):
        for _ in range(12):
            x = x + 0.2 * m.fc(x)
        return x

    assert (
        len(code_tensors(check(quantize, Net(repeat, fc=nn.Linear(32, 32)), torch.randn(4, 32))))
        == 1
    )


def test_two_linears_on_one_parameter(quantize):
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
    model[2].weight = model[0].weight
    assert len(code_tensors(check(quantize, model, torch.randn(4, 32)))) == 1


def test_an_embedding_tied_to_the_head(quantize, tmp_path):
    model = nn.Sequential(nn.Embedding(2000, 128), nn.Linear(128, 2000, bias=False))
    model[1].weight = model[0].weight
    ids = torch.randint(2000, (2, 5))
    q = check(quantize, model, ids)
    assert len(code_tensors(q)) == 1
    for portable in (False, True):
        gq.save(q, tmp_path / "tied.pt", portable=portable)
        assert (tmp_path / "tied.pt").stat().st_size < 1.3 * 2000 * 128
        assert_close(gq.load(tmp_path / "tied.pt")(ids), model(ids))


class Empty(nn.Linear):
    pass


class CallsSuper(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh() * 3


class ReadsItsWeight(nn.Linear):
    def forward(self, x):
        return functional.linear(x, self.weight) - self.bias + x @ self.weight.T


@pytest.mark.parametrize("kind", [Empty, CallsSuper, ReadsItsWeight])
def test_subclasses_keep_their_behaviour(quantize, kind):
    check(quantize, nn.Sequential(kind(32, 24)), torch.randn(4, 32))


@pytest.mark.parametrize(
    "derive",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_derived_weights_have_their_current_value(quantize, derive):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = nn.Sequential(derive(nn.Linear(32, 32)), derive(nn.Linear(32, 32))).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(torch.rand_like(parameter) + 1)
    q = check(quantize, model, torch.randn(4, 32))
    assert all(x.numel() <= 32 for x in q.state_dict().values() if x.is_floating_point())


def test_hooks_apply_once(quantize):
    model = nn.Sequential(nn.Linear(32, 24))
    model[0].register_forward_pre_hook(lambda _, args: args[0] + 1)
    model[0].register_forward_hook(lambda _, args, y: y * 2)
    check(quantize, model, torch.randn(4, 32))


def test_the_parent_reads_the_weight(quantize):
    def forward(m, x):
        assert m.fc.weight.dtype.is_floating_point
        y = m.fc(x.to(m.fc.weight.dtype)) / m.fc.weight.shape[1]
        return torch.einsum("bo,oi->bi", y, m.fc.weight)

    check(quantize, Net(forward, fc=nn.Linear(32, 24)), torch.randn(4, 32).double())


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.slow
def test_transformer_encoder(quantize, batch_first):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=batch_first)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first).eval()

    def inputs(batch, length):
        x = torch.randn((batch, length, 32) if batch_first else (length, batch, 32))
        padding = torch.arange(length) >= length - torch.arange(batch)[:, None]
        causal = torch.ones(length, length, dtype=torch.bool).triu(1)
        return {"src": x, "mask": causal, "src_key_padding_mask": padding, "is_causal": True}

    for left_out in ((), ("mask", "is_causal")):
        example, other = (
            {k: v for k, v in inputs(*s).items() if k not in left_out} for s in ((1, 5), (3, 8))
        )
        q, real = quantize(model, **example), ~other["src_key_padding_mask"]
        assert_all_int8(q)
        real = real if batch_first else real.T
        with torch.no_grad():
            for form in (q, reloaded(q)):
                assert_close(form(**other)[real], model(**other)[real])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        ({}, {}),
        ({"bias": False, "batch_first": True}, {"need_weights": False}),
        ({"kdim": 20, "vdim": 20}, {"average_attn_weights": False}),
        ({"add_bias_kv": True, "add_zero_attn": True}, {"attn_mask": torch.randn(20, 5, 5)}),
        ({}, {"key_padding_mask": torch.eye(5, dtype=torch.bool), "need_weights": False}),
    ],
)
@pytest.mark.parametrize("cross", [False, True])
def test_multihead_attention(quantize, options, keywords, cross):
    model, x = nn.MultiheadAttention(32, 4, **options).eval(), torch.randn(5, 5, 32)
    memory = torch.randn(5, 5, model.kdim) if cross or "kdim" in options else x
    q = quantize(model, x, memory, memory, **keywords)
    assert_all_int8(q)
    assert all(x.numel() <= 96 for x in q.state_dict().values() if x.is_floating_point())
    for form in (q, reloaded(q)):
        assert_close(form(x, memory, memory, **keywords), model(x, memory, memory, **keywords))


@pytest.mark.parametrize("out", [96, 32])
def test_gpt2s_conv1d(quantize, out):
    model = nn.Sequential(Conv1D(out, 32))
    # Scales along the wrong axis would drown the small channels.
    model[0].weight.data *= torch.logspace(-3, 3, out)
    x = torch.randn(2, 50, 32)
    found, expected = check(quantize, model, x)(x), model(x)
    assert ((found - expected).norm(dim=(0, 1)) / expected.norm(dim=(0, 1))).max() < 0.03


class CallStyles(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(32, 24)

    def forward(self, batch, mask=None, *, double=False):
        y = functional.linear(input=batch["x"], weight=self.fc.weight, bias=self.fc.bias)
        y = y if mask is None else y * mask
        return {"y": y * 2 if double else y, "parts": [y[:, :2], y.sum()]}


def test_call_styles(quantize):
    model, batch, mask = CallStyles(), {"x": torch.randn(4, 32)}, torch.rand(4, 1)
    q = quantize(model, batch, mask=mask, double=True)
    assert_all_int8(q)
    forms = [q, reloaded(q)] if quantize.is_graph else [q]
    for form in forms:
        assert_close(form(batch, mask, double=True)["y"], model(batch, mask, double=True)["y"])
        assert_close(form(mask=mask, double=True, batch=batch), q(batch, mask, double=True))
        for other, cause in (({"mask": mask}, "double"), ({"double": True}, "mask")):
            if quantize.is_graph:
                with pytest.raises(REFUSALS, match=cause):
                    form(batch, **other)
            else:
                assert_close(form(batch, **other)["y"], model(batch, **other)["y"])


def test_a_bare_linear(quantize):
    model, x = nn.Linear(32, 24), torch.randn(4, 32)
    assert_close(reloaded(check(quantize, model, x))(input=x), model(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    "condition",
    [
        lambda x: x.sum() > 0,
        lambda x: x.shape[0] == 1,
        lambda x: x.shape[0] > 4,
        lambda x: x.shape[1] % 2 == 0,
        lambda x: x.shape[0] == 1 and x.shape[1] == 1,
        lambda x: x.shape[0] < x.shape[1],
        lambda x: len(x) == 2,
        lambda x: x.numel() == 0,
    ],
)
@pytest.mark.parametrize("example", [(1, 1), (3, 4)])
def test_a_branch_is_right_or_refused(quantize, condition, example):
    model = Net(
        lambda m, x: m.a(x) if condition(x) else m.b(x), a=nn.Linear(16, 16), b=nn.Linear(16, 8)
    )
    try:
        q = quantize(model, torch.randn(*example, 16))
    except gq.GraphQuantError as error:
        assert quantize.is_graph
        assert "quantize_dynamic" in str(error)
        assert "x.sum() > 0" in str(error) or "condition(x)" in str(error)
        return
    assert_all_int8(q)
    for form in [q, reloaded(q)] if quantize.is_graph else [q]:
        for shape in [example, (0, 3), (1, 1), (1, 4), (2, 2), (3, 1), (6, 3), (6, 8)]:
            x = torch.randn(*shape, 16)
            try:
                found = form(x)
            except REFUSALS as error:
                assert quantize.is_graph
                assert shape != example
                assert "quantize_dynamic" in str(error)
            else:
                assert_close(found, model(x))


def test_a_nan_weight_is_refused_by_name(quantize):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight.data[2, 3] = torch.nan
    with pytest.raises(gq.GraphQuantError, match=r"1\.weight holds NaN"):
        quantize(model, torch.randn(2, 8))


def test_the_result_shares_nothing_with_its_source(quantize):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5)).train()
    model.lock = threading.Lock()
    before, x = copy.deepcopy(model.state_dict()), torch.randn(5, 8)
    q = quantize(model, x)
    assert all(module.training for module in model.modules())
    assert_close(q(x), model.eval()(x))
    for tensor in q.state_dict().values():
        tensor.zero_()
    assert_same_bits(model.state_dict(), before)


def test_experts_that_stay_in_float_are_reported(quantize):
    def forward(m, x):
        return torch.bmm(x[:, None], m.experts[m.router(x).argmax(1)])

    model = Net(forward, router=nn.Linear(8, 4), experts=torch.randn(4, 8, 8))
    record = gq.summary(quantize(model, torch.randn(3, 8)))
    assert [layer.parameters for layer in record.left_in_float] == [4 * 8 * 8]
    assert [layer.name for layer in record.quantized] == ["router"]


@pytest.mark.slow
def test_transformer_encoder_gives_floats_values_at_padded_positions(quantize):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(3, 6, 32)
    padding = torch.arange(6) >= torch.tensor([[6], [2], [4]])
    q = quantize(model, x, src_key_padding_mask=padding)
    with torch.no_grad():
        for mask in (padding, padding.flip(1)):
            for form in (q, reloaded(q)):
                assert_close(
                    form(x, src_key_padding_mask=mask), model(x, src_key_padding_mask=mask)
                )
