import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import graph_quant as gq
from helpers import Net, assert_all_int8, assert_close, assert_same_bits, reloaded, threads


class Tagger(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        if not torch.jit.is_scripting():
            self.rnn.flatten_parameters()
        return self.rnn(x)


class Packs(Tagger):
    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        output, state = self.rnn(packed)
        return pad_packed_sequence(output, batch_first=True), state


LAYERS = [
    lambda: nn.LSTM(20, 24, 2, bidirectional=True),
    lambda: nn.GRU(20, 24, 2, bidirectional=True, batch_first=True, dropout=0.5),
    lambda: nn.LSTM(20, 24, bias=False, batch_first=True),
    lambda: nn.RNN(20, 24, 2),
    lambda: nn.RNN(20, 24, nonlinearity="relu", bidirectional=True),
]


@pytest.mark.slow
@pytest.mark.parametrize("make", LAYERS)
def test_any_length_and_batch(quantize, make):
    model = Tagger(make()).eval()
    q = quantize(model, torch.randn(1, 3, 20))
    assert_all_int8(q)
    for form in (q, reloaded(q), reloaded(q, portable=True)):
        for shape in [(1, 1), (40, 2), (3, 17)]:
            x = torch.randn(*shape, 20)
            assert_close(form(x), model(x))


@pytest.mark.parametrize("make", LAYERS[:2])
def test_packed_sequences(quantize, make):
    model = Packs(make()).eval()
    q = quantize(model, torch.randn(2, 4, 20), torch.tensor([2, 4]))
    assert_all_int8(q)
    x, lengths = torch.randn(4, 9, 20), torch.tensor([3, 8, 1, 5])
    for form in (q, reloaded(q), reloaded(q, portable=True)):
        assert_close(form(x, lengths), model(x, lengths))


@pytest.mark.parametrize("batched", [True, False])
def test_a_given_state(quantize, batched):
    model = nn.LSTM(20, 24).eval()

    def inputs(steps, batch):
        middle = (batch,) if batched else ()
        return torch.randn(steps, *middle, 20), tuple(torch.randn(2, 1, *middle, 24))

    q, other = quantize(model, *inputs(3, 1)), inputs(6, 4)
    assert_close(q(*other), model(*other))
    with pytest.raises(RuntimeError, match="shape"):
        q(other[0], (other[1][0][..., :5], other[1][1]))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
@pytest.mark.parametrize("shape", [(20,), (3, 20)])
def test_cells(quantize, kind, shape):
    model, x = Net(lambda m, x: m.cell(x * 2, m.cell(x)), cell=kind(20, 24)), torch.randn(shape)
    q = quantize(model, x)
    assert_all_int8(q)
    assert_close(q(x), model(x))
    assert_close(reloaded(quantize(model.cell, x))(x), model.cell(x))


def test_a_projected_lstm_is_reported(quantize):
    model = Tagger(nn.LSTM(20, 24, proj_size=8))
    q, x = quantize(model, torch.randn(3, 2, 20)), torch.randn(7, 4, 20)
    assert all("proj_size" in layer.reason for layer in gq.summary(q).layers)
    assert_close(reloaded(q)(x), model(x), 1e-5)


@pytest.mark.parametrize("batch", [1, 9, 26])
@pytest.mark.parametrize("ways", [1, 2])
def test_directions_and_parts_of_a_batch_give_the_same_bits_on_any_threads(batch, ways):
    model = Packs(nn.LSTM(20, 200, bidirectional=ways == 2)).eval()
    x, lengths = torch.randn(batch, 30, 20), torch.randint(1, 31, (batch,))
    graph = gq.passes.fuse(
        gq.passes.rewrite_recurrent(torch.fx.symbolic_trace(nn.Sequential(model.rnn)))
    )
    layers = gq.quantize_dynamic(model)
    with threads(1):
        expected = graph(x.transpose(0, 1)), layers(x, lengths)
    for count in (2, 5):
        with threads(count):
            assert_same_bits((graph(x.transpose(0, 1)), layers(x, lengths)), expected)
    assert_close(expected[0], model.rnn(x.transpose(0, 1)))
    assert_close(expected[1], model(x, lengths))
