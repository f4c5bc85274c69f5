import pickle

import pytest
import torch
from torch import nn

import graph_quant as gq
from helpers import Net, assert_same_bits, mlp, our_names_in


def branching():
    def forward(m, x):
        return torch.cond(x.sum() > 0, m.a, m.b, (x,))

    return Net(forward, a=mlp(), b=mlp()), torch.randn(3, 32)


def convolving():
    layers = nn.Conv1d(32, 32, 3), nn.Conv1d(32, 32, 4, 4), nn.Linear(2, 8)
    return nn.Sequential(*layers).eval(), torch.randn(2, 32, 10)


@pytest.mark.parametrize("make", [branching, convolving])
def test_a_pickle_names_only_the_restore_function(make):
    model, x = make()
    q = gq.quantize(model, x, config=gq.Config(fuse=False))
    data = pickle.dumps(q, protocol=2)
    assert our_names_in(data) == {"graph_quant _restore"}
    loaded = pickle.loads(data)
    assert_same_bits([loaded(x), loaded(-x)], [q(x), q(-x)])
    assert_same_bits(dict(loaded.state_dict()), dict(q.state_dict()))
    assert gq.summary(loaded) == gq.summary(q)


def test_a_pickle_from_a_newer_format_is_refused():
    restore, (version, plain) = gq.quantize(mlp(), torch.randn(3, 32)).__reduce__()
    with pytest.raises(gq.GraphQuantError, match="newer format"):
        restore(version + 1, plain)
