import json
import math

import pytest
import torch
from torch import nn

import graph_quant as gq
from helpers import Net, mlp, relative_error, reloaded


def with_outlier():
    """The middle layer's input channel 5 is 200 times the rest, and its weights 1/200."""
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(3))).eval()
    with torch.no_grad():
        model[0].weight[5] *= 200
        model[0].bias[5] *= 200
        model[1].weight[:, 5] /= 200
    return model, [(torch.randn(16, 128),) for _ in range(3)]


def decibels(q, model, batches):
    x = torch.cat([batch[0] for batch in batches])
    return -20 * math.log10(relative_error(q(x), model(x)))


def test_compare_names_the_worst_layer(quantize):
    model, batches = with_outlier()
    q = quantize(model, *batches[0])
    report = gq.compare(model, q, iter(batches))
    worst, rows = report.layers[0], {row.name: row for row in report.layers}
    assert (worst.name, worst.outlier_channel) == ("1", 5)
    assert worst.outlier_ratio > 100
    assert worst.bytes == 128 * 128 + 3 * 4 * 128
    assert rows["2"].own_sqnr_db > 38 > rows["2"].carried_sqnr_db
    (output,) = report.outputs
    assert output.sqnr_db == pytest.approx(decibels(q, model, batches))
    assert output.sqnr_db == pytest.approx(rows["2"].carried_sqnr_db)
    found, expected = (m(torch.cat([x for (x,) in batches])) for m in (q, model))
    assert output.cosine == pytest.approx(
        torch.cosine_similarity(found.flatten(), expected.flatten(), 0).item()
    )
    assert output.top1_agreement == pytest.approx(
        (found.argmax(1) == expected.argmax(1)).float().mean().item()
    )
    assert str(report).split("scheme\n")[1].startswith("1 ")
    assert json.loads(report.to_json())["layers"][0]["name"] == "1"


def test_every_kind_of_layer_gets_its_figures(quantize):
    def forward(m, ids):
        x = m.cell(m.rnn(m.table(ids))[0].flatten(0, 1))[0]
        return m.head(m.attention(x, x, x)[0] + nn.functional.silu(m.gate(x)) * m.up(x))

    model = Net(
        forward,
        table=nn.Embedding(20, 32),
        rnn=nn.GRU(32, 16, 2, bidirectional=True),
        cell=nn.LSTMCell(32, 32),
        attention=nn.MultiheadAttention(32, 2),
        **{name: nn.Linear(32, 20 if name == "head" else 32) for name in ("gate", "up", "head")},
    )
    model.head.weight, ids = model.table.weight, torch.randint(20, (5, 3))
    rows = gq.compare(model, quantize(model, ids), [(ids,)]).layers
    assert {row.name.split(".")[0] for row in rows} == {name for name, _ in model.named_children()}
    for row in rows:
        assert 25 < row.own_sqnr_db < 70, row
        assert 25 < row.carried_sqnr_db < 70, row


def test_float_layers_calibrated_graphs_and_saved_files():
    model, batches = with_outlier()
    q = gq.calibrate(model, batches, config=gq.Config(skip=["1"]))
    report = gq.compare(model, q, batches)
    rows = {row.name: row for row in report.layers}
    assert (rows["1"].scheme, rows["1"].own_sqnr_db) == (None, math.inf)
    assert "skipped" in rows["1"].reason
    assert rows["0"].own_sqnr_db == rows["0"].carried_sqnr_db
    assert gq.compare(model, reloaded(q), batches).outputs == report.outputs
    json.loads(report.to_json(), parse_constant=pytest.fail)


def test_layer_names_stay_text_in_the_page():
    model = nn.Sequential()
    model.add_module("<script>alert(1)<script>", nn.Linear(8, 8))
    report = gq.compare(model, gq.quantize_dynamic(model), [torch.randn(2, 8)])
    for page in (report.to_html(), report._repr_html_()):
        assert page.count("&lt;script&gt;alert(1)") == 3
        assert "<svg" in page
        assert not any(text in page for text in ("<script", "http", "src="))


def test_compare_refuses_models_that_do_not_belong_together():
    q, batches = gq.quantize_dynamic(mlp()), [torch.randn(2, 32)]
    with pytest.raises(gq.GraphQuantError, match="float model first"):
        gq.compare(q, mlp(), batches)
    with pytest.raises(gq.GraphQuantError, match="no batches"):
        gq.compare(mlp(), q, [])


@pytest.mark.parametrize("target", [14, 20, 35])
def test_tune_changes_only_the_layer_that_matters(target, capsys):
    model, batches = with_outlier()[0], [(torch.randn(200, 128),) for _ in range(3)]
    base = gq.Config(rotate=False)
    assert decibels(gq.quantize(model, batches[0], config=base), model, batches) < target
    config = gq.tune(model, iter(batches), min_sqnr_db=target, config=base)
    assert "tuning" in capsys.readouterr().err
    assert [*config.skip, *config.overrides] == ["1"]
    assert bool(config.skip) == (target > 14)
    assert decibels(gq.quantize(model, batches[0], config=config), model, batches) >= target


def test_tune_keeps_a_config_that_is_good_enough():
    config = gq.Config(weights="uint8")
    assert gq.tune(mlp(), [torch.randn(4, 32)], min_sqnr_db=20, config=config) == config


def test_tune_raises_four_bit_layers_to_eight():
    model, batches = mlp(), [(torch.randn(32, 32),)]
    config = gq.tune(model, batches, min_sqnr_db=35, config=gq.Config(weights="int4"))
    assert not config.skip
    assert [changes["weights"] for changes in config.overrides.values()] == ["int8", "int8"]


def test_tune_says_when_the_figure_is_out_of_reach():
    with pytest.raises(gq.GraphQuantError, match="cannot be reached"):
        gq.tune(*with_outlier(), min_sqnr_db=120)


def test_padding_is_left_out_and_one_logit_has_no_top_1(quantize):
    class Scorer(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.head = nn.Linear(32, 32), nn.Linear(32, 1)

        def forward(self, x, attention_mask):
            return self.fc(x) + 0 * attention_mask[..., None], self.head(x[:, 0])

    model, x, mask = Scorer(), torch.randn(4, 6, 32), torch.ones(4, 6)
    mask[:, 3:] = 0
    q, loud = quantize(model, x, mask), x * (1001 - 1000 * mask[..., None])
    reports = [gq.compare(model, q, [batch]) for batch in ((x[:, :3], mask[:, :3]), (loud, mask))]
    for figures in (
        lambda r: [x.sqnr_db for x in r.outputs],
        lambda r: [x.own_sqnr_db for x in r.layers],
    ):
        assert figures(reports[1]) == pytest.approx(figures(reports[0]), abs=1e-3)
    assert reports[0].outputs[1].top1_agreement is None


def test_tune_never_returns_a_config_that_quantizes_no_product():
    model = nn.Sequential(nn.Embedding(16, 128), *with_outlier()[0])
    model[0].weight.data = torch.randint(2, (16, 128)) * 1.0
    with pytest.raises(gq.GraphQuantError, match="cannot be reached"):
        gq.tune(model, [torch.arange(16)], min_sqnr_db=46)
    with pytest.raises(gq.GraphQuantError, match="nothing to tune"):
        gq.tune(model, [torch.arange(16)], min_sqnr_db=20, config=gq.Config(skip=["*"]))
