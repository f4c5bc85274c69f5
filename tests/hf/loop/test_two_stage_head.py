"""The two-stage head changes no token. tests/csrc/check_paths.cpp checks its bounds themselves."""

import copy
import functools

import pytest
import torch
import transformers
from native_loop import natively, tokens

import graph_quant as gq

# Not whole panels. The layers are wide, so that there is room for a copy of most of the head.
VOCABULARY = 1003
PROMPTS = torch.arange(3, 33).view(3, 10)


@functools.cache
def quantized(has_bias=False):
    sizes = {"hidden_size": 64, "intermediate_size": 1024, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_attention_heads=4, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(config).eval()
        model.lm_head = torch.nn.Linear(64, VOCABULARY, bias=has_bias)
        # Each of the last tokens ties with an earlier one.
        for x in model.lm_head.parameters():
            x.data[-200:] = x.data[300:500]
    return gq.quantize_dynamic(model, gq.Config(probe=False))


@pytest.fixture
def compiled(monkeypatch):
    def make(switch, has_bias=False):
        monkeypatch.setenv("GRAPH_QUANT_TWO_STAGE_HEAD", switch)
        model = gq.compile(copy.deepcopy(quantized(has_bias)))
        model.generate(PROMPTS, **tokens(3))
        return model

    return make


def answers(model, **options):
    torch.manual_seed(0)
    with natively(model):
        return [model.generate(x, **tokens(60), **options).tolist() for x in (PROMPTS, PROMPTS[:1])]


OPTIONS = [
    {},
    {"repetition_penalty": 3.0},
    {"repetition_penalty": 0.5},
    {"suppress_tokens": [*range(0, VOCABULARY, 2)]},
    {"do_sample": True, "top_k": 2},
    {"do_sample": True, "top_k": 20, "temperature": 0.7, "repetition_penalty": 1.5},
    {"do_sample": True, "top_k": 30, "top_p": 0.8},
    {"do_sample": True, "top_k": 0, "top_p": 0.9},
]


@pytest.mark.parametrize("has_bias", [False, True])
def test_the_tokens_are_those_of_the_whole_head(compiled, has_bias):
    whole, staged = compiled("0", has_bias), compiled("1", has_bias)
    for options in OPTIONS:
        assert answers(staged, **options) == answers(whole, **options), options


def test_a_head_that_is_overwritten_gets_a_new_copy(compiled):
    whole, staged = compiled("0"), compiled("1")
    before = answers(staged)
    for model in (whole, staged):
        matrix = model.lm_head.matrix
        for x in (matrix.codes, matrix.blocks):
            x.data.copy_(x.roll(7, 0))
    assert answers(staged) == answers(whole) != before
