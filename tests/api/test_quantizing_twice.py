"""A quantized layer has lost its float weights, and so cannot get another scheme."""

import pytest
import torch
from torch import nn

import graph_quant as gq
from helpers import assert_all_int8, assert_same_bits, mlp

X = torch.randn(3, 32)
AGAIN = {
    "drop-in": gq.quantize_dynamic,
    "graph": lambda q, config: gq.quantize(q, X, config=config),
}


@pytest.mark.parametrize("again", AGAIN)
def test_another_scheme_is_refused(quantize, again):
    q = quantize(mlp(), X)
    before = q(X)
    with pytest.raises(gq.GraphQuantError, match=r"quantized already.*float model"):
        AGAIN[again](q, gq.Config(weights="uint4"))
    assert_same_bits(q(X), before)


def test_calibrating_is_refused(quantize):
    with pytest.raises(gq.GraphQuantError, match="quantized already"):
        gq.calibrate(quantize(mlp(), X), [X])


def test_the_float_rest_of_a_model_can_still_be_quantized():
    half = gq.quantize_dynamic(nn.Sequential(mlp(out=32), mlp()), gq.Config(skip=["1.*"]))
    assert_all_int8(gq.quantize_dynamic(half, gq.Config()))
