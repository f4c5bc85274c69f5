"""The formats in which a weight is stored, the same on every CPU. docs/format.md describes them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError, require
from graph_quant.formats.base import (
    MAX_IN_FEATURES,
    Grouping,
    PackedFormat,
    PackedWeight,
    WeightCodes,
    WeightFormat,
    check_tensor,
)
from graph_quant.formats.eight_bit import PairSafeInt8, Table, Uint8
from graph_quant.formats.four_bit import FourBit, TwoLevel


class _Half(WeightFormat):
    """Plain float16 values."""

    parts = ("codes",)

    def quantize(
        self, rows: Tensor, grouping: Grouping, feedback: Tensor | None
    ) -> Sequence[Tensor]:
        return [rows.half()]

    def check(self, parts: Sequence[Tensor], shape: tuple[int, int], grouping: Grouping) -> None:
        check_tensor("codes", parts[0], torch.half, shape)
        require(bool(parts[0].isfinite().all()), "it holds NaN or an infinity")


INT8 = PairSafeInt8()
UINT8 = Uint8()
FOUR_BIT = FourBit()
TWO_LEVEL = TwoLevel()
TABLE = Table()
HALF = _Half()


def format_of(weight: PackedWeight) -> PackedFormat:
    """Returns a weight's format. Codes of no format count as int8, whose checks then fail."""
    return next((x for x in (UINT8, FOUR_BIT, TWO_LEVEL) if x.has_codes(weight.codes)), INT8)


def block_size_of(weight: PackedWeight, in_features: int) -> int:
    """Returns a packed weight's block size, and checks that its tensors belong together."""
    if not 1 <= in_features <= MAX_IN_FEATURES:
        raise GraphQuantError(f"in_features must be from 1 to {MAX_IN_FEATURES}, not {in_features}")
    if weight.scale.dtype != torch.float32 or weight.scale.dim() != 1:
        raise GraphQuantError(
            f"weight_scale must be a float32 vector, not {weight.scale.dtype} of shape "
            f"{list(weight.scale.shape)}; cast a model before quantizing it, not after"
        )
    return format_of(weight).grouping_of(weight, in_features).block_size


def unpack(weight: PackedWeight, in_features: int) -> WeightCodes:
    return format_of(weight).unpack(weight, in_features, block_size_of(weight, in_features))
