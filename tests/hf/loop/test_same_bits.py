"""A prompt's logits have the same bits, whatever is computed beside or before them."""

import operator
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from native_loop import (
    SCORED,
    Collector,
    logits_of,
    natively,
    new_pair,
    prompts,
    shared_pair,
    tokens,
)
from tiny_models import text

from graph_quant_runtime.sequence import TokenSequence
from helpers import assert_same_bits, calls_of, ops, threads


def alone(given, row):
    return {"input_ids": given["input_ids"][row, given["attention_mask"][row] == 1][None]}


@pytest.mark.parametrize("name", ["llama", "gpt2", "mistral", "t5"])
def test_in_any_batch_and_on_any_number_of_threads(name):
    fast, settings = shared_pair(name)[1], tokens(5)
    given = prompts(300, 1, 33, 7)
    if name == "t5":
        given, settings = text(3, 41), settings | {"decoder_start_token_id": 0}
    with threads(3), natively(fast):
        together = logits_of(fast, **given, **settings)
    for row, expected in enumerate(together):
        assert_same_bits(logits_of(fast, **alone(given, row), **settings)[0], expected)


@pytest.mark.parametrize("attention", ["float32", "int8"])
def test_as_a_prompt_as_generated_tokens_and_as_a_beam(attention):
    fast = shared_pair("llama", attention=attention)[1]
    output = fast.generate(**prompts(250), **tokens(12), **SCORED, num_beams=3)
    as_prompt = logits_of(fast, input_ids=output.sequences[:, :-1], max_new_tokens=1)
    assert_same_bits(as_prompt[0, 0], output.logits[-1][output.beam_indices[0, -1]])


def fed_tokens(work):
    """The most tokens that the decoder is asked to compute at once."""
    counts, ask = [], TokenSequence.ask_for_logits
    with calls_of(TokenSequence, "ask_for_logits") as asked:
        asked.side_effect = lambda x, row: counts.append(x.length - x.cached) or ask(x, row)
        return work(), max(counts)


def test_with_a_reused_prefix_and_after_drafts():
    fresh, keeping = shared_pair("llama")[1], new_pair("llama", reuse_prompts=200)[1]
    answer = keeping.generate(**prompts(45), **tokens(50), prompt_lookup_num_tokens=5)
    more = prompts(6)["input_ids"]
    for shared, fed in ((95, 7), (64, 6), (40, 6), (0, 6)):
        given = {"input_ids": torch.cat([answer[:, :shared], more], 1)} | tokens(3)
        found, count = fed_tokens(lambda given=given: logits_of(keeping, **given))
        assert_same_bits(found, logits_of(fresh, **given))
        assert count == fed


def test_no_more_tokens_are_kept_than_were_asked_for():
    keeping = new_pair("llama", reuse_prompts=50)[1]
    first, second = (prompts(length) | tokens(1) for length in (70, 20))
    counts = [
        fed_tokens(lambda given=given: logits_of(keeping, **given))[1]
        for given in (first, first, second, second, first)
    ]
    assert counts == [70, 20, 20, 1, 70]


@pytest.mark.parametrize("name", ["input_layernorm.weight", "self_attn.v_proj.matrix.scale"])
@torch.no_grad()
def test_a_write_to_a_weight_drops_the_kept_prompts(name):
    fresh, keeping = new_pair("llama")[1], new_pair("llama", reuse_prompts=200)[1]
    given = prompts(20) | tokens(1)
    logits_of(keeping, **given)
    for model in (fresh, keeping):
        operator.attrgetter(name)(model.model.layers[0]).mul_(3)
    assert_same_bits(logits_of(keeping, **given), logits_of(fresh, **given))


def test_a_loaded_state_drops_the_kept_prompts():
    plain, keeping = new_pair("llama", reuse_prompts=200)
    given = prompts(20) | tokens(1)
    before = logits_of(keeping, **given)
    state = {name: x.clone() for name, x in plain.state_dict().items()}
    state["model.layers.0.input_layernorm.weight"] *= -1
    keeping.load_state_dict(state)
    after, count = fed_tokens(lambda: logits_of(keeping, **given))
    assert count == 20
    assert not after.equal(before)


def test_beside_other_callers_who_fail_or_wait():
    fast, requests = shared_pair("llama")[1], [prompts(n) | tokens(60) for n in (3, 280, 17, 40)]
    expected = [logits_of(fast, **x) for x in requests]
    others_are_done, start = threading.Event(), threading.Barrier(6)

    def generate(given, **more):
        start.wait()
        return logits_of(fast, **given, **more)

    def fail(count):
        if count == 5:
            raise KeyboardInterrupt

    stalling = Collector(lambda count: count == 3 and others_are_done.wait(60))
    with (
        mock.patch.object(ops.decode, "default", wraps=ops.decode.default) as steps,
        ThreadPoolExecutor(6) as pool,
    ):
        stalled = pool.submit(generate, requests[0], streamer=stalling)
        failed = pool.submit(generate, requests[0], streamer=Collector(fail))
        found = [*pool.map(generate, requests)]
        assert not stalled.done()
        others_are_done.set()
    assert_same_bits([*found, stalled.result()], [*expected, expected[0]])
    assert isinstance(failed.exception(), KeyboardInterrupt)
    assert max(len(call.args[4]) for call in steps.call_args_list) > 1


def test_pages_behind_every_window_are_freed_and_never_reused(monkeypatch):
    fast, given = new_pair("mistral", reuse_prompts=1024)[1], prompts(5) | tokens(300)
    with calls_of(TokenSequence, "arrays") as arrays:
        output = fast.generate(**given, **SCORED)
    assert len({id(page) for page in arrays.call_args.args[0].pages}) <= 5
    monkeypatch.setattr(TokenSequence, "_free_old_pages", lambda *_: None)
    whole = new_pair("mistral")[1]
    assert_same_bits(output.logits, whole.generate(**given, **SCORED).logits)
    for length in (100, 290):
        again = {"input_ids": output.sequences[:, :length], **tokens(2)}
        assert_same_bits(logits_of(fast, **again), logits_of(whole, **again))
