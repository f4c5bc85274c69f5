"""Small models for the tests of `compile`."""

import copy

from tiny_models import tiny
from torch import nn

import graph_quant as gq
from helpers import Net


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gain = nn.LayerNorm(32), 1.0
        self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x)))) * self.gain


def pair(model=None):
    plain = gq.quantize_dynamic(model or nn.Sequential(Block(), Block()))
    return plain, gq.compile(copy.deepcopy(plain))


def net_pair(forward, **members):
    """Of a model with the linears `a` and `b`."""
    return pair(Net(forward, a=nn.Linear(32, 32), b=nn.Linear(32, 32), **members))


def tiny_pair(name, dtype=None):
    model, inputs = tiny(name)
    return *pair(model.to(dtype)), inputs
