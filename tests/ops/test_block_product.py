"""Many rows take a path's block product. On AVX2 that adds in int16 where a bound allows it."""

import itertools

import pytest
import torch

from graph_quant.formats import INT8
from graph_quant.formats.base import WeightCodes
from helpers import assert_same_bits, ops

ROWS, WIDTH, CHANNELS = 17, 272, 21


def assert_exact(codes, zero_points, weight):
    packed = INT8.pack(WeightCodes(weight.char(), torch.ones(len(weight)), None, None, 128, 8))
    scale = torch.ones(len(codes), 1)
    found = ops.linear(codes.byte(), scale, zero_points.int(), *packed, None, codes.shape[1], -1)
    assert_same_bits(found, ((codes - zero_points).double() @ weight.double().T).float())


# A lane adds 8 products in four steps, and 4 in two. The sums here are 32760 and 32768 in size.
@pytest.mark.parametrize(
    ("code", "weight"), [(65, 63), (64, 64), (117, 35), (-128, 32), (-128, 64), (126, 64)]
)
@pytest.mark.parametrize("sign", [1, -1])
def test_sums_on_either_side_of_the_bound_are_exact(path, code, weight, sign):
    zero_points = torch.full((ROWS, 1), 128)
    codes = torch.full((ROWS, WIDTH), 128 + code)
    assert_exact(codes, zero_points, torch.full((CHANNELS, WIDTH), sign * weight))


def test_one_lane_over_the_bound_is_found_wherever_it_lies(path):
    places = itertools.product((0, ROWS - 1), (0, 7, 15, 20), (0, 48, 256), (0, 2))
    for row, channel, chunk, pair in places:
        codes, weight = torch.full((ROWS, WIDTH), 100), torch.ones(CHANNELS, WIDTH).long()
        lane = [chunk + 4 * step + pair + i for step in range(4) for i in range(2)]
        codes[row, lane], weight[channel, lane] = 164, 64
        assert_exact(codes, torch.full((ROWS, 1), 100), weight)


@pytest.mark.parametrize("width", [256, 259, 270, 700])
@pytest.mark.parametrize("spread", [20, 70, 255])
def test_any_codes_and_zero_points_are_exact(path, width, spread):
    codes = (torch.randint(-spread, spread, (45, width)) + 120).clamp(0, 255)
    weight = torch.randint(-64, 65, (70, width))
    weight[:, 4], weight[:, 5] = 127, -127
    assert_exact(codes, torch.randint(256, (45, 1)), weight)
