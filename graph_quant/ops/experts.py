"""Reference of a product in which each row picks its weights from a mixture's experts."""

import torch
from torch import Tensor

from graph_quant.ops.checks import check_float, require
from graph_quant.ops.layout import PANEL, PackedWeight
from graph_quant.ops.linear import check_weight, dynamic_linear
from graph_quant.ops.output_stage import GATE, check_activation
from graph_quant.ops.rotate import check_rotation

_PER_TOKEN = -1
# The names of torch's product of rows that are sorted by expert, and of transformers' stand-in.
GROUPED_PRODUCTS = ("_grouped_mm", "grouped_mm", "grouped_mm_fallback")


def reason_to_stay_float(channels: int) -> str | None:
    return f"each expert needs a multiple of {PANEL} outputs" if channels % PANEL else None


def describe_experts(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_blocks: Tensor,
    bias: Tensor | None,
    in_features: int,
    group_size: int,
    activation: str,
    rotation: Tensor | None,
    count: int,
    indices: Tensor,
) -> Tensor:
    check_float(x.dtype, "the input")
    check_weight(PackedWeight(weight, weight_scale, weight_blocks), None, in_features, group_size)
    rows = weight_scale.shape[0]
    require(
        1 <= count <= rows and rows % count == 0,
        f"the weight's {rows} rows do not divide among {count} experts",
    )
    check_activation(activation)
    channels, halves = rows // count, 2 if activation.endswith(GATE) else 1
    require(
        channels % (halves * PANEL) == 0,
        "each expert needs a multiple of 16 channels, or of 32 with a gated activation",
    )
    if bias is not None:
        check_float(bias.dtype, "bias")
        require(bias.shape == (count, channels), f"bias must have shape [{count}, {channels}]")
    require(
        indices.dtype == torch.int64 and indices.dim() == 2,
        "indices must be int64 of shape [rows, picks]",
    )
    require(
        x.dim() == 3 and x.shape[2] == in_features,
        f"the layer takes three axes, and a last dimension (in_features) of {in_features}",
    )
    require(
        x.shape[0] == indices.shape[0] and (x.shape[1] == 1 or x.shape[1] == indices.shape[1]),
        "the input does not fit indices",
    )
    check_rotation(rotation, in_features)
    return x.new_empty((*indices.shape, channels // halves))


def experts(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_blocks: Tensor,
    bias: Tensor | None,
    in_features: int,
    group_size: int,
    activation: str,
    rotation: Tensor | None,
    count: int,
    indices: Tensor,
) -> Tensor:
    """`x` is (rows, 1 or picks, in_features). The index `count` picks none, and gives zeros.
    A `group_size` of 0 gives each row a scale, as -1 does."""
    picked = indices.unique().tolist()
    for index in picked:
        require(0 <= index <= count, f"index {index} is out of range for {count} experts")
    width = len(weight_scale) // count // (2 if activation.endswith(GATE) else 1)
    inputs, result = x.expand(*indices.shape, -1), x.new_zeros(*indices.shape, width)
    packed = weight, weight_scale, weight_blocks
    for index in set(picked) - {count}:
        codes, scale, blocks = (part.chunk(count)[index] for part in packed)
        own_bias = None if bias is None else bias[index]
        layer = codes, scale, blocks, own_bias, in_features, group_size or _PER_TOKEN
        rows = inputs[indices == index]
        result[indices == index] = dynamic_linear(
            rows, *layer, activation, None, None, rotation, None, 0.0, []
        )
    return result
