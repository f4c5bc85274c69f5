"""The decoder must compute the model's own step, or leave the request to the library."""

import copy
import gc
import weakref

import pytest
import torch
import transformers as hf
from native_loop import (
    SCORED,
    Collector,
    assert_same_outputs,
    cache_of,
    forced,
    logits_of,
    natively,
    new_pair,
    prompts,
    shared_pair,
    tokens,
)
from tiny_models import VOCABULARY, text

import graph_quant as gq
from graph_quant.engine import plans
from graph_quant.hf.loop.caches import keys_and_values
from graph_quant.hf.loop.decoders import Builder
from helpers import assert_close, assert_same_bits, calls_of, eager_notes

slow = pytest.mark.slow


def request_for(name, *lengths):
    if name == "whisper":
        return {"input_features": torch.randn(len(lengths), 8, 20)}
    if name in ("t5", "m2m_100"):
        return text(len(lengths), max(lengths)) | {"decoder_start_token_id": 0}
    return prompts(*lengths)


@pytest.mark.parametrize(
    "name",
    [
        *("llama", "gpt2", "mistral", "t5", "whisper"),
        *(pytest.param(x, marks=slow) for x in ("qwen3", "gemma", "neox", "m2m_100", "deepseek")),
    ],
)
def test_one_decoder_takes_every_batch_and_length(name):
    plain, fast = shared_pair(name)
    with natively(fast):
        assert_same_outputs(plain, fast, request_for(name, 9, 3) | tokens(6))
    with calls_of(Builder, "build") as built, natively(fast):
        assert_same_outputs(plain, fast, request_for(name, 40) | tokens(4))
        assert_same_outputs(plain, fast, request_for(name, 1, 1, 1) | tokens(35))
    assert not built.called


@pytest.mark.parametrize("name", ["bloom", "falcon", "trocr"])
def test_alibi_and_heads_that_are_folded_into_the_batch(name):
    plain, fast = new_pair(name)
    with natively(fast):
        assert_same_outputs(plain, fast, prompts(7, 7) | tokens(40))


@slow
def test_trocr_as_its_checkpoints_are_with_a_pooler_and_no_cache():
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 64}
    encoder = hf.ViTConfig(image_size=16, patch_size=4, num_hidden_layers=1, **sizes)
    sizes = {"d_model": 64, "decoder_attention_heads": 4, "decoder_ffn_dim": 64, "init_std": 0.2}
    decoder = hf.TrOCRConfig(vocab_size=99, decoder_layers=2, **sizes)
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    model = hf.VisionEncoderDecoderModel(config).eval()
    model.generation_config.update(use_cache=False, decoder_start_token_id=2)
    plain = gq.quantize_dynamic(model, gq.Config(probe=False))
    fast, given = gq.compile(copy.deepcopy(plain)), {"pixel_values": torch.randn(2, 3, 16, 16)}
    for options in (tokens(5), tokens(5) | {"num_beams": 2}):
        with natively(fast):
            assert fast.generate(**given, **options).equal(plain.generate(**given, **options))


@slow
def test_a_padding_token_that_the_model_gives_no_position():
    plain, fast = shared_pair("m2m_100")
    padding, given = plain.config.pad_token_id, request_for("m2m_100", 6) | tokens(6)
    start = given.pop("decoder_start_token_id") + 5

    def pad_the_third(ids, scores):
        return scores.index_fill(1, torch.tensor([padding if ids.shape[1] == 3 else 7]), 1e4)

    for prompt in ([start], [start, padding, 9]):
        more = {"decoder_input_ids": torch.tensor([prompt]), "decoder_start_token_id": start}
        found, expected = (
            logits_of(model, **given, **more, logits_processor=[pad_the_third])
            for model in (fast, plain)
        )
        assert_close(found, expected)
    assert "treats apart" in eager_notes(fast)


@slow
def test_a_compressed_cache_serves_beams_and_can_be_continued():
    plain, fast = new_pair("deepseek")
    given = prompts(9) | tokens(4) | {"logits_processor": [forced]}
    with natively(fast):
        found = logits_of(fast, **given, num_beams=2)
    assert_close(found[0], logits_of(plain, **given, num_beams=2)[0])
    logits = []
    for model in (plain, fast):
        first = model.generate(**given, return_dict_in_generate=True)
        more = tokens(3) | {"sequence_bias": [[[9], 100.0]], "past_key_values": cache_of(first)}
        logits.append(logits_of(model, input_ids=first.sequences, **more))
    assert_close(logits[1], logits[0])
    assert "it continues a compressed cache" in eager_notes(fast)


@slow
@pytest.mark.parametrize(
    ("name", "dtype", "settings", "tolerance"),
    [
        ("llama", torch.bfloat16, {}, 0.04),
        ("gemma", torch.bfloat16, {}, 0.04),
        ("gpt2", torch.float16, {}, 0.03),
        ("llama", None, {"weights": "uint4"}, 0.03),
        ("llama", None, {"activations": "group", "group_size": 32, "rotate": False}, 0.03),
        ("llama", None, {"skip": "lm_head"}, 0.03),
        ("llama", None, {"embeddings": False}, 0.03),
        ("llama", torch.bfloat16, {"embeddings": False}, 0.04),
        ("gpt2", None, {"skip": "*.c_fc"}, 0.03),
        ("llama", None, {"attention": "int8"}, 0.04),
        ("whisper", None, {"attention": "int8"}, 0.04),
    ],
)
def test_other_dtypes_and_schemes(name, dtype, settings, tolerance):
    plain, fast = new_pair(name, dtype, **settings)
    with natively(fast):
        assert_same_outputs(plain, fast, request_for(name, 7, 4) | tokens(5), tolerance)


@slow
def test_attention_beside_the_mlp_with_torch_aos_default_spec():
    """The MLP then reads codes that were made for all rows, and the embedding stays in float."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = hf.CohereConfig(
        **sizes, vocab_size=VOCABULARY, num_hidden_layers=2, tie_word_embeddings=False
    )
    config.eos_token_id = 2
    plain = gq.quantize_dynamic(hf.CohereForCausalLM(config).eval())
    with natively(fast := gq.compile(copy.deepcopy(plain))):
        assert_same_outputs(plain, fast, prompts(7, 4) | tokens(3))


@pytest.mark.parametrize("name", ["whisper", pytest.param("t5", marks=slow)])
def test_attention_to_the_source_that_is_spelled_out(name):
    """Whisper switches to it for good once it has been asked for the times of words."""
    plain, fast = new_pair(name)
    for model in (plain, fast):
        model.set_attn_implementation("eager")
    with natively(fast):
        assert_same_outputs(plain, fast, request_for(name, 9, 3) | tokens(6))


def test_the_reference_ops_decode_too():
    plain, fast = new_pair("llama")
    given = prompts(4, 2) | tokens(3)
    with gq.use_kernels("reference"), natively(fast):
        assert_same_outputs(plain, fast, given)
        assert fast.generate(**given).equal(fast.generate(**given, **SCORED).sequences)


def test_a_new_kind_of_request_fuses_nothing():
    fast = new_pair("llama")[1]
    fast.generate(**prompts(5), max_new_tokens=2)
    with calls_of(plans, "fuse") as fuse, natively(fast):
        for more in ({}, {"num_beams": 2}, {"do_sample": True}):
            fast.generate(**prompts(5, 2, 9), max_new_tokens=3, **more)
    assert not fuse.called


def test_a_given_cache_is_continued_and_grows():
    plain, fast = shared_pair("llama")
    first, logits = prompts(35, 6), []
    for model in (plain, fast):
        cache, settings = hf.DynamicCache(), tokens(3) | {"sequence_bias": [[[9], 100.0]]}
        ids = model.generate(**first, **settings, past_key_values=cache)
        known = cache.layers[0].keys.clone()
        ids = torch.cat([ids, ids[:, -4:]], 1)
        second = {"input_ids": ids, "attention_mask": (ids != 0).long()}
        logits.append(logits_of(model, **second, **settings, past_key_values=cache))
        assert cache.get_seq_length() == 35 + 3 + 4 + 2
        assert_same_bits(cache.layers[0].keys[:, :, :37], known)
    assert "own loop" not in eager_notes(fast)
    assert_close(logits[1], logits[0])


def test_the_cache_of_a_text_that_ended_early_holds_its_padding_as_in_the_library():
    plain, fast = shared_pair("llama")
    given = prompts(5, 5) | {"max_new_tokens": 6, "return_dict_in_generate": True}
    given["eos_token_id"] = int(plain.generate(**given).sequences[0, 6])
    output = fast.generate(**given)
    assert output.sequences[0, -1] == 0
    with torch.no_grad():
        expected = cache_of(plain(output.sequences[:, :-1], use_cache=True))
    assert_close(keys_and_values(cache_of(output)), keys_and_values(expected))


def scale_gain(model):
    model.model.norm.weight.data.mul_(torch.linspace(0, 2, 64))


CHANGES = {
    "an attribute": lambda model: setattr(model.model.norm, "variance_epsilon", 1.0),
    "a gain, in place": scale_gain,
    "the angles, in place": lambda model: model.model.rotary_emb.inv_freq.data.mul_(3),
    "a layer less": lambda model: setattr(model.config, "num_hidden_layers", 1),
}


@pytest.mark.parametrize("dtype", [None, pytest.param(torch.bfloat16, marks=slow)])
@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_model_gets_another_decoder(name, dtype):
    plain, fast = new_pair("llama", dtype)
    given = prompts(9) | tokens(3) | {"logits_processor": [forced]}
    before = logits_of(fast, **given)
    CHANGES[name](plain), CHANGES[name](fast)
    with natively(fast):
        found, expected = logits_of(fast, **given), logits_of(plain, **given)
    assert (found - expected).norm() < 0.3 * (before - expected).norm()


@pytest.mark.parametrize("beams", [1, 2])
def test_after_a_callback_changes_the_model_its_forward_takes_over(beams):
    given, results = prompts(9, 4) | tokens(6) | {"num_beams": beams}, []
    for model in new_pair("llama"):

        def change(ids, scores, model=model):
            if ids.shape[1] == 11:
                CHANGES["an attribute"](model)
            # No two beams tie.
            return torch.arange(float(VOCABULARY)).expand_as(scores) / ids.shape[1]

        results.append(logits_of(model, **given, logits_processor=[change]))
    assert_close(results[1][:, 3:], results[0][:, 3:])
    assert "a callback has changed the model" in eager_notes(model)


def test_after_a_streamer_changes_the_model_its_forward_takes_over():
    fast = new_pair("llama")[1]
    streamer = Collector(lambda count: count == 3 and fast.model.norm.weight.data.zero_())
    # All logits are then equal, and the first token wins.
    assert fast.generate(**prompts(4), **tokens(5), streamer=streamer)[0, 6:].tolist() == [0] * 3


REQUESTS = {
    "it has no cache": lambda x: x | {"use_cache": False},
    "its cache is no DynamicCache": lambda x: x | {"cache_implementation": "static"},
    "more than padding": lambda x: x | {"attention_mask": torch.tensor([[1, 0, 1, 1]])},
    "do not count from zero": lambda x: x | {"position_ids": torch.tensor([[0, 2, 4, 6]])},
    "hidden states": lambda x: x | {"output_hidden_states": True},
}


@slow
@pytest.mark.parametrize("reason", REQUESTS)
def test_other_requests_run_in_the_librarys_loop_and_the_summary_says_why(reason):
    plain, fast = new_pair("llama")
    given = REQUESTS[reason](prompts(4)) | tokens(3) | {"logits_processor": [forced]}
    assert_close(logits_of(fast, **given), logits_of(plain, **given))
    assert reason in eager_notes(fast)


@slow
@pytest.mark.parametrize("reason", ["one scale for all tokens", "no native step for erf"])
def test_other_models_run_in_the_librarys_loop(reason):
    plain, fast = new_pair("llama", activations="tensor" if "scale" in reason else "auto")
    for model in (plain, fast) if "erf" in reason else ():
        model.model.layers[0].mlp.act_fn = hf.activations.LaplaceActivation().eval()
    assert_same_outputs(plain, fast, prompts(5) | tokens(3))
    assert reason in eager_notes(fast)


def test_a_model_whose_prompt_sees_later_tokens_is_refused():
    plain, fast = new_pair("llama")
    plain.config.is_causal = fast.config.is_causal = False
    assert_same_outputs(plain, fast, prompts(5) | tokens(3))
    assert "own loop" in eager_notes(fast)


def test_a_token_outside_the_vocabulary_gets_the_uncompiled_models_error():
    with pytest.raises(RuntimeError, match="out of range"):
        new_pair("llama")[1].generate(torch.tensor([[4, VOCABULARY]]), max_new_tokens=1)


def test_a_decoder_made_in_inference_mode_works_outside_it_and_the_reverse():
    fast, given = new_pair("llama")[1], prompts(5)
    with natively(fast):
        with torch.inference_mode():
            short = fast.generate(**given, **tokens(3))
        long = fast.generate(**given, **tokens(40))
        with torch.inference_mode():
            longer = fast.generate(**given, **tokens(80))
    assert longer[:, :45].equal(long)
    assert long[:, :8].equal(short)


def test_a_model_that_has_decoded_is_freed():
    fast = copy.deepcopy(shared_pair("llama")[1])
    fast.generate(**prompts(5), **tokens(2))
    gain = weakref.ref(fast.model.norm.weight)
    del fast
    gc.collect()
    assert gain() is None


def test_a_callback_of_the_garbage_collector_is_not_the_models_code():
    """JAX and memory profilers register one."""
    _, fast = new_pair("llama")
    thresholds = gc.get_threshold()
    gc.callbacks.append(lambda *_: None)
    # So that a young collection is due inside every call.
    gc.set_threshold(5, 10**6)
    try:
        with natively(fast):
            fast.generate(**prompts(5), **tokens(4))
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*thresholds)
    assert gc.isenabled()
