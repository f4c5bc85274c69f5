"""The checks that stand behind the passes and the lowering. Each test breaks one of those."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import graph_quant as gq
from graph_quant import api
from graph_quant._support.compat import torch_script
from graph_quant.graph.editing import Builder
from graph_quant.graph.nodes import aten
from graph_quant.quantized_graph import script_source
from helpers import Net, assert_close, holding, mlp


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda call, y: call(aten.view.default, y, [7]), "fails"),
        (lambda call, y: (y,), "another structure"),
        (lambda call, y: call(aten.to.dtype, y, torch.half), "dtype"),
        (lambda call, y: call(aten.t.default, y), "shape"),
        (lambda call, y: call(aten.t.default, call(aten.t_copy.default, y)), "strides"),
    ],
)
def test_a_broken_pass_is_an_error(monkeypatch, spoil, cause):
    def broken(module, config, finish=api.finish):
        end = finish(module, config).graph.output_node()
        end.args = (spoil(Builder(end).call, end.args[0]),)
        module.recompile()
        return module

    monkeypatch.setattr(api, "finish", broken)
    with pytest.raises(gq.GraphQuantError, match=cause):
        gq.quantize(mlp(), torch.randn(4, 32))


def test_a_broken_lowering_saves_nothing(monkeypatch, tmp_path):
    q = gq.quantize(
        Net(lambda m, x: m.fc(x) * (x.shape[0] + 2), fc=nn.Linear(8, 8)), torch.randn(3, 8)
    )
    stock = script_source.bundled

    def with_a_fault(program):
        steps = [replace(x, op="div") if x.op == "mul" else x for x in program.steps]
        return stock(program.with_steps(steps))

    monkeypatch.setattr(script_source, "bundled", with_a_fault)
    with pytest.raises(gq.GraphQuantError, match="gives other outputs"):
        gq.save(q, tmp_path / "model.pt")
    assert not list(tmp_path.iterdir())


def spectrum():
    return (torch.randn(6, 64) * torch.logspace(2, -4, 64)).square()


def filter_bank():
    return torch.eye(16).repeat_interleave(4, 0)


def log_mel(m, power):
    return m.fc((power @ m.bank + 1e-10).log())


def test_a_buffer_stays_in_float_unless_it_is_named():
    model, x = holding(Net(log_mel, fc=nn.Linear(16, 16)), bank=filter_bank()), spectrum()
    q = gq.quantize(model, x)
    assert_close(q(x), model(x))
    assert [(one.name, "buffer" in one.reason) for one in gq.summary(q).left_in_float] == [
        ("bank", True)
    ]
    named = gq.quantize(model, x, config=gq.Config(overrides={"bank": {}}), floor_db=None)
    assert not gq.summary(named).left_in_float


def test_nan_where_the_float_model_has_none_is_an_error():
    model = Net(log_mel, fc=nn.Linear(16, 16), bank=filter_bank())
    for floor in ({}, {"floor_db": -100}):
        with pytest.raises(gq.GraphQuantError, match="NaN"):
            gq.quantize(model, spectrum(), **floor)


class Cancelling(nn.Module):
    """Its output is what is left when the large part of a layer cancels."""

    def __init__(self):
        super().__init__()
        self.large = nn.Linear(64, 64)
        self.register_buffer("known", torch.randn(64, 64) * 100)
        self.large.weight.data += self.known

    def forward(self, x):
        return self.large(x) - x @ self.known.T


ENTRY_POINTS = {
    "quantize": gq.quantize,
    "calibrate": lambda model, x, **options: gq.calibrate(model, [x], **options),
    "scripted": lambda model, x, **options: gq.quantize(
        torch_script.jit_script(model), x, **options
    ),
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_a_result_under_the_floor_is_an_error_that_floor_db_moves(name):
    quantize, x = ENTRY_POINTS[name], torch.randn(4, 64)
    config = gq.Config(skip=["known"])
    with pytest.raises(gq.GraphQuantError, match=r"under the floor of 10 dB.*floor_db"):
        quantize(Cancelling().eval(), x, config=config)
    assert gq.summary(quantize(Cancelling().eval(), x, config=config, floor_db=-60)).quantized
    with pytest.raises(gq.GraphQuantError, match="under the floor of 80 dB"):
        quantize(mlp(64), x, floor_db=80)


def test_an_example_that_only_gives_shapes_is_not_judged():
    assert gq.summary(gq.quantize(Cancelling(), torch.ones(4, 64))).quantized


@pytest.mark.parametrize("floor", ["10", float("nan"), True])
def test_a_floor_that_is_no_number(floor):
    with pytest.raises(gq.GraphQuantError, match="floor_db must be"):
        gq.quantize(mlp(), torch.randn(4, 32), floor_db=floor)


def test_nan_in_both_models_checks_nothing():
    model, nans = mlp(), torch.full((4, 32), torch.nan)
    with pytest.raises(gq.GraphQuantError, match="all NaN"):
        gq.quantize(model, nans)
    with pytest.raises(gq.GraphQuantError, match="all NaN"):
        gq.compare(model, gq.quantize_dynamic(model), [nans])
    with pytest.raises(gq.GraphQuantError, match="NaN"):
        gq.tune(model, [nans], min_sqnr_db=20)
