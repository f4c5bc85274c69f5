"""The checks that stand behind the passes and the lowering. Each test breaks one of those."""

import pytest
import torch
from torch import nn

import graph_quant as gq
from graph_quant import api
from graph_quant.export import source
from graph_quant.graph.editing import Builder
from graph_quant.graph.nodes import aten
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
    monkeypatch.setitem(source._TEMPLATES, source.operator.add, "{} - {}")
    with pytest.raises(gq.GraphQuantError, match="gives other outputs"):
        gq.save(q, tmp_path / "model.pt")
    assert not list(tmp_path.iterdir())


def spectrum():
    return (torch.randn(6, 64) * torch.logspace(2, -4, 64)).square()


def filter_bank():
    return torch.eye(16).repeat_interleave(4, 0)


def log_mel(m, power):
    return m.fc((power @ m.bank + 1e-10).log())


def test_a_buffer_stays_in_float_unless_it_is_named(caplog):
    model, x = holding(Net(log_mel, fc=nn.Linear(16, 16)), bank=filter_bank()), spectrum()
    q = gq.quantize(model, x)
    assert_close(q(x), model(x))
    assert [(one.name, "buffer" in one.reason) for one in gq.summary(q).left_in_float] == [
        ("bank", True)
    ]
    assert "gq.compare" not in caplog.text
    named = gq.quantize(model, x, config=gq.Config(overrides={"bank": {}}))
    assert not gq.summary(named).left_in_float


def test_very_low_accuracy_on_a_real_signal_is_a_warning(caplog):
    model = Net(log_mel, fc=nn.Linear(16, 16), bank=filter_bank())
    gq.quantize(model, torch.zeros(6, 64))
    assert "gq.compare" not in caplog.text
    gq.quantize(model, spectrum())
    assert "gq.compare" in caplog.text
