"""The probe takes no more than the model needs, and leaves the process as it was."""

import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

import graph_quant as gq
from graph_quant.accuracy.fitting import containment
from helpers import Net, assert_all_int8


def token_model(forward):
    return Net(forward, words=nn.Embedding(50, 64), out=nn.Linear(64, 64))


def notes_of(q):
    return "\n".join(gq.summary(q).notes)


def test_pictures_shrink_for_a_model_whose_memory_grows_fast():
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.out = nn.Conv2d(3, 32, 2, 2), nn.Linear(32, 32)

        def forward(self, pictures):
            pixels = self.stem(pictures).flatten(2).mT
            if len(pixels) * pixels.shape[1] ** 2 > 2**25:
                # Not an Exception, after which the probe would try a smaller size.
                pytest.fail("the scores would take over 128 MB")
            return self.out((pixels @ pixels.mT).softmax(-1) @ pixels)

    assert not notes_of(gq.quantize_dynamic(Attending().eval()))


@pytest.mark.parametrize("calls_torch", [True, False])
def test_a_model_that_never_returns_is_stopped(calls_torch, monkeypatch):
    def forward(m, ids):
        state = m.words(ids[0, 0])
        for _ in range(200_000 if calls_torch else 2_000_000_000):
            state = state.tanh() if calls_torch else state
        pytest.fail("it was not stopped")

    monkeypatch.setattr(containment, "_MOST_IDLE_SECONDS", 0.2)
    q = gq.quantize_dynamic(token_model(forward))
    assert "does not finish on synthetic input" in notes_of(q)
    assert_all_int8(q)


def test_a_model_that_exits_does_not_end_the_process():
    q = gq.quantize_dynamic(token_model(lambda m, ids: sys.exit("no such token")))
    assert "no such token" in notes_of(q)


CALLS, GENERATOR = [], np.random.default_rng(0)


class Remembering(nn.Module):
    masks = {}  # noqa: RUF012
    count = 0

    def __init__(self):
        super().__init__()
        self.words, self.out = nn.Embedding(50, 64), nn.Linear(64, 64)

    def forward(self, ids):
        Remembering.count += 1
        CALLS.append(random.random() + np.random.rand() + GENERATOR.random())
        return self.out(self.words(ids) * self.masks.setdefault("last", ids[..., None] > 0))


def test_generators_globals_and_a_classs_cache_stay_as_they_were():
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
        kept = [*CALLS], [*Remembering.masks], Remembering.count
        return generators, GENERATOR.bit_generator.state, torch.get_rng_state().tolist(), kept

    model = Remembering().eval()
    before = state()
    assert not notes_of(gq.quantize_dynamic(model))
    assert state() == before
