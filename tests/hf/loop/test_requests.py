"""Unusual requests get the uncompiled model's answer, from the native loop or the library's."""

import copy
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from native_loop import Collector, logits_of, natively, new_pair, prompts, shared_pair, tokens
from peft.utils.hotswap import hotswap_adapter
from tiny_models import tiny

import graph_quant as gq
from graph_quant.ops import ops
from graph_quant_runtime.kept_prompts import KeptPrompts
from graph_quant_runtime.sequence import PAGE
from helpers import assert_close, calls_of

# Keeps two models on one text.
ONE_TEXT = {"sequence_bias": [[[9], 100.0]]}


@pytest.mark.parametrize("reader", ["criterion", "processor", "streamer"])
def test_a_callback_sees_the_given_cache_grow(reader):
    def lengths_seen(model):
        cache, seen = hf.DynamicCache(), []

        def look(result):
            seen.append(cache.get_seq_length())
            return result

        callbacks = {
            "criterion": {"stopping_criteria": [lambda *_: look(torch.tensor([False]))]},
            "processor": {"logits_processor": [lambda _, scores: look(scores)]},
            "streamer": {"streamer": Collector(look)},
        }
        model.generate(**prompts(5), **tokens(3), past_key_values=cache, **callbacks[reader])
        return seen[-3:]

    assert [*map(lengths_seen, shared_pair("llama"))] == [[5, 6, 7]] * 2


@pytest.mark.parametrize(
    "settings",
    [
        {"max_length": 8.7, "min_length": 9},
        {"max_length": torch.tensor(9), "min_length": 9},
        {"logits_to_keep": torch.tensor([0]), **tokens(3)},
    ],
    ids=["float", "tensor", "logits_to_keep"],
)
def test_numbers_of_other_types(settings):
    plain, fast = shared_pair("llama")
    given = prompts(5) | settings
    assert fast.generate(**given).shape == plain.generate(**given).shape
    assert_close(logits_of(fast, **given, **ONE_TEXT), logits_of(plain, **given, **ONE_TEXT))


def test_two_decoder_prompts_share_one_source():
    given = prompts(6) | tokens(3) | ONE_TEXT | {"decoder_start_token_id": 0}
    given["decoder_input_ids"] = torch.tensor([[0, 20], [0, 30]])
    expected, found = (logits_of(model, **given) for model in shared_pair("t5"))
    assert_close(found, expected)


@pytest.mark.parametrize("length", [2, 9])
def test_a_cache_has_a_window_that_the_mask_does_not_show(length):
    models, given = new_pair("llama"), prompts(length) | tokens(6) | ONE_TEXT
    for model in models:
        model.config.sliding_window = 4
    expected, found = (logits_of(model, **given) for model in models)
    assert_close(found, expected)


def test_another_default_device():
    models, given = new_pair("llama"), prompts(5) | {"max_new_tokens": 3}
    with torch.device("meta"):
        expected, found = (logits_of(model, **given)[:, 0] for model in models)
    assert_close(found, expected)


def test_a_subclass_generates_after_its_method_has_returned():
    class Lazy(hf.LlamaForCausalLM):
        def generate(self, **given):
            yield from super().generate(**given)[0].tolist()

    fast = gq.compile(gq.quantize_dynamic(Lazy(tiny("llama")[0].config).eval()))
    with natively(fast):
        assert [*fast.generate(**prompts(5), **tokens(2), **ONE_TEXT)][5:] == [9, 9]


def answers(model, inputs, **settings):
    results = model.generate_batch(inputs, hf.GenerationConfig(max_new_tokens=6, **settings))
    return [x.generated_tokens for x in results.values()]


def test_generate_batch_reads_only_the_config_that_it_is_given():
    fast, inputs = new_pair("llama")[1], [[5, 6, 7], [20, 30]]
    greedy = answers(fast, inputs)
    fast.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=3.0)
    with natively(fast):
        assert answers(fast, inputs) == greedy


def test_generate_batch_does_not_count_its_own_padding():
    fast, settings = shared_pair("llama")[1], {"min_length": 10, "eos_token_id": [*range(3, 110)]}
    alone = answers(fast, [[5, 6, 7]], **settings)
    assert answers(fast, [[5, 6, 7], [9] * 20], **settings)[:1] == alone


def test_a_step_is_handed_few_of_many_texts():
    """Else each step would read every waiting text, and the time would grow with their square."""
    fast = shared_pair("llama")[1]
    with mock.patch.object(ops.decode, "default", side_effect=ops.decode.default) as decode:
        fast.generate(**prompts(*[3] * 300), **tokens(2))
    page_counts = [call.args[4] for call in decode.call_args_list]
    assert 1 < max(map(len, page_counts)) <= 128


def hot_swap(model, folder):
    hotswap_adapter(model, str(folder / "other"), "default", "cpu")


def write_through_data(model, _):
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.neg_()


@pytest.mark.parametrize("change", [hot_swap, write_through_data])
def test_kept_prompts_do_not_outlive_an_adapters_weights(change, tmp_path):
    def lora():
        targets = ["k_proj", "v_proj"]
        return peft.LoraConfig(lora_alpha=32, target_modules=targets, init_lora_weights=False)

    plain = peft.get_peft_model(new_pair("llama", reuse_prompts=500)[0], lora())
    plain.add_adapter("other", lora())
    plain.eval().save_pretrained(tmp_path)
    fast, given = gq.compile(copy.deepcopy(plain)), prompts(40) | tokens(1)
    with natively(fast):
        before = logits_of(fast, **given)
        for model in (plain, fast):
            change(model, tmp_path)
        after = logits_of(fast, **given)
    assert not torch.allclose(after, before, atol=0.05)
    assert_close(after, logits_of(plain, **given))


def test_kept_prompts_stay_within_their_pages():
    fast = new_pair("llama", reuse_prompts=4 * PAGE)[1]
    with calls_of(KeptPrompts, "keep") as keep:
        fast.generate(**prompts(*[3] * 30), **tokens(1))
    texts = keep.call_args.args[0]._sequences.values()
    assert sum(len(text.pages) for text in texts) == 4
