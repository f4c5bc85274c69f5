"""`inplace=True` that stops part-way leaves a usable model, and says so."""

import copy
import itertools
import signal

import pytest
from tiny_models import tiny

import graph_quant as gq
import graph_quant.hf
from graph_quant.eager import convert, kinds
from graph_quant.quant.table import LayerWeight
from helpers import assert_close, assert_same_bits


def before_call(monkeypatch, owner, name, number, action):
    original, calls = getattr(owner, name), itertools.count(1)

    def watched(*args):
        if next(calls) == number:
            action()
        return original(*args)

    monkeypatch.setattr(owner, name, watched)


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def no_memory():
    raise RuntimeError("DefaultCPUAllocator: can't allocate memory")


@pytest.fixture(autouse=True)
def _pythons_own_handler():
    """A job that a shell starts in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize(
    ("owner", "name", "action", "done"),
    [
        (LayerWeight, "rounded", no_memory, 3),
        (LayerWeight, "rounded", ctrl_c, 3),
        # The float weight is gone by then, and the quantized one is not yet in its place.
        (kinds, "quantized_class", ctrl_c, 4),
    ],
)
def test_it_runs_saves_and_can_be_finished(
    monkeypatch, caplog, tmp_path, owner, name, action, done
):
    model, inputs = tiny("llama")
    source, batch = copy.deepcopy(model), inputs(2, 5)
    before_call(monkeypatch, owner, name, 4, action)
    with pytest.raises(KeyboardInterrupt if action is ctrl_c else gq.GraphQuantError) as stop:
        gq.quantize_dynamic(model, inplace=True)
    assert f"usable, with {done} of 15 layers quantized" in f"{stop.value} {caplog.text}"
    assert len(gq.summary(model).quantized) == done
    assert "was stopped" in gq.summary(model).left_in_float[-1].reason
    assert_close(model(**batch).logits, source(**batch).logits)
    model.save_pretrained(tmp_path)
    assert_same_bits(type(model).from_pretrained(tmp_path)(**batch), model(**batch))
    gq.quantize_dynamic(model, inplace=True)
    assert len(gq.summary(model).quantized) == 15
    assert_close(model(**batch).logits, source(**batch).logits)


def test_ctrl_c_at_the_very_end_lets_it_finish(monkeypatch):
    model = tiny("llama")[0]
    before_call(monkeypatch, convert, "ready", 1, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        gq.quantize_dynamic(model, inplace=True)
    assert len(gq.summary(model).quantized) == 15
    assert "save_pretrained" in vars(model)
