"""Given the same logits, the native loop must do exactly what the library's own does."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from native_loop import Collector, logits_of, natively, prompts, shared_pair, tokens
from tiny_models import VOCABULARY, tokenizer

import graph_quant as gq
from graph_quant.hf.loop.caches import keys_and_values
from graph_quant.hf.loop.sampling import Sampler
from helpers import assert_same_bits, calls_of

DETAILS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
# So many that texts end at different steps.
ENDS = {"eos_token_id": list(range(10, VOCABULARY, 9)), "pad_token_id": 0}


@functools.cache
def models():
    """The first has the library's loop, and the second one's logits."""
    plain, fast = shared_pair("llama")
    plain = copy.deepcopy(plain)

    def with_native_logits(_, __, kwargs, output):
        ids, mask = kwargs["input_ids"], kwargs.get("attention_mask")
        mask = torch.ones_like(ids) if mask is None else mask
        output.logits = logits_of(fast, input_ids=ids, attention_mask=mask, max_new_tokens=1)
        return output

    plain.register_forward_hook(with_native_logits, with_kwargs=True)
    return plain, fast


def assert_as_the_library(given):
    library, fast = models()
    expected = library.generate(**given, **DETAILS, use_cache=False)
    with natively(fast):
        plain, detailed = fast.generate(**given), fast.generate(**given, **DETAILS)
    assert type(detailed) is type(expected)
    torch.testing.assert_close(plain, expected.sequences)
    for name, value in expected.items():
        torch.testing.assert_close(detailed[name], value)
    return expected


def odd_tokens_win(input_ids, scores):
    return scores + 0.1 * (torch.arange(VOCABULARY) % 2) * (input_ids.shape[1] % 3)


def ends_on_a_multiple_of_five(input_ids, scores, **_):
    return input_ids[:, -1] % 5 == 0


SETTINGS = {
    "plain": {},
    "ends": ENDS,
    "least new tokens": ENDS | {"min_new_tokens": 6},
    "least length": ENDS | {"min_length": 12},
    "penalty": {"repetition_penalty": 1.7},
    "suppressed": {"suppress_tokens": [*range(60)], "begin_suppress_tokens": [*range(60, 110)]},
    "forced end": ENDS | {"forced_eos_token_id": 10, "eos_token_id": [*range(10, VOCABULARY, 19)]},
    "forced token that is no end": ENDS
    | {"logits_processor": [hf.ForcedEOSTokenLogitsProcessor(11, 3)], "repetition_penalty": 1.2},
    "other processors": {"no_repeat_ngram_size": 1, "forced_eos_token_id": 2, "min_length": 9},
    "own processor": {"logits_processor": [odd_tokens_win], "repetition_penalty": 1.2},
    "own criterion": {"stopping_criteria": [ends_on_a_multiple_of_five]},
    "another order": {
        "logits_processor": [hf.TopKLogitsWarper(2), hf.RepetitionPenaltyLogitsProcessor(9.0)]
    },
    "another filter": {"logits_processor": [hf.TopPLogitsWarper(0.01, -5.0, 3)]},
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("lengths", [(5,), (7, 2, 4)])
def test_greedy_search(name, lengths):
    assert_as_the_library(prompts(*lengths) | {"max_new_tokens": 10} | SETTINGS[name])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        ENDS | {"num_return_sequences": 3},
        ENDS | {"early_stopping": True},
        ENDS | {"early_stopping": "never", "length_penalty": 2.0},
        ENDS | {"length_penalty": -1.0, "min_new_tokens": 3, "pad_token_id": 1},
        ENDS | {"length_penalty": 0.0, "no_repeat_ngram_size": 2},
        SETTINGS["own processor"] | SETTINGS["own criterion"],
    ],
    ids=lambda x: "+".join(x),
)
def test_beam_search(settings):
    # The beams fork at a page's edge too.
    assert_as_the_library(prompts(28, 30) | {"max_new_tokens": 8, "num_beams": 3} | settings)


def test_sampling_has_the_librarys_distribution_and_follows_the_seed():
    library, fast = models()
    given = prompts(5) | {"do_sample": True, "temperature": 0.1, "top_k": 9, "top_p": 0.8}
    scores = library.generate(**given, **DETAILS, max_new_tokens=1, use_cache=False).scores
    drawn = fast.generate(**given, max_new_tokens=1, num_return_sequences=1500)[:, -1]
    shares, expected = drawn.bincount(minlength=VOCABULARY) / 1500, scores[0][0].softmax(0)
    assert ((shares - expected).abs() <= 4 * (expected / 1500).sqrt()).all()

    def sample(seed, **more):
        torch.manual_seed(seed)
        return fast.generate(**given, **tokens(40), **more)

    assert sample(1).equal(sample(1))
    assert not sample(1).equal(sample(2))
    assert sample(1).equal(sample(1, **DETAILS).sequences)
    assert sample(1).equal(sample(1, streamer=Collector()))
    assert sample(1).equal(sample(1, prompt_lookup_num_tokens=4))


@pytest.mark.parametrize("more", [{}, DETAILS])
def test_sampling_with_every_token_hidden_is_an_error(more):
    given = prompts(3) | {"do_sample": True, "suppress_tokens": [*range(VOCABULARY)]}
    with pytest.raises(gq.GraphQuantError, match="hide every token"):
        models()[1].generate(**given, max_new_tokens=2, **more)


@pytest.mark.parametrize("more", [{}, DETAILS])
def test_a_streamer_gets_what_the_library_gives_it(more):
    library, fast = models()
    given, expected, found = prompts(4, 6) | ENDS | {"max_new_tokens": 9}, Collector(), Collector()
    library.generate(**given, streamer=expected, use_cache=False)
    with natively(fast):
        fast.generate(**given, **more, streamer=found)
    assert (found.values, found.has_ended) == (expected.values, True)


def test_stop_strings_get_their_tokenizer():
    words = tokenizer().all_special_tokens + [*"abcdef"] + [f"##{x}" for x in "abcdef"]
    words += [f"w{index}x" for index in range(len(words), VOCABULARY)]
    long = hf.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    fast, given = models()[1], prompts(5) | {"max_new_tokens": 8, "suppress_tokens": [*range(20)]}
    stop = words[fast.generate(**given)[0, 7]]
    expected = assert_as_the_library(given | {"stop_strings": [stop], "tokenizer": long})
    assert expected.sequences.shape[1] <= 8


@pytest.mark.parametrize("count", [1, 2, 7, 34])
def test_the_loop_runs_ahead_of_the_librarys_criteria_and_streamers_unseen(count):
    fast, given = models()[1], prompts(5) | {"suppress_tokens": [0, 1, 2]}
    whole = fast.generate(**given, max_new_tokens=40)

    class AtLength(hf.StoppingCriteria):
        __module__ = hf.StoppingCriteria.__module__

        def __call__(self, input_ids, scores):
            return torch.tensor([input_ids.shape[1] >= 5 + count])

    words = SimpleNamespace(decode=lambda ids, **_: "".join(f"{x} " for x in ids))
    streamer = hf.TextIteratorStreamer(words)
    watched = {"stopping_criteria": [AtLength()], "streamer": streamer}
    with calls_of(Sampler, "_let_decoder_pick") as picks, natively(fast):
        found = fast.generate(**given, **watched, max_new_tokens=40, return_dict_in_generate=True)
    assert found.sequences.equal(whole[:, : 5 + count])
    assert "".join(streamer).split() == [*map(str, found.sequences[0].tolist())]
    assert picks.call_count <= 1 + (count + 1) // 2
    expected = fast.generate(**given, max_new_tokens=count, return_dict_in_generate=True)
    caches = (keys_and_values(x.past_key_values) for x in (found, expected))
    assert_same_bits(*caches)


def test_python_runs_once_for_a_page_of_tokens_and_prompt_lookup_changes_none():
    fast, given = models()[1], prompts(5) | tokens(64)
    with calls_of(Sampler, "_let_decoder_pick") as picks, natively(fast):
        expected = fast.generate(**given)
        assert picks.call_count == 2
        streamer = Collector()
        found = fast.generate(**given, prompt_lookup_num_tokens=6, streamer=streamer)
    assert found.equal(expected)
    assert [token for (row,) in streamer.values for token in row] == expected[0].tolist()
    assert len(streamer.values) < 50


def test_python_picks_only_the_forced_tokens():
    given = prompts(1) | {"forced_bos_token_id": 7, "forced_eos_token_id": 2} | tokens(20)
    found = assert_as_the_library(given).sequences[0]
    assert (found[1], found[-1]) == (7, 2)
    with calls_of(Sampler, "_pick_one") as picks:
        models()[1].generate(**given)
    assert picks.call_count == 2


def test_generate_batch_gives_each_prompt_its_own_answer():
    fast, config = models()[1], hf.GenerationConfig(max_new_tokens=9, **ENDS)
    inputs = [prompts(length)["input_ids"][0].tolist() for length in range(1, 36)]
    with natively(fast):
        results = fast.generate_batch(inputs, config, progress_bar=False)
    for prompt, result in zip(inputs, results.values(), strict=True):
        assert result.is_finished()
        alone = fast.generate(torch.tensor([prompt]), generation_config=config)
        assert result.prompt_ids + result.generated_tokens == alone[0].tolist()
