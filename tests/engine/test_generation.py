import copy
import pickle
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from compiled_models import pair, tiny_pair
from tiny_models import VOCABULARY, tokenizer

from graph_quant.decoding.refusal import Refusal
from graph_quant.engine import plans
from graph_quant.engine.recorder import Recorder
from graph_quant.engine.replay.call_state import CallState
from graph_quant.engine.replay.journal import Journal
from graph_quant.hf.loop import methods
from graph_quant.program import running
from helpers import assert_close, assert_same_bits, calls_of, eager_notes

slow = pytest.mark.slow
in_both_loops = pytest.mark.parametrize("loop", ["library", "native"], indirect=True)
STEPS = {"min_new_tokens": 12, "max_new_tokens": 12, "do_sample": False}
SCORED = {"output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(autouse=True)
def loop(request, monkeypatch):
    """These tests are of the compiled `forward` in the library's loop, unless they ask for both."""
    if getattr(request, "param", "library") == "library":
        monkeypatch.setattr(methods, "_check_model", mock.Mock(side_effect=Refusal("of a test")))


def prompt_of(inputs, batch, length):
    given = inputs(batch, length)
    given.pop("decoder_input_ids", None)
    is_decoder = "attention_mask" in given and inputs.__name__ == "text"
    return {name: x.flip(1) for name, x in given.items()} if is_decoder else given


def assert_same_steps(plain, fast, prompt, tolerance=0.02, tokens=6, **settings):
    """The compiled model must choose the uncompiled one's tokens, or one that nearly ties. It is
    then kept on the same text, so that the later steps can be compared too."""
    expected_scores = []
    settings |= {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}

    def record(_, scores):
        expected_scores.append(scores.clone())
        return scores

    def follow(_, scores):
        expected = next(steps)
        chosen = expected.gather(1, scores.argmax(1, keepdim=True))[:, 0]
        spread = expected[expected.isfinite()].std()
        assert (expected.amax(1) - chosen <= 5 * tolerance * spread).all()
        return expected

    expected = plain.generate(**prompt, **SCORED, logits_processor=[record], **settings)
    steps = iter(expected_scores)
    found = fast.generate(**prompt, **SCORED, logits_processor=[follow], **settings)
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
def test_generate_is_fused_and_needs_no_new_plan_at_other_sizes(name):
    plain, fast, inputs = tiny_pair(name)
    assert_same_steps(plain, fast, prompt_of(inputs, 6, 7))
    assert not any(
        x in eager_notes(fast) for x in ("attention", "softmax", "whole graph", "breaks", "rsqrt")
    )
    with calls_of(plans, "fuse") as fuse:
        for shape in [(5, 9), (3, 11)]:
            assert_same_steps(plain, fast, prompt_of(inputs, *shape))
    assert fuse.call_count == 0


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
    plain, fast, inputs = tiny_pair(name)
    for batch in (1, 2):
        assert_same_steps(plain, fast, prompt_of(inputs, batch, 7), **settings)
    assert not any(x in eager_notes(fast) for x in ("attention", "whole graph"))


@slow
@pytest.mark.parametrize(
    ("name", "dtype"),
    [("llama", torch.bfloat16), ("gpt2", torch.float16), ("gemma", torch.bfloat16)],
)
def test_16_bit_models_get_the_same_fusions(name, dtype):
    plain, fast, inputs = tiny_pair(name, dtype)
    assert_same_steps(plain, fast, prompt_of(inputs, 1, 7), 0.04)
    assert not any(
        x in eager_notes(fast)
        for x in ("attention", "rsqrt", "silu", "tanh", "neg", "layer_norm x", "whole graph")
    )


@slow
@torch.no_grad()
def test_a_cache_that_is_forked_or_cut_stays_right():
    _, fast, inputs = tiny_pair("llama")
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


def cached_tensors(cache):
    return {
        f"{i}.{name}": getattr(x, name)
        for i, x in enumerate(cache.layers)
        for name in ("keys", "values")
    }


@in_both_loops
@torch.no_grad()
def test_a_cache_that_the_caller_gets_is_made_of_ordinary_tensors():
    plain, fast, inputs = tiny_pair("llama")
    prompt = prompt_of(inputs, 2, 7)
    cache = fast.generate(**prompt, **STEPS, return_dict_in_generate=True).past_key_values
    for _ in range(6):
        older = cached_tensors(cache)
        assert all(x.untyped_storage().nbytes() == x.nbytes for x in older.values())
        safetensors.torch.save(older)
        twin, token = copy.deepcopy(cache), prompt["input_ids"][:, -1:]
        found = fast(token, past_key_values=cache).logits
        assert_close(found, plain(token, past_key_values=twin).logits, 0.01)
        for x in older.values():
            x.view(-1).zero_()
        assert_close(cached_tensors(cache), cached_tensors(twin), 0.01)


@pytest.mark.parametrize("name", ["llama", "whisper", pytest.param("t5", marks=slow)])
def test_a_later_generate_runs_the_models_python_only_for_its_prompt(name):
    _, fast, inputs = tiny_pair(name)
    prompt = prompt_of(inputs, 2, 7)
    first = fast.generate(**prompt, **STEPS, **SCORED)
    fast.generate(**prompt, **STEPS, **SCORED)
    with calls_of(Recorder, "call") as recorded:
        later = fast.generate(**prompt, **STEPS, **SCORED)
    assert recorded.call_count <= 3
    assert_same_bits(later.logits, first.logits)


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 100.0, **settings}}


LENGTH_READERS = {
    "window": ("Mistral", {"sliding_window": 14}),
    "dynamic rope": ("Llama", {"max_position_embeddings": 14, **rope("dynamic", factor=8.0)}),
    "long rope": (
        "Llama",
        rope(
            "longrope",
            original_max_position_embeddings=14,
            short_factor=[1.0] * 8,
            long_factor=[7.0] * 8,
            factor=4.0,
        ),
    ),
    "alibi": ("Bloom", {}),
    "eager attention": ("Llama", {"attn_implementation": "eager"}),
}


@slow
@in_both_loops
@pytest.mark.parametrize("kind", LENGTH_READERS)
def test_python_that_reads_the_length_is_followed(kind):
    family, settings = LENGTH_READERS[kind]
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    if family != "Bloom":
        sizes |= {"num_key_value_heads": 2, "intermediate_size": 96}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=VOCABULARY, initializer_range=0.12, pad_token_id=0, **sizes, **settings
    )
    plain, fast = pair(transformers.AutoModelForCausalLM.from_config(config).eval())
    for length in (5, 3, 9, 16):
        ids = torch.randint(3, VOCABULARY, (2, length))
        assert_same_steps(plain, fast, {"input_ids": ids}, 0.04, tokens=16)


@in_both_loops
def test_a_hook_runs_at_every_token():
    _, fast, inputs = tiny_pair("llama")
    prompt, lengths = prompt_of(inputs, 1, 7), []
    fast.generate(**prompt, **STEPS)
    fast.model.norm.register_forward_hook(lambda _, __, y: lengths.append(y.shape[1]))
    fast.generate(**prompt, **STEPS)
    assert lengths == [7] + [1] * 11


@in_both_loops
def test_a_processor_may_change_the_model_between_two_tokens():
    plain, fast, inputs = tiny_pair("llama")
    prompt, results = prompt_of(inputs, 1, 7), []
    fast.generate(**prompt, **STEPS)
    for model in (plain, fast):

        def change(ids, scores, model=model):
            if ids.shape[1] == 14:
                model.model.norm.variance_epsilon = 1.0
            return scores.index_fill(1, torch.tensor([ids.shape[1]]), 1e9)

        results.append(
            model.generate(**prompt, **STEPS, **SCORED, logits_processor=[change]).logits
        )
    assert_close(results[1], results[0], 0.02)


@in_both_loops
def test_a_request_past_the_models_length_gets_the_librarys_error():
    plain, fast, _ = tiny_pair("gpt2")
    ids, errors = torch.randint(3, VOCABULARY, (1, 1016)), []
    for model in (plain, fast):
        with pytest.raises((IndexError, RuntimeError)) as error:
            model.generate(ids, **STEPS)
        errors.append(str(error.value))
    assert errors[0] == errors[1]


@in_both_loops
def test_a_copy_generates_with_its_own_weights():
    _, fast, inputs = tiny_pair("llama")
    prompt = prompt_of(inputs, 1, 7)
    expected = fast.generate(**prompt, **STEPS, **SCORED).logits
    duplicates = copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))
    fast.model.norm.weight.data.neg_()
    for duplicate in duplicates:
        assert_same_bits(duplicate.generate(**prompt, **STEPS, **SCORED).logits, expected)


@slow
def test_keys_and_values_go_into_a_cache_without_another_copy(monkeypatch):
    names, to_text = [], running.to_text
    monkeypatch.setattr(
        running, "to_text", lambda x: names.extend(y.op for y in x.steps) or to_text(x)
    )
    plain, fast, inputs = tiny_pair("whisper")
    assert_same_steps(plain, fast, prompt_of(inputs, 2, 7))
    assert "append" in names
    assert "contiguous" not in names


def test_a_tokenizer_given_to_generate_is_not_searched_and_steps_are_still_replayed():
    plain, fast, inputs = tiny_pair("llama")
    prompt, words = prompt_of(inputs, 1, 5), tokenizer()
    assert CallState({"tokenizer": words}).values == []
    assert_same_steps(plain, fast, prompt, tokenizer=words)
    with calls_of(Journal, "replay") as replays:
        fast.generate(**prompt, **STEPS, tokenizer=words)
    assert replays.call_count >= STEPS["max_new_tokens"] // 2
