"""The quantized embedding op."""

import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError, require
from graph_quant.formats import block_size_of, unpack
from graph_quant.formats.base import PackedWeight
from graph_quant.ops.checks import check_float
from graph_quant.ops.rotate import check_rotation
from graph_quant.ops.spec import OpSpec
from graph_quant.ops.stock_ops import hadamard


class Embedding(OpSpec, op="embedding"):
    """Looks up rows of an int8 table, or of a packed weight that a linear shares."""

    has_quantized_weight = True

    indices: Tensor
    weight: Tensor
    weight_scale: Tensor
    weight_blocks: Tensor | None
    width: int
    dtype: torch.dtype | None
    rotation: Tensor | None

    def describe(self) -> Tensor:
        weight, weight_scale, width = self.weight, self.weight_scale, self.width
        check_float(self.dtype, "dtype")
        require(
            self.indices.dtype in (torch.int64, torch.int32),
            f"indices must have dtype int64 or int32, not {self.indices.dtype}",
        )
        if self.weight_blocks is not None:
            block_size_of(PackedWeight(weight, weight_scale, self.weight_blocks), width)
        else:
            require(
                (weight.dtype, weight_scale.dtype) == (torch.int8, torch.float32)
                and weight_scale.dim() == 1
                and weight.shape == (weight_scale.shape[0], width),
                f"weight must be int8 rows of {width} with a float32 weight_scale for each, not "
                f"{weight.dtype} {list(weight.shape)} with "
                f"{weight_scale.dtype} {list(weight_scale.shape)}",
            )
        check_rotation(self.rotation, width)
        return weight_scale.new_empty(
            (*self.indices.shape, width), dtype=self.dtype or torch.float32
        )

    def check_indices(self) -> None:
        indices, weight_scale = self.indices, self.weight_scale
        outside = indices[(indices < 0) | (indices >= len(weight_scale))]
        if len(outside):
            raise GraphQuantError(
                f"index {outside[0].item()} is out of range for a table of {len(weight_scale)} rows"
            )

    def reference(self) -> Tensor:
        self.check_indices()
        indices, weight_scale = self.indices, self.weight_scale
        flat = indices.flatten()
        if self.weight_blocks is None:
            rows = self.weight[flat] * weight_scale[flat, None]
        else:
            packed = PackedWeight(self.weight, weight_scale, self.weight_blocks)
            rows = unpack(packed, self.width).dequantize()[flat]
        if self.rotation is not None:
            rows = hadamard(rows, self.rotation.shape[1]) * self.rotation.flatten()
        return rows.reshape(*indices.shape, self.width).to(self.dtype or torch.float32)
