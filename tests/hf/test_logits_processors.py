import copy
import pickle

import pytest
import torch
import transformers
from tiny_models import tiny

import graph_quant as gq
from graph_quant.hf import generation
from helpers import assert_same_bits

HIDING = {
    "min_length": {"min_length": 9, "eos_token_id": [3, 7]},
    "min_new_tokens": {"min_new_tokens": 2, "eos_token_id": 5},
    "suppressed": {"suppress_tokens": [*range(4, 40), 4, 10**6, -1]},
    "at the start": {"begin_suppress_tokens": [2, 9], "num_beams": 2},
    "none in the vocabulary": {"suppress_tokens": [10**6]},
}


def scores(model, **settings):
    ids = torch.arange(10, 22).view(2, 6)
    return model.generate(
        ids, max_new_tokens=5, output_scores=True, return_dict_in_generate=True, **settings
    ).scores


@pytest.mark.parametrize("settings", HIDING.values(), ids=HIDING)
def test_the_scores_are_the_librarys_without_a_search_of_the_vocabulary(settings, monkeypatch):
    q = pickle.loads(pickle.dumps(gq.quantize_dynamic(tiny("llama")[0])))
    stock = copy.deepcopy(q)
    del stock._get_logits_processor
    expected, searched, isin = scores(stock, **settings), [], torch.isin
    monkeypatch.setattr(torch, "isin", lambda x, y: searched.append(x.numel()) or isin(x, y))
    assert_same_bits(scores(q, **settings), expected)
    assert max(searched) < q.config.vocab_size


def test_a_users_processor_keeps_its_class_and_may_change_while_it_runs():
    q, own = gq.quantize_dynamic(tiny("llama")[0]), transformers.SuppressTokensLogitsProcessor([3])

    def move_on(ids, scores):
        own.suppress_tokens = own.suppress_tokens + 1
        return scores

    found = scores(q, logits_processor=[own, move_on], eos_token_id=[])
    assert [x[0].isinf().nonzero().item() for x in found] == [3, 4, 5, 6, 7]
    assert type(own) is transformers.SuppressTokensLogitsProcessor


def test_a_processor_that_the_library_has_changed_runs_as_it_is(monkeypatch):
    kind = transformers.SuppressTokensLogitsProcessor
    monkeypatch.setattr(kind, "__call__", lambda self, input_ids, scores: scores * 0)
    monkeypatch.setattr(generation, "_direct_kind", generation._direct_kind.__wrapped__)
    assert not scores(gq.quantize_dynamic(tiny("llama")[0]), suppress_tokens=[3])[0].any()
