"""Recurrent layers, bags and convolutions in a symbolically traced graph."""

import copy
import pickle

import pytest
import torch
from torch import fx, nn
from torch.nn import functional as F
from torch.nn.utils import rnn

import graph_quant as gq
from graph_quant import passes
from graph_quant._support.compat import torch_script
from helpers import REFUSALS, assert_close, assert_same_bits, count, ops, ops_run_by, reloaded


def quantized(model):
    graph = fx.symbolic_trace(model.eval())
    for rewrite in (passes.rewrite_linear, passes.rewrite_embedding, passes.rewrite_recurrent):
        rewrite(graph)
    assert not gq.summary(graph).left_in_float
    return passes.fuse(graph)


def forms(graph):
    copies = copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))
    scripts = torch_script.jit_script(graph), reloaded(graph), reloaded(graph, portable=True)
    return [graph, *copies, *scripts]


class Reader(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


class Continuer(Reader):
    def forward(self, x, hidden, cell):
        is_lstm = isinstance(self.layer, nn.LSTM | nn.LSTMCell)
        return self.layer(x, (hidden, cell) if is_lstm else hidden)


STACKS = {
    "lstm": lambda: nn.LSTM(32, 48, 2, batch_first=True, bidirectional=True),
    "gru": lambda: nn.GRU(32, 48, bias=False),
    "rnn": lambda: nn.RNN(32, 48, 2, nonlinearity="relu"),
}


@pytest.mark.parametrize("name", STACKS)
def test_recurrent_layers_take_a_batch_or_one_sequence(name):
    model = Reader(STACKS[name]())
    graph = quantized(model)
    assert count(graph, ops.recurrent) == len(model.layer.all_weights)
    for form in forms(graph):
        for x in (torch.randn(3, 7, 32), torch.randn(5, 32)):
            assert_close(form(x), model(x))


@pytest.mark.parametrize("name", STACKS)
def test_recurrent_layers_take_a_packed_sequence(name):
    model = Reader(STACKS[name]())
    x = rnn.pack_sequence([torch.randn(n, 32) for n in (2, 6, 4)], enforce_sorted=False)
    assert_close(quantized(model)(x), model(x))


@pytest.mark.parametrize(
    ("layer", "x_shape", "state_shape"),
    [
        (lambda: nn.LSTM(32, 48), (7, 3, 32), (1, 3, 48)),
        (lambda: nn.GRU(32, 48, 2), (7, 32), (2, 48)),
        (lambda: nn.LSTMCell(32, 48), (3, 32), (3, 48)),
        (lambda: nn.GRUCell(32, 48), (32,), (48,)),
        (lambda: nn.RNNCell(32, 48), (3, 32), (3, 48)),
    ],
)
def test_a_given_state_is_continued(layer, x_shape, state_shape):
    model = Continuer(layer())
    x, hidden, cell = map(torch.randn, (x_shape, state_shape, state_shape))
    for form in forms(quantized(model)):
        assert_close(form(x, hidden, cell), model(x, hidden, cell))
        with pytest.raises((RuntimeError, *REFUSALS), match="the state has shape"):
            form(x, hidden[..., :5], cell)


class Bags(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.bag = nn.EmbeddingBag(50, 32, mode=mode, padding_idx=3)
        self.table, self.head = nn.Parameter(torch.randn(50, 32)), nn.Linear(64, 16)

    def forward(self, ids, offsets):
        rows = F.embedding_bag(ids.reshape(-1, 4), self.table, mode=self.bag.mode)
        return self.head(torch.cat([self.bag(ids, offsets), rows], 1).relu())


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_are_int8_and_join_the_native_call(mode):
    model, inputs = Bags(mode), (torch.randint(50, (12,)), torch.tensor([0, 5, 5]))
    graph = quantized(model)
    for form in forms(graph):
        assert_close(form(*inputs), model(*inputs))
    called = ops_run_by(lambda: graph(*inputs))
    assert called.count("graph_quant::run") == 1
    assert "aten::embedding_bag" not in called


class Image(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32)
        self.head = nn.Linear(32, 16)

    def forward(self, x):
        return self.head((x + self.norm(self.conv(x))).relu().mean((2, 3)))


def test_example_inputs_give_convolutions_and_every_fusion():
    model, x = Image().eval(), torch.randn(3, 32, 9, 9)
    (conv,) = gq.summary(passes.normalize(fx.symbolic_trace(model))).left_in_float[-1:]
    assert "pass example_inputs" in conv.reason
    graph = fx.symbolic_trace(model)
    assert passes.normalize(graph, example_inputs=(x[:2],)) is graph
    passes.fuse(passes.rewrite_linear(graph))
    assert count(graph, ops.dynamic_convolution) == 1
    for form in forms(graph):
        assert_close(form(x), model(x))
    assert_same_bits(graph(x), gq.quantize(model, x[:2])(x))
    assert graph.state_dict().keys() == gq.quantize(model, x).state_dict().keys()


def test_example_inputs_come_first_or_are_refused():
    graph = passes.normalize(fx.symbolic_trace(Image().eval()))
    with pytest.raises(gq.GraphQuantError, match="pass example_inputs the first time"):
        passes.normalize(graph, example_inputs=(torch.randn(3, 32, 9, 9),))


def test_a_failed_capture_leaves_the_graph_as_it_was():
    model, x = Image().eval(), torch.randn(3, 32, 9, 9)
    graph = fx.symbolic_trace(model)
    with pytest.raises(gq.GraphQuantError):
        passes.normalize(graph, example_inputs=(x[:, :5],))
    assert_same_bits(graph(x), model(x))


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Identity])
@pytest.mark.parametrize("shape", [(5, 32), (5, 48, 32)])
def test_a_batch_norm_takes_axis_1_whatever_the_rank_turns_out_to_be(path, activation, shape):
    model = nn.Sequential(nn.Linear(32, 48), nn.BatchNorm1d(48), activation(), nn.Linear(48, 16))
    model[1].running_mean.normal_()
    model[1].running_var.uniform_(0.2, 3)
    x = torch.randn(shape)
    assert_close(quantized(model)(x), model(x))
