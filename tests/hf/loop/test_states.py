"""Models with recurrent layers or experts, in the native loop."""

import copy
import functools

import pytest
import torch
import transformers
from native_loop import SCORED, cache_of, logits_of, natively, prompts, tokens
from zoo import ZOO

import graph_quant as gq
from graph_quant.hf.loop import caches
from helpers import assert_close, assert_same_bits, eager_notes

slow = pytest.mark.slow
pytestmark = pytest.mark.skipif(
    tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27),
    reason="this transformers holds its states in another way",
)
RECURRENT = ["lfm2", pytest.param("mamba2", marks=slow), pytest.param("qwen3_5", marks=slow)]


@functools.cache
def pair(name):
    plain = gq.quantize_dynamic(ZOO[name].build(), gq.Config(probe=False, reuse_prompts=999))
    return plain, gq.compile(copy.deepcopy(plain))


def last_logits(plain, sequence, count):
    with torch.no_grad():
        return plain(sequence[None, :-1]).logits[0, -count:]


@pytest.mark.parametrize("name", RECURRENT)
def test_the_returned_cache_can_be_continued(name):
    plain, fast = pair(name)
    given = prompts(7, 3)
    with natively(fast):
        output = fast.generate(**given, **tokens(5), **SCORED)
    ids, cache = output.sequences, cache_of(output)
    assert_close(torch.stack(output.logits, 1)[1], last_logits(plain, ids[1, 4:], 5))
    with torch.no_grad():
        expected = cache_of(plain(ids[:1, :-1], use_cache=True))
    assert_close([x[:1] for x in caches.states_of(cache)], caches.states_of(expected))
    assert cache.get_seq_length() == 11

    longer = {
        "input_ids": ids,
        "attention_mask": (torch.arange(12) >= torch.tensor([[0], [4]])) * 1,
    }
    found = logits_of(fast, **longer, **tokens(1), cache=cache)
    assert_close(found[0], last_logits(plain, torch.cat([ids[0], ids[0, :1]]), 1))
    assert "own loop" in eager_notes(fast)
    gq.compile(fast)


@pytest.mark.parametrize("name", [*RECURRENT, "qwen3_moe", pytest.param("gpt_oss", marks=slow)])
def test_a_prompt_has_the_same_bits_alone_in_a_batch_and_in_a_beam(name):
    fast, given = pair(name)[1], prompts(9, 1, 20)
    with natively(fast):
        together = logits_of(fast, **given, **tokens(4))
        for row, length in enumerate((9, 1, 20)):
            alone = given["input_ids"][row : row + 1, -length:]
            assert_same_bits(logits_of(fast, input_ids=alone, **tokens(4))[0], together[row])
        beams = fast.generate(alone, num_beams=3, **tokens(4), **SCORED)
        path = beams.sequences[0, 20:]

        def forced(ids, scores):
            return scores.index_fill(1, path[ids.shape[1] - 20], 1e4)

        expected = logits_of(fast, input_ids=alone, logits_processor=[forced], **tokens(4))[0]
    found = [logits[row] for logits, row in zip(beams.logits, beams.beam_indices[0], strict=True)]
    assert_same_bits(torch.stack(found), expected)


@slow
@pytest.mark.parametrize("name", ["mamba2", "qwen3_moe"])
def test_the_reference_ops_decode_them_too(name):
    fast, given = pair(name)[1], prompts(3, 2) | tokens(2)
    with natively(fast):
        expected = logits_of(fast, **given)[:, 0]
        with gq.use_kernels("reference"):
            assert_close(logits_of(fast, **given)[:, 0], expected)


@slow
def test_a_write_to_a_weight_that_the_program_has_derived_from_is_seen():
    plain, fast = (copy.deepcopy(x) for x in pair("mamba2"))
    given = prompts(1) | tokens(6)
    fast.generate(**given)
    for model in (plain, fast):
        model.backbone.layers[0].mixer.D.data.mul_(-2)
    with natively(fast):
        output = fast.generate(**given, **SCORED)
    assert_close(torch.cat(output.logits), last_logits(plain, output.sequences[0], 6))
