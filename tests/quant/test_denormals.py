"""A process that flushes denormals to zero, as some libraries make it do."""

import contextlib

import pytest
import torch
from torch import nn

import graph_quant as gq
from helpers import assert_close, threads


@contextlib.contextmanager
def flushing():
    with threads(1):
        if not torch.set_flush_denormal(True):
            pytest.skip("this CPU cannot flush denormals")
        try:
            yield
        finally:
            torch.set_flush_denormal(False)


def pruned():
    model = nn.Sequential(nn.Linear(128, 48)).eval()
    model[0].weight.data[7] = 0
    model[0].weight.data[9, :64] = 0
    return model


@pytest.mark.parametrize("weights", ["int8", "uint8", "uint4", "int4"])
def test_a_row_of_zeros_is_quantized_saved_and_loaded(weights, tmp_path):
    model, config, x = pruned(), gq.Config(weights), torch.randn(4, 128)
    gq.save(gq.quantize_dynamic(model, config), tmp_path / "model.safetensors")
    with flushing():
        loaded = gq.load(tmp_path / "model.safetensors", model=pruned())
        for q in (loaded, gq.quantize_dynamic(model, config), gq.quantize(model, x, config=config)):
            assert_close(q(x), model(x), 0.15 if "4" in weights else 0.02)


def test_a_state_with_a_denormal_scale_loads():
    model, x = pruned(), torch.randn(4, 128)
    q = gq.quantize_dynamic(model)
    state = {name: value.clone() for name, value in q.state_dict().items()}
    # As earlier releases stored it.
    state["0.weight.scale"][7] = 1e-45
    with flushing():
        q.load_state_dict(state)
        assert_close(q(x), model(x))


def test_zeros_get_qparams_that_quantize_takes():
    zeros = torch.zeros(8)
    with flushing():
        assert gq.choose_qparams(zeros)[0] > 0
