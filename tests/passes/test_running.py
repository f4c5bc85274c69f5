"""Bundled runs, skipped padding, and the fusions for decoders."""

import copy

import pytest
import torch
from tiny_models import tiny
from torch import nn
from torch.nn import functional as F

import graph_quant as gq
from graph_quant.quantized_graph.script_source import program_of
from helpers import (
    Net,
    assert_close,
    assert_same_bits,
    count,
    every_form,
    ops,
    ops_run_by,
    reloaded,
)

SKIPPING = gq.Config(skip_padding=True)


def hidden_states(name):
    model, inputs = tiny(name)
    model.config.use_cache = False
    return model.base_model, inputs


def test_a_graph_and_its_file_run_their_layers_in_one_op():
    model, inputs = hidden_states("bert")
    q, batch = gq.quantize(model, (), inputs(1, 6)), inputs(3, 9)
    one_by_one = torch.fx.Interpreter(q).run(*batch.values())
    for form in (q, reloaded(q)):
        names = ops_run_by(lambda form=form: form(**batch))
        assert "graph_quant::run" in names
        assert not {"graph_quant::linear", "graph_quant::attention"} & set(names)
        assert_same_bits(form(**batch), one_by_one)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "mpnet", "llama"])
def test_skipped_padding_is_zero_and_changes_no_real_token(name, tmp_path):
    model, inputs = hidden_states(name)
    plain, q = (gq.quantize(model, (), inputs(2, 6), config=x) for x in (None, SKIPPING))
    assert "pack_rows" in str(program_of(q))
    gq.save(q, tmp_path / "model.safetensors")
    adopted = copy.deepcopy(q)
    adopted.load_state_dict(
        gq.quantize_dynamic(model, gq.Config("uint8")).state_dict(), strict=False
    )
    adopted.load_state_dict(q.state_dict())
    forms = [
        *every_form(q, tmp_path),
        gq.load(tmp_path / "model.safetensors", model=model),
        adopted,
    ]
    forms.append(gq.compile(gq.quantize_dynamic(model, SKIPPING)))
    for batch in (inputs(4, 11), {key: x.flip(1) for key, x in inputs(3, 8).items()}):
        real, expected = batch["attention_mask"] > 0, plain(**batch).last_hidden_state
        for form in forms:
            found = form(**batch)["last_hidden_state"]
            assert_close(found[real], expected[real], 3e-3)
            # A pooler reads the first position, even where it is padding.
            assert not found[:, 1:][~real[:, 1:]].any()


def test_padding_that_reaches_real_tokens_is_still_computed(caplog):
    def forward(m, x, mask):
        for _ in range(2):
            q = m.linear(x).unflatten(2, (2, 16)).transpose(1, 2)
            x = (
                F.scaled_dot_product_attention(q, q, q, mask[:, None, None])
                .transpose(1, 2)
                .flatten(2)
            )
            x = x + x.roll(1, 1)
        return x

    model = Net(forward, linear=nn.Linear(32, 32))
    given = (torch.randn(2, 6, 32), torch.arange(6) < torch.tensor([[6], [3]]))
    assert_close(gq.quantize(model, given, config=SKIPPING)(*given), model(*given))
    assert "mixes positions" in caplog.text


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)]
)
def test_a_decoder_has_every_fusion(dtype):
    model, inputs = tiny("llama")
    q, batch = gq.quantize(model.to(dtype), (), inputs(1, 6)), inputs(2, 9)
    assert [count(q, op) for op in (ops.attention, ops.norm_quantize, ops.linear)] == [2, 5, 5]
    assert count(q, ops.rope) >= 2
    assert_close(q(**batch).logits, model(**batch).logits, 0.05)


def rope(x, cos, sin, split=8, sign=-1):
    low, high = x[..., :split], x[..., split:]
    return (x * cos + torch.cat([-high, low] if sign < 0 else [high, -low], -1) * sin).sum(1)


@pytest.mark.parametrize(("options", "fused"), [({}, 1), ({"split": 6}, 0), ({"sign": 1}, 0)])
def test_only_the_rope_formula_becomes_rope(options, fused):
    model = Net(
        lambda m, x, cos, sin: rope(
            m.linear(x).unflatten(2, (2, 16)).transpose(1, 2), cos, sin, **options
        ),
        linear=nn.Linear(32, 32),
    )
    given = (torch.randn(3, 5, 32), *torch.randn(2, 5, 16))
    q = gq.quantize(model, (given[0], *(x.clone() for x in given[1:])))
    assert count(q, ops.rope) == fused
    assert_close(q(*given), model(*given))


@pytest.mark.parametrize(
    ("scores", "fused"),
    [
        (lambda s, bias: s / 4 + bias, 1),
        (lambda s, bias: s * 0.5 * 0.5 + bias + bias, 1),
        (lambda s, bias: (s + bias) / 4, 0),
        (lambda s, bias: (s / 4).tanh() + bias, 1),
        (lambda s, bias: (s / 4).sin() + bias, 0),
    ],
)
def test_spelled_out_attention_is_fused(scores, fused):
    def forward(m, x, bias):
        q, k, v = (y.unflatten(2, (2, 16)).transpose(1, 2) for y in m.linear(x).chunk(3, -1))
        return (scores(q @ k.transpose(-1, -2), bias).softmax(-1) @ v).sum(1)

    model, given = (
        Net(forward, linear=nn.Linear(32, 96)),
        (torch.randn(3, 5, 32) * 2, torch.randn(5, 5)),
    )
    q = gq.quantize(model, given)
    assert count(q, ops.attention) == fused
    assert_close(q(*given), model(*given))


@pytest.mark.parametrize(
    ("product", "axis", "fused"),
    [
        (lambda q, k, bias: torch.bmm(q, k), -1, 1),
        (lambda q, k, bias: bias.baddbmm(q, k, beta=0.5, alpha=0.25), -1, 1),
        (lambda q, k, bias: (bias / 0).baddbmm(q, k, beta=0), -1, 0),
        (lambda q, k, bias: torch.bmm(q, k), 1, 0),
    ],
)
def test_attention_with_heads_folded_into_the_batch_is_fused(product, axis, fused):
    def forward(m, x):
        batch, length, _ = x.shape
        heads = (y.unflatten(2, (2, 16)).transpose(1, 2) for y in m.linear(x).chunk(3, -1))
        q, k, v = (y.reshape(batch * 2, length, 16) for y in heads)
        weights = product(q, k.transpose(1, 2), q[:, None, :, 0]).softmax(axis)
        return torch.bmm(weights, v).view(batch, 2, length, 16).sum(1)

    model, x = Net(forward, linear=nn.Linear(32, 96)), torch.randn(4, 7, 32) * 2
    q = gq.quantize(model, torch.randn(3, 5, 32))
    assert count(q, ops.attention) == fused
    assert_close(q(x), model(x))


@pytest.mark.slow
def test_bfloat16_attention_is_close_and_survives_a_new_state():
    model, inputs = hidden_states("bert")
    batch = inputs(2, 40)
    q = gq.quantize(model, (), batch, config=gq.Config(attention="bfloat16"))
    q.load_state_dict(gq.quantize_dynamic(model, gq.Config("uint8")).state_dict(), strict=False)
    assert [node.args[7] for node in q.graph.nodes if node.target is ops.attention.default] == [
        True
    ] * 2
    assert_close(q(**batch), model(**batch))


def test_a_size_from_any_op_may_enter_a_run():
    model = Net(
        lambda m, x: (
            m.b(m.a(x).reshape(x.numel() // 32, 32).reshape(x.numel()).reshape(-1, 32))
            .mul(2)
            .reshape(x.numel())
        ),
        a=nn.Linear(32, 32),
        b=nn.Linear(32, 32),
    )
    q, x = gq.quantize(model, torch.randn(2, 3, 32)), torch.randn(4, 5, 32)
    assert_close([q(x), reloaded(q)(x)], [model(x)] * 2)
