import pytest
import torch
from tiny_models import tiny
from torch import nn

import graph_quant as gq
from graph_quant.accuracy.fitting.compensation import Moments
from graph_quant.accuracy.fitting.synthetic import own_text
from helpers import Net, assert_same_bits, calls_of, mlp, ops, relative_error


def branches():
    """Ten layers of one size, of which the fourth decides the output."""

    def forward(m, x):
        parts = [layer(x + index) * (100 if index == 3 else 1) for index, layer in enumerate(m.all)]
        return {"values": sum(parts)}

    return Net(forward, all=nn.ModuleList(nn.Linear(64, 64) for _ in range(10)))


def in_int8(q):
    return [layer.name for layer in gq.summary(q).quantized if layer.scheme.startswith("int8")]


def test_more_bits_go_where_they_buy_most(quantize):
    model, data = branches(), [torch.randn(200, 64)]

    def through(**settings):
        config = gq.Config("uint4", **settings)
        if quantize.is_graph:
            return gq.quantize(model, data[0], config=config, data=data)
        return gq.quantize_dynamic(model, config, data=data)

    q, narrow = through(int8_share=0.15), through(int8_share=0)
    assert (in_int8(q), in_int8(narrow)) == (["all.3"], [])
    x = torch.randn(50, 64)
    errors = [relative_error(one(x)["values"], model(x)["values"]) for one in (q, narrow)]
    assert errors[0] < errors[1] / 2
    assert "all.3" not in in_int8(
        through(int8_share=0.15, overrides={"all.3": {"weights": "int4"}})
    )


def test_a_layer_is_fitted_on_the_quantized_inputs():
    model, data = mlp(64, 64, 64), [torch.randn(200, 64)]
    with calls_of(Moments, "add") as adding:
        q = gq.quantize_dynamic(model, gq.Config("uint4"), data=data)
    seen = adding.call_args_list[1].args[1]
    assert_same_bits(seen, ops.rotate(q[:2](data[0]), q[2].matrix.rotation))


def test_a_language_model_writes_its_own_data():
    model, state = tiny("gpt2")[0], torch.get_rng_state()
    # Its own settings would end each text at once.
    model.generation_config.update(do_sample=True, top_k=1, eos_token_id=list(range(100)))
    texts = torch.cat([call.kwargs["input_ids"] for call in own_text(model)])
    assert texts.shape == (32, 128)
    assert len(texts[:, -1].unique()) > 16
    assert_same_bits(torch.get_rng_state(), state)
    assert model.generation_config.top_k == 1


@pytest.mark.slow
def test_self_is_that_text_and_beats_the_probe():
    model, inputs = tiny("llama")
    config, batch = gq.Config("uint4"), inputs(8, 40)
    q = gq.quantize_dynamic(model, config, data="self")
    assert_same_bits(
        q.state_dict(), gq.quantize_dynamic(model, config, data=own_text(model)).state_dict()
    )
    errors = [
        relative_error(one(**batch).logits, model(**batch).logits)
        for one in (q, gq.quantize_dynamic(model, config))
    ]
    assert errors[0] < 0.9 * errors[1]


@pytest.mark.parametrize(
    ("make", "data", "message"),
    [
        (mlp, "self", "decoder-only language model.*Sequential"),
        (lambda: tiny("t5")[0], "self", "decoder-only"),
        (mlp, "corpus.txt", 'or "self"'),
    ],
)
def test_other_models_and_other_words_are_refused(make, data, message):
    with pytest.raises(gq.GraphQuantError, match=message):
        gq.quantize_dynamic(make(), data=data)


@pytest.mark.parametrize("share", [-0.1, 1.5, "half", True, float("nan")])
def test_a_share_is_from_zero_to_one(share):
    with pytest.raises(gq.GraphQuantError, match="int8_share"):
        gq.Config(int8_share=share)
