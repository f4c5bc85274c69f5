"""Models that change themselves when they are called."""

import copy

import pytest
import torch
from torch import nn

import graph_quant as gq
from helpers import Net, assert_all_int8, assert_close, assert_same_bits, every_form, holding


def accumulate(m, x):
    m.h = m.h + x
    return m.fc(m.h)


def accumulate_in_place(m, x):
    m.h += x
    return m.fc(m.h)


def recur(m, x):
    m.h = m.cell(x, m.h)
    return m.fc(m.h)


def delay(m, x):
    old, m.h = m.h, m.fc(x)
    return old


def recur_from_nothing(m, x):
    m.state = m.lstm(x, m.state)
    return m.fc(m.state[0])


def swap(m, x):
    m.pair[0], m.pair[1] = m.pair[1], m.pair[0] + x
    return m.fc(m.pair[0] + x)


def with_attributes(function, **attributes):
    model = Net(function, fc=nn.Linear(8, 8), cell=nn.GRUCell(8, 8), lstm=nn.LSTMCell(8, 8))
    vars(model).update(attributes)
    return model


STATEFUL = {
    "buffer": lambda: holding(with_attributes(accumulate), h=torch.zeros(3, 8)),
    "buffer that grows once": lambda: holding(with_attributes(accumulate), h=torch.zeros(())),
    "recurrent buffer": lambda: holding(with_attributes(recur), h=torch.zeros(3, 8)),
    "returned buffer": lambda: holding(with_attributes(delay), h=torch.ones(3, 8)),
    "attribute": lambda: with_attributes(accumulate, h=torch.zeros(3, 8)),
    "attribute in place": lambda: with_attributes(accumulate_in_place, h=torch.zeros(3, 8)),
    "tuple from None": lambda: with_attributes(recur_from_nothing, state=None),
    "list": lambda: with_attributes(swap, pair=list(torch.randn(2, 3, 8).clone())),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize("warm", [False, True])
def test_call_n_is_close_to_the_models_call_n(name, warm, tmp_path):
    model = STATEFUL[name]()
    with torch.no_grad():
        for _ in range(warm):
            model(torch.randn(3, 8))
        q = gq.quantize(model, torch.zeros(3, 8))
        assert_all_int8(q)
        forms = [q] if warm else every_form(q, tmp_path)
        for x in torch.randn(4, 3, 8):
            expected = model(x)
            for form in forms:
                assert_close(form(x), expected)


def test_state_is_saved_with_the_tensors(tmp_path):
    q, x = gq.quantize(STATEFUL["recurrent buffer"](), torch.zeros(3, 8)), torch.randn(3, 8)
    q(x)
    gq.save(q, tmp_path / "model.safetensors")
    with torch.device("meta"):
        skeleton = STATEFUL["recurrent buffer"]()
    forms = [gq.load(tmp_path / "model.safetensors", model=skeleton), copy.deepcopy(q)]
    for _ in range(2):
        assert_same_bits([form(x) for form in forms], [q(x)] * 2)


def test_calibrating_does_not_move_the_state_on():
    model, batches = STATEFUL["recurrent buffer"](), list(torch.randn(5, 3, 8))
    assert_close(gq.calibrate(model, batches)(batches[0]), model(batches[0]), 0.05)


def count_and_use(m, x):
    m.calls += 1
    return m.fc(x) * (2 if m.calls > 100 else 1)


def keep_history(m, x):
    m.history.append(x)
    return m.fc(sum(m.history))


def grow(m, x):
    m.h = torch.cat([m.h, x])
    return m.fc(m.h.mean(0))


def remember_the_first(m, x):
    m.first = x if m.first is None else m.first
    return m.fc(x - m.first)


def remember_the_length(m, x):
    last, m.length = m.length, x.shape[0]
    return m.fc(x) * last


OUTSIDE = {}


def keep_outside(m, x):
    OUTSIDE["h"] = OUTSIDE.get("h", 0) + x
    return m.fc(OUTSIDE["h"])


@pytest.mark.parametrize(
    ("function", "attributes", "cause"),
    [
        (count_and_use, {"calls": 0}, "state in calls"),
        (keep_history, {"history": []}, "state in history"),
        (grow, {"h": torch.zeros(1, 8)}, "state in h"),
        (remember_the_first, {"first": None}, "first call"),
        (remember_the_length, {"length": 3}, "state in length"),
        (keep_outside, {}, "quantize_dynamic"),
    ],
)
def test_state_that_a_graph_cannot_keep_is_refused(function, attributes, cause):
    with pytest.raises(gq.GraphQuantError, match=cause):
        gq.quantize(with_attributes(function, **attributes), torch.zeros(3, 8))


def test_what_is_only_stored_or_cached_is_no_state():
    def forward(m, x):
        if m.table is None:
            m.table = torch.arange(8.0)
        m.calls += 1
        m.last = m.fc(x + m.table)
        m.log.append(m.last)
        return m.last

    model, x = with_attributes(forward, table=None, calls=0, log=[]), torch.randn(5, 8)
    q = gq.quantize(model, torch.randn(1, 8))
    assert (model.calls, model.log) == (0, [])
    assert_close(q(x), model(x))


def test_a_streaming_rnn(tmp_path):
    def forward(m, chunk):
        output, m.h = m.rnn(chunk, m.h)
        return m.fc(output)

    rnn = nn.GRU(8, 16, 2, batch_first=True)
    model = holding(Net(forward, rnn=rnn, fc=nn.Linear(16, 8)), h=torch.zeros(2, 1, 16))
    q = gq.quantize(model, torch.zeros(1, 4, 8))
    assert_all_int8(q)
    forms = every_form(q, tmp_path)
    for length in (3, 1, 7):
        chunk = torch.randn(1, length, 8)
        assert_close([form(chunk) for form in forms], [model(chunk)] * 3)
