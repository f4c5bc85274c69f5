import copy

import pytest
import torch
from tiny_models import tiny

import graph_quant as gq
from graph_quant.passes import bundle_runs
from helpers import assert_close, assert_same_bits, eager_notes, graph_count

slow = pytest.mark.slow
STEPS = {"min_new_tokens": 5, "max_new_tokens": 5, "do_sample": False}
SCORED = {"output_logits": True, "return_dict_in_generate": True}


def both(name, dtype=torch.float32):
    model, inputs = tiny(name)
    plain = gq.quantize_dynamic(model.to(dtype))
    return plain, gq.compile(copy.deepcopy(plain)), inputs


def prompt_of(inputs, batch, length):
    given = inputs(batch, length)
    given.pop("decoder_input_ids", None)
    is_decoder = "attention_mask" in given and inputs.__name__ == "text"
    return {name: x.flip(1) for name, x in given.items()} if is_decoder else given


def assert_same_steps(plain, fast, prompt, tolerance=0.02, **settings):
    """The compiled model must choose the uncompiled one's tokens, or one that nearly ties. It is
    then kept on the same text, so that the later steps can be compared too."""
    expected_scores = []

    def record(_, scores):
        expected_scores.append(scores.clone())
        return scores

    def follow(_, scores):
        expected = next(steps)
        chosen = expected.gather(1, scores.argmax(1, keepdim=True))[:, 0]
        spread = expected[expected.isfinite()].std()
        assert (expected.amax(1) - chosen <= 5 * tolerance * spread).all()
        return expected

    expected = plain.generate(**prompt, **STEPS, **SCORED, logits_processor=[record], **settings)
    steps = iter(expected_scores)
    found = fast.generate(**prompt, **STEPS, **SCORED, logits_processor=[follow], **settings)
    assert_close(found.logits, expected.logits, tolerance)


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        *(
            pytest.param(x, marks=slow)
            for x in ("gpt2", "t5", "whisper", "mistral", "qwen3", "gemma", "neox")
        ),
    ],
)
def test_generate_is_fused_and_compiles_no_more_at_other_sizes(name):
    plain, fast, inputs = both(name)
    # Dynamo takes sizes that are equal by chance for one, as a batch of 3 and Mistral's cache.
    assert_same_steps(plain, fast, prompt_of(inputs, 6, 7))
    assert not any(
        x in eager_notes(fast) for x in ("attention", "softmax", "whole graph", "breaks", "rsqrt")
    )
    before = graph_count()
    for shape in [(5, 9), (3, 11)]:
        assert_same_steps(plain, fast, prompt_of(inputs, *shape))
    assert graph_count() == before


@slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"num_beams": 3}),
        ("llama", {"cache_implementation": "static"}),
        ("llama", {"use_cache": False}),
        ("t5", {"num_beams": 3}),
    ],
)
def test_beams_and_other_caches(name, settings):
    plain, fast, inputs = both(name)
    for batch in (1, 2):
        assert_same_steps(plain, fast, prompt_of(inputs, batch, 7), **settings)
    assert not any(x in eager_notes(fast) for x in ("attention", "whole graph"))


@slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("llama", torch.bfloat16), ("gpt2", torch.float16), ("gemma", torch.bfloat16)],
)
def test_16_bit_models_get_the_same_fusions(name, dtype):
    plain, fast, inputs = both(name, dtype)
    assert_same_steps(plain, fast, prompt_of(inputs, 1, 7), 0.04)
    assert not any(
        x in eager_notes(fast)
        for x in ("attention", "rsqrt", "silu", "tanh", "neg", "layer_norm x", "whole graph")
    )


@slow
@torch.no_grad()
def test_a_cache_that_is_forked_or_cut_stays_right():
    _, fast, inputs = both("llama")
    ids = inputs(1, 12)["input_ids"]
    cache = fast(ids[:, :7], use_cache=True).past_key_values
    fork = copy.copy(cache)
    fork.layers = [*map(copy.copy, cache.layers)]
    first = fast(ids[:, 7:8], past_key_values=cache).logits
    fast(ids[:, 11:], past_key_values=fork)
    assert_close(
        fast(ids[:, 8:9], past_key_values=cache).logits, fast(ids[:, :9]).logits[:, 8:], 1e-3
    )
    cache.crop(-2)
    assert_same_bits(fast(ids[:, 7:8], past_key_values=cache).logits, first)


@slow
@pytest.mark.parametrize("name", ["llama", "mistral"])
@torch.no_grad()
def test_a_cache_grows_in_place_only_while_nobody_holds_the_shorter_one(name):
    _, fast, inputs = both(name)
    ids = inputs(1, 12)["input_ids"]
    cache = fast(ids[:, :6], use_cache=True).past_key_values
    # Dynamo holds the inputs of a call that compiles.
    fast(ids[:, 6:7], past_key_values=cache)
    layer = cache.layers[0]
    address = layer.keys.untyped_storage().data_ptr()
    fast(ids[:, 7:8], past_key_values=cache)
    assert layer.keys.untyped_storage().data_ptr() == address

    held = layer.keys[:, :, 1:]
    buffer = torch.empty(0).set_(held.untyped_storage())[16:]
    before = buffer.clone()
    assert before.count_nonzero() == 8 * held.shape[1] * held.shape[3]
    fast(ids[:, 8:9], past_key_values=cache)
    assert_same_bits(buffer, before)
    longer = layer.keys.clone()
    held.zero_()
    assert_same_bits(layer.keys, longer)
    assert_close(
        fast(ids[:, 9:10], past_key_values=cache).logits, fast(ids[:, :10]).logits[:, 9:], 1e-3
    )


@slow
def test_keys_and_values_go_into_a_cache_without_another_copy(monkeypatch):
    names, step_text = [], bundle_runs.step_text
    monkeypatch.setattr(bundle_runs, "step_text", lambda *x: names.append(x[1]) or step_text(*x))
    plain, fast, inputs = both("whisper")
    assert_same_steps(plain, fast, prompt_of(inputs, 2, 7))
    assert "append" in names
    assert "contiguous" not in names
