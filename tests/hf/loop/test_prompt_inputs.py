"""Prompts that have images or vectors go through `forward`, and the decoder goes on from there."""

import pytest
import torch
from native_loop import (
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
from tiny_models import IMAGE_TOKEN

from graph_quant.hf.loop.batch import Batch
from helpers import assert_close, eager_notes


def with_images(*lengths):
    given = prompts(*lengths)
    given["input_ids"][:, -4:] = IMAGE_TOKEN
    return given | {"pixel_values": torch.randn(len(lengths), 3, 8, 8)}


def as_vectors(model, given):
    vectors = model.get_input_embeddings()(given["input_ids"])
    return {"inputs_embeds": vectors, "attention_mask": given["attention_mask"]}


def test_an_image_is_read_once_and_the_decoder_goes_on():
    plain, fast = shared_pair("llava")
    with natively(fast):
        assert_same_outputs(plain, fast, with_images(9, 6) | tokens(5))


def test_the_same_tokens_with_another_image_reuse_nothing():
    plain, fast = new_pair("llava", reuse_prompts=4096)
    given = with_images(70) | tokens(3)
    with natively(fast):
        for _ in range(2):
            assert_same_outputs(plain, fast, given | {"pixel_values": torch.randn(1, 3, 8, 8)})
        del given["pixel_values"]
        assert_same_outputs(plain, fast, given)


@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("has_tokens", [False, True])
def test_vectors_may_stand_for_the_prompt(name, has_tokens):
    (plain, fast), given = shared_pair(name), prompts(9, 5)
    given = (given if has_tokens else {}) | as_vectors(plain, given)
    with natively(fast):
        assert_same_outputs(plain, fast, given | tokens(5))


@pytest.mark.parametrize(
    "settings",
    [{}, {"repetition_penalty": 1.5}, {"do_sample": True}, {"begin_suppress_tokens": [5]}],
)
def test_after_vectors_the_decoder_picks_what_python_picks(settings):
    plain, fast = shared_pair("llama")
    given = as_vectors(plain, prompts(9, 5)) | tokens(40) | settings
    with natively(fast):
        torch.manual_seed(0)
        picked = fast.generate(**given)
        torch.manual_seed(0)
        watched = fast.generate(**given, output_scores=True, return_dict_in_generate=True)
    assert picked.shape == (2, 40)
    assert torch.equal(picked, watched.sequences)


def test_beams_go_on_from_vectors():
    plain, fast = shared_pair("llama")
    given = as_vectors(plain, prompts(9, 5)) | tokens(4) | {"num_beams": 2}
    given |= {"logits_processor": [forced], "return_dict_in_generate": True}
    with natively(fast):
        found, expected = fast.generate(**given), plain.generate(**given)
    assert torch.equal(found.sequences, expected.sequences)
    assert cache_of(found).get_seq_length() == cache_of(expected).get_seq_length()


def test_forward_can_take_over_after_vectors(monkeypatch):
    plain, fast = shared_pair("llama")
    given = as_vectors(plain, prompts(9, 5)) | tokens(6) | {"logits_processor": [forced]}
    can_step = Batch.can_step
    monkeypatch.setattr(Batch, "can_step", lambda x, length: length < 3 and can_step(x, length))
    assert_close(logits_of(fast, **given), logits_of(plain, **given))


def test_an_input_that_later_steps_get_too_is_left_to_the_library():
    plain, fast = new_pair("gpt2")
    given = prompts(5) | tokens(3) | {"token_type_ids": torch.ones(1, 5, dtype=torch.int64)}
    assert_same_outputs(plain, fast, given)
    assert "it is given token_type_ids" in eager_notes(fast)
