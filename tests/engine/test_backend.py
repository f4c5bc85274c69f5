import pytest
import torch
from compiled_models import Block
from torch import nn

import graph_quant as gq
from helpers import assert_close, assert_same_bits, mlp, ops_run_by


@torch.no_grad()
def test_the_back_end_runs_the_fused_plan_at_any_size():
    plain = gq.quantize_dynamic(nn.Sequential(Block(), Block()))
    fast = torch.compile(plain, backend="graph_quant")
    for rows in (3, 5, 1):
        x = torch.randn(rows, 32)
        assert_close(fast(x), plain(x), 1e-3)
    assert "graph_quant::run" in ops_run_by(lambda: fast(x))


@pytest.mark.parametrize("as_constants", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_the_back_end_refuses_a_float_model(as_constants, grad):
    torch._dynamo.reset()
    fast = torch.compile(mlp(), backend="graph_quant")
    settings = torch._dynamo.config.patch(install_free_tensors=as_constants, suppress_errors=True)
    refusal = pytest.raises(gq.GraphQuantError, match=r"gq\.quantize_dynamic\(model\)")
    with settings, torch.set_grad_enabled(grad), refusal:
        fast(torch.randn(3, 32))


def test_the_back_end_follows_a_quantized_models_weights():
    x, config = torch.randn(3, 32), gq.Config("uint4", skip=["up"])
    plain, other = (gq.quantize_dynamic(Block().eval(), config) for _ in range(2))
    fast = torch.compile(plain, backend="graph_quant", options={"config": config})
    with torch.no_grad():
        assert_close(fast(x), plain(x), 1e-3)
        assert_same_bits(torch.compile(plain.up, backend="graph_quant")(x), plain.up(x))
        plain.up.weight.data.neg_()
        assert_close(fast(x), plain(x), 1e-3)
    with torch.inference_mode():
        plain.load_state_dict(other.state_dict())
        assert_close(fast(x), other(x), 1e-3)


def test_the_back_end_gives_an_adapter_its_gradient():
    q, x = gq.quantize_dynamic(mlp()), torch.randn(3, 32)
    q.insert(0, adapter := nn.Linear(32, 32))
    models = (torch.compile(q, backend="graph_quant"), q)
    found, expected = (torch.autograd.grad(m(x).square().sum(), adapter.weight) for m in models)
    assert_close(found, expected)
