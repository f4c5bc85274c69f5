"""The op of a mixture of experts."""

import torch
from torch import Tensor

from graph_quant._support.errors import require
from graph_quant.formats.base import PANEL
from graph_quant.ops.checks import check_float
from graph_quant.ops.linear import PER_TOKEN, WeightedOp, check_weight
from graph_quant.ops.output_stage import WithOutputStage
from graph_quant.ops.rotate import check_rotation
from graph_quant.ops.spec import ops

# The names of torch's product of rows that are sorted by expert, and of transformers' stand-in.
GROUPED_PRODUCTS = ("_grouped_mm", "grouped_mm", "grouped_mm_fallback")


def reason_to_stay_float(channels: int) -> str | None:
    return f"each expert needs a multiple of {PANEL} outputs" if channels % PANEL else None


class Experts(WeightedOp, WithOutputStage, op="experts"):
    """Multiplies each row by the weights of the experts that it picks.

    `x` is (rows, 1 or picks, in_features). The index `count` picks none, and gives zeros. A
    `group_size` of 0 gives each row a scale, as -1 does.
    """

    is_layer = True

    x: Tensor
    count: int
    indices: Tensor

    def describe(self) -> Tensor:
        x, count, indices = self.x, self.count, self.indices
        check_float(x.dtype, "the input")
        check_weight(self.packed, None, self.in_features, self.group_size)
        rows = self.weight_scale.shape[0]
        require(
            1 <= count <= rows and rows % count == 0,
            f"the weight's {rows} rows do not divide among {count} experts",
        )
        channels = rows // count
        halves = 2 if self.is_gated else 1
        require(
            channels % (halves * PANEL) == 0,
            "each expert needs a multiple of 16 channels, or of 32 with a gated activation",
        )
        if self.bias is not None:
            check_float(self.bias.dtype, "bias")
            require(
                self.bias.shape == (count, channels), f"bias must have shape [{count}, {channels}]"
            )
        require(
            indices.dtype == torch.int64 and indices.dim() == 2,
            "indices must be int64 of shape [rows, picks]",
        )
        require(
            x.dim() == 3 and x.shape[2] == self.in_features,
            f"the layer takes three axes, and a last dimension (in_features) of {self.in_features}",
        )
        require(
            x.shape[0] == indices.shape[0] and (x.shape[1] == 1 or x.shape[1] == indices.shape[1]),
            "the input does not fit indices",
        )
        check_rotation(self.rotation, self.in_features)
        y = x.new_empty((*indices.shape, channels // halves))
        self.check_output_stage(channels, y)
        return y

    def reference(self) -> Tensor:
        inputs = self.x.expand(*self.indices.shape, -1)
        result = self.describe().zero_()
        settings = self.in_features, self.group_size or PER_TOKEN, self.activation
        for index in set(self.indices.unique().tolist()) - {self.count}:
            require(
                0 <= index < self.count, f"index {index} is out of range for {self.count} experts"
            )
            weight = (part.chunk(self.count)[index] for part in self.packed)
            bias = None if self.bias is None else self.bias[index]
            is_picked = self.indices == index
            with torch.autocast("cpu", enabled=False):
                y = ops.dynamic_linear(
                    inputs[is_picked], *weight, bias, *settings, rotation=self.rotation
                )
            result[is_picked] = y
        return result
