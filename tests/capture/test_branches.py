"""A graph takes a size only where the model does the same thing there."""

import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import graph_quant as gq
from helpers import REFUSALS, Net, assert_all_int8, assert_close, every_form

# Ours, and that of the guards which torch puts on an exported program.
SHAPE_REFUSAL = (
    "holds only for input shapes|must be a tensor of dtype|Guard failed|Expected input at"
)


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        lambda x, mask: x * mask if x.shape[1] > 1 else x,
        lambda x, mask: x - x.mean(0) if len(x) > 1 else x,
        lambda x, mask: x - x.mean(0) if x.shape[0] != 1 else x,
        lambda x, mask: x.clamp(max=50) if x.shape[1] > 1 else x,
        lambda x, mask: -x if x.shape[1] == 1 and x.shape[0] > 4 else x,
        lambda x, mask: x.squeeze(1).softmax(1) if x.squeeze(1).dim() == 3 else x[:, 0] * 2,
        lambda x, mask: x.sum(1) / max(x.shape[1], 1) + (1 if x.shape[1] else 2),
    ],
)
@pytest.mark.parametrize("example", [(1, 3), (2, 3)])
def test_sides_that_agree_on_the_example_are_not_taken_for_one(function, example, tmp_path):
    model = Net(lambda m, x, mask: m.fc(function(x, mask)), fc=nn.Linear(8, 8))
    q = gq.quantize(model, (torch.zeros(*example, 8), torch.ones(*example, 1)))
    for form in every_form(q, tmp_path):
        for shape in [example, (example[0], 5), (1, 1), (2, 1), (6, 1), (1, 3), (2, 3), (2, 0)]:
            inputs = (torch.randn(*shape, 8) * 100, torch.rand(*shape, 1))
            try:
                found = form(*inputs)
            except (*REFUSALS, RuntimeError, AssertionError) as error:
                assert re.search(SHAPE_REFUSAL, str(error))
                # No function here branches between these and the example.
                assert shape not in (example, (example[0], 5))
            else:
                assert_close(found, model(*inputs))


def heads(x):
    return x.view(*x.shape[:2], 2, -1).permute(0, 2, 1, 3)


def symbolic_flag(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1)


def mask_only_when_long(q, k, v):
    length, scores = q.shape[2], q @ k.transpose(2, 3) / 4
    if length > 1:
        scores = scores + torch.full((length, length), -torch.inf).triu(1)
    return scores.softmax(-1) @ v


@pytest.mark.parametrize("attend", [symbolic_flag, mask_only_when_long])
def test_a_decoder_takes_one_token(attend, tmp_path):
    def forward(m, x):
        return m.out(attend(*map(heads, (m.q(x), m.k(x), m.v(x)))).permute(0, 2, 1, 3).flatten(2))

    model = Net(forward, **{name: nn.Linear(32, 32) for name in ("q", "k", "v", "out")})
    q = gq.quantize(model, torch.randn(1, 5, 32))
    assert_all_int8(q)
    for form in every_form(q, tmp_path):
        for shape in [(1, 1), (3, 1), (2, 9)]:
            x = torch.randn(*shape, 32)
            assert_close(form(x), model(x))


class Subsampled(nn.Module):
    """A speech encoder's front end: its mask is cut as its convolutions cut the frames."""

    def __init__(self):
        super().__init__()
        self.convs = nn.Sequential(nn.Conv2d(1, 4, 3, 2), nn.ReLU(), nn.Conv2d(4, 4, 3, 2))
        self.fc = nn.Linear(28, 16)

    def forward(self, x, lengths, longest=0):
        longest = x.size(1) if x.size(1) > 0 else lengths.max().item()
        places = torch.arange(longest).unsqueeze(0).expand(lengths.size(0), longest)
        mask = ~(places >= lengths.unsqueeze(-1)).unsqueeze(1)
        y = self.convs(x.unsqueeze(1))
        batch, channels, time, width = y.size()
        y = self.fc(y.transpose(1, 2).contiguous().view(batch, time, channels * width))
        mask, scores = mask[:, :, 2::2][:, :, 2::2], y @ y.transpose(1, 2)
        if mask.size(2) > 0:
            scores = scores.masked_fill(mask.eq(0)[:, :, : scores.size(-1)], -torch.inf)
        return scores.softmax(-1) @ y, mask


@pytest.mark.slow
def test_masks_that_are_subsampled(tmp_path):
    model = Subsampled().eval()
    q = gq.quantize(model, (torch.randn(1, 40, 32), torch.tensor([40])))
    for form in every_form(q, tmp_path)[:2]:
        for lengths in ([23], [57, 30, 41]):
            inputs = (torch.randn(len(lengths), lengths[0], 32), torch.tensor(lengths))
            assert_close(form(*inputs), model(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize("total", [lambda x: None, lambda x: x.shape[1]])
def test_padding_a_packed_sequence(total, tmp_path):
    def forward(m, x, lengths):
        packed = m.rnn(pack_padded_sequence(x, lengths, True, enforce_sorted=False))[0]
        y = pad_packed_sequence(packed, True, total_length=total(x))[0]
        return m.fc(y.transpose(0, 1).contiguous().view(-1, 16))

    model = Net(forward, rnn=nn.LSTM(8, 16, batch_first=True), fc=nn.Linear(16, 8))
    q = gq.quantize(model, (torch.randn(2, 5, 8), torch.tensor([5, 3])))
    assert_all_int8(q)
    inputs = (torch.randn(3, 9, 8), torch.tensor([4, 7, 2]))
    assert_close(q(*inputs), model(*inputs))


@pytest.mark.parametrize(
    "row",
    [
        lambda x: x[:, :1],
        lambda x: x[:, -1:],
        lambda x: x[:1, :1].expand(x.shape),
        lambda x: x[:, :1].squeeze(1)[:, None],
        lambda x: x[:, -1:, :][..., :1],
    ],
)
def test_a_slice_of_one_row_broadcasts(row):
    model = Net(lambda m, x: m.fc(x) + row(x), fc=nn.Linear(8, 8))
    q = gq.quantize(model, torch.randn(2, 4, 8))
    for shape in ((3, 5), (1, 1), (2, 1)):
        x = torch.randn(*shape, 8)
        assert_close(q(x), model(x))
