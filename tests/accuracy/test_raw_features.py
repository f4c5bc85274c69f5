"""Trained models whose features differ widely in size are close to float, with no data."""

import copy
import functools

import pytest
import torch
from torch import fx, nn

import graph_quant as gq
from graph_quant import passes
from helpers import assert_all_int8, assert_close, mlp

WIDTH = 40
TABLES = {
    "prices": lambda z: (0.6 * z + torch.linspace(-2, 10, WIDTH)).exp(),
    "counts": lambda z: torch.poisson((0.7 * z + torch.linspace(-1, 7, WIDTH)).exp()),
    "kelvin": lambda z: 2 * z + 290,
    "plain": lambda z: z,
}


@functools.cache
def trained(table, scaler):
    """A classifier that reads the raw table, and that table."""
    torch.manual_seed(0)
    hidden = torch.randn(1000, WIDTH)
    x, labels = TABLES[table](hidden), (hidden @ torch.randn(WIDTH, 3)).argmax(1)
    norm = nn.BatchNorm1d(64) if scaler == "batch norm" else nn.Identity()
    model = nn.Sequential(nn.Linear(WIDTH, 64), norm, nn.ReLU(), nn.Linear(64, 3))
    offset, spread = {
        "standard": (x.mean(0), x.std(0)),
        "min-max": (x.amin(0), x.amax(0) - x.amin(0)),
        "batch norm": (torch.zeros(WIDTH), torch.ones(WIDTH)),
    }[scaler]
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model((x - offset) / spread), labels).backward()
        optimizer.step()
    model[0].weight.data /= spread
    model[0].bias.data -= model[0].weight.data @ offset
    return model.eval(), x


def through_the_passes(model, _):
    graph = fx.symbolic_trace(copy.deepcopy(model))
    return passes.rewrite_linear(passes.insert_choose_qparams(graph))


WAYS_IN = {
    "drop-in": lambda model, _: gq.quantize_dynamic(model),
    "graph": lambda model, x: gq.quantize(model, x[:2]),
    "passes": through_the_passes,
    "TorchScript": lambda model, x: gq.quantize(torch.jit.script(model), x[:2]),
}


@pytest.mark.parametrize("way_in", WAYS_IN)
@pytest.mark.parametrize("scaler", ["standard", "min-max", "batch norm"])
@pytest.mark.parametrize("table", ["prices", "counts", "kelvin"])
def test_a_trained_model_is_close_and_says_what_stays_in_float(table, scaler, way_in):
    model, x = trained(table, scaler)
    q = WAYS_IN[way_in](model, x)
    assert_close(q(x), model(x), 0.02)
    record = gq.summary(q)
    assert ["differ widely" in layer.reason for layer in record.left_in_float] == [True]
    assert len(record.quantized) == 1


@pytest.mark.parametrize("table", ["prices", "counts", "kelvin"])
def test_a_batch_norm_that_is_folded_in(quantize, table):
    model, x = trained(table, "batch norm")
    folded = nn.Sequential(nn.utils.fuse_linear_bn_eval(*model[:2]), *model[2:])
    assert_close(quantize(folded, x[:2])(x), model(x), 0.02)


def test_a_model_of_scaled_features_is_all_int8(quantize):
    model, x = trained("plain", "standard")
    model = copy.deepcopy(model)
    # Training has made the columns of useful features larger, which is no sign of raw ones.
    model[0].weight.data /= model[0].weight.norm(dim=0)
    assert_all_int8(quantize(model, x))


@pytest.mark.parametrize("shape", [(8, 1), (8, 8), (16, 2), (32, 4), (64, 16), (500, 3), (33, 200)])
def test_chance_leaves_no_random_layer_in_float(shape):
    for _ in range(20):
        assert_all_int8(gq.quantize_dynamic(nn.Sequential(nn.Linear(*shape))))


def test_a_recurrent_layer_over_sensor_values(quantize):
    model, units = nn.LSTM(24, 32, batch_first=True).eval(), torch.logspace(-2, 3, 24)
    model.weight_ih_l0.data /= units
    x = torch.randn(4, 9, 24) * units
    assert_close(quantize(model, x)(x), model(x))


def test_an_override_quantizes_it_all_the_same():
    model = mlp()
    model[0].weight.data *= torch.logspace(-2, 2, 32)
    assert len(gq.summary(gq.quantize_dynamic(model)).left_in_float) == 1
    assert_all_int8(gq.quantize_dynamic(model, gq.Config(overrides={"0": {}})))
