"""`torch.jit.trace` and `torch.jit.script` on a graph, or on a model that holds one."""

import pytest
import torch
from torch import nn

import graph_quant as gq
from helpers import Net, assert_close, assert_same_bits, mlp


def test_tracing_is_refused_where_it_would_fix_a_size():
    model = Net(lambda m, x: m.layer(x).sum(1) / x.shape[1], layer=nn.Linear(32, 32))
    x = torch.randn(2, 6, 32)
    with pytest.raises(gq.GraphQuantError, match="to_torchscript"):
        torch.jit.trace(gq.quantize(model, x), x)


def test_a_graph_that_reads_no_size_is_traced():
    model, x, other = mlp(), torch.randn(2, 32), torch.randn(9, 32)
    assert_close(torch.jit.trace(gq.quantize(model, x), x)(other), model(other))


def test_scripting_a_model_leaves_it_its_graph():
    x = torch.randn(3, 32)
    outer = nn.Sequential(gq.quantize(mlp(), x), nn.ReLU())
    state = outer.state_dict()
    assert_same_bits(torch.jit.script(outer)(x), outer(x))
    assert isinstance(outer[0], torch.fx.GraphModule)
    assert [*outer.state_dict()] == [*state]
    outer.load_state_dict(gq.quantize_dynamic(nn.Sequential(other := mlp())).state_dict())
    assert_close(outer(x), other(x).relu())
