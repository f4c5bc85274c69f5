import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from graph_quant._support.compat import torch_script
from helpers import ops

oracle = getattr(torch, "_choose_qparams_per_tensor", None)
needs_oracle = pytest.mark.skipif(oracle is None, reason="this torch has dropped the op")


@needs_oracle
@given(
    st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1), st.booleans()
)
def test_equals_torch(path, values, reduce_range):
    x = torch.tensor(values)
    assert ops.choose_qparams_per_tensor(x, reduce_range) == oracle(x, reduce_range)


@needs_oracle
@pytest.mark.parametrize("reduce_range", [False, True])
def test_equals_torch_near_the_floors_and_at_ties(path, reduce_range):
    sizes = torch.cat(
        [
            torch.logspace(-45, 38, 300),
            torch.logspace(-37, -36, 100),
            torch.logspace(-2.2, -1.7, 100),
        ]
    )
    shapes = torch.tensor([[-1, 1], [0, 1], [-1, 0], [-0.3, 1], [-1, 0.5], [-0.5, 1], [1, 1]])
    for x in (sizes[:, None, None] * shapes).flatten(0, 1):
        assert ops.choose_qparams_per_tensor(x, reduce_range) == oracle(x, reduce_range), x


@needs_oracle
def test_a_large_strided_tensor(path):
    x = torch.randn(700, 900)[::2].T
    assert ops.choose_qparams_per_tensor(x) == oracle(x, False)


@pytest.mark.parametrize("size", [0, 5])
def test_empty_counts_as_zeros(path, size):
    assert ops.choose_qparams_per_tensor(torch.zeros(size)) == (0.1, 0)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("place", [0, 299_999])
def test_non_finite_is_an_error(path, bad, place):
    x = torch.randn(300_000)
    x[place] = bad
    with pytest.raises(RuntimeError, match="NaN or an infinity"):
        ops.choose_qparams_per_tensor(x)


class Chooser(torch.nn.Module):
    def forward(self, x):
        return torch.ops.graph_quant.choose_qparams_per_tensor(x, True)


def test_in_torchscript(path):
    assert torch_script.jit_script(Chooser())(torch.tensor([-1.0, 3.0])) == (4 / 127, 32)
