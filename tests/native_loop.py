"""Helpers for the tests of the native decoding loop."""

import contextlib
import copy
import functools
from unittest import mock

import torch
from tiny_models import VOCABULARY, tiny

import graph_quant as gq
from graph_quant.hf.loop.batch import Batch
from graph_quant.hf.loop.caches import keys_and_values
from helpers import assert_close, calls_of, eager_notes

SCORED = {"output_logits": True, "return_dict_in_generate": True}


def new_pair(name, dtype=None, **settings):
    """(uncompiled, compiled)"""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = tiny(name)[0].to(dtype)
    plain = gq.quantize_dynamic(model, gq.Config(probe=False, **settings))
    return plain, gq.compile(copy.deepcopy(plain))


# For tests that change neither.
shared_pair = functools.cache(new_pair)


def tokens(count):
    return {"min_new_tokens": count, "max_new_tokens": count}


def prompts(*lengths):
    """Padded on the left."""
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(3, VOCABULARY, mask.shape) * mask, "attention_mask": mask}


def logits_of(model, **given):
    """(rows, steps, vocabulary)"""
    return torch.stack(model.generate(**given, **SCORED).logits, 1)


def cache_of(output):
    return output["cache" if "cache" in output else "past_key_values"]


def forced(input_ids, scores):
    """Keeps two models on one text."""
    return scores.index_fill(1, torch.tensor([3 + 7 * input_ids.shape[1] % 100]), 1e4)


def assert_same_outputs(plain, fast, given, tolerance=0.03):
    """The logits of each step, and the cache."""
    given = given | SCORED | {"logits_processor": [forced]}
    expected, found = plain.generate(**given), fast.generate(**given)
    for a, b in zip(found.logits, expected.logits, strict=True):
        assert_close(a, b, tolerance)
    assert type(cache_of(found)) is type(cache_of(expected))
    # The last few, since padding gets zeros.
    a, b = (keys_and_values(cache_of(x)) for x in (found, expected))
    for layer, wanted in zip(a[0] + a[1], b[0] + b[1], strict=True):
        assert layer[0].shape == wanted[0].shape
        assert_close([x[:, :, -3:] for x in layer], [x[:, :, -3:] for x in wanted], tolerance)


@contextlib.contextmanager
def natively(model):
    """Checks that the decoder takes every step of what `generate` does inside."""
    with (
        calls_of(Batch, "start") as started,
        mock.patch.object(Batch, "_logits_from_forward", side_effect=AssertionError) as forward,
    ):
        yield
    assert started.called, eager_notes(model)
    assert not forward.called, eager_notes(model)


class Collector:
    """A streamer."""

    def __init__(self, on_put=lambda count: None):
        self.values, self.has_ended, self._on_put = [], False, on_put

    def put(self, value):
        self.values.append(value.tolist())
        self._on_put(len(self.values))

    def end(self):
        self.has_ended = True
