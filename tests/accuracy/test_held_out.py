import pytest
import torch
from torch import nn
from torch.nn import functional as F

import graph_quant as gq
from helpers import Net, mlp


def test_compare_gives_the_kl_of_logits():
    model, x = mlp(), torch.randn(50, 32) * 20
    q = gq.quantize_dynamic(model, gq.Config("uint4"))
    p, found = (m(x).detach().log_softmax(-1) for m in (model, q))
    report = gq.compare(model, q, [x[:20], x[20:]])
    assert report.outputs[0].kl == pytest.approx(
        float(F.kl_div(found, p, log_target=True, reduction="batchmean")), 1e-3
    )
    assert "KL" in str(report)


def test_tune_takes_a_model_that_only_the_drop_in_can_run():
    layers = {"a": mlp(32, 64, 32), "b": mlp(32, 64, 32)}
    model = Net(lambda m, x: m.b(m.a(x)) if x.abs().sum() > 0 else x, **layers)
    batches, base = [torch.randn(16, 32) for _ in range(4)], gq.Config("uint4")
    config = gq.tune(model, batches, min_sqnr_db=32, config=base)
    for settings, reaches in ((base, False), (config, True)):
        found = gq.compare(model, gq.quantize_dynamic(model, settings), batches).outputs[0].sqnr_db
        assert (found >= 32) == reaches


def test_tune_leaves_a_margin_for_samples_that_it_has_not_seen():
    model = nn.Sequential(*(mlp(32, 32, 32) for _ in range(3)))
    batches, base = [torch.randn(4, 32) * 5 for _ in range(4)], gq.Config("uint4")
    seen = gq.compare(model, gq.quantize_dynamic(model, base), batches).outputs[0].sqnr_db
    assert gq.tune(model, batches, min_sqnr_db=seen - 0.05, config=base) != base
    assert gq.tune(model, batches, min_sqnr_db=seen - 6, config=base) == base
