"""The rotation that spreads a row's outliers before the row is quantized."""

import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError
from graph_quant.ops import stock_ops
from graph_quant.ops.checks import check_float, check_in_features
from graph_quant.ops.spec import OpSpec


def check_rotation(rotation: Tensor | None, width: int) -> None:
    if rotation is None:
        return
    block = rotation.shape[1] if rotation.dim() == 2 else 0
    if rotation.dtype != torch.float32 or not block or 128 % block or rotation.numel() != width:
        raise GraphQuantError(
            f"rotation must be {width} float32 values in rows whose length divides 128, "
            f"not {rotation.dtype} of shape {list(rotation.shape)}"
        )


def rotate(x: Tensor, rotation: Tensor | None) -> Tensor:
    y = x.float()
    if rotation is not None:
        y = stock_ops.hadamard(y * rotation.flatten(), rotation.shape[1])
    return y.contiguous()


class Rotate(OpSpec, op="rotate"):
    """Multiplies each row by factors, and then its blocks by a Hadamard matrix."""

    row_arguments = ("x",)

    x: Tensor
    rotation: Tensor
    inverse: bool
    dtype: torch.dtype | None

    def describe(self) -> Tensor:
        x, rotation = self.x, self.rotation
        check_float(x.dtype, "the input")
        check_float(self.dtype, "dtype")
        check_in_features(x, rotation.numel())
        check_rotation(rotation, rotation.numel())
        return x.new_empty(x.shape, dtype=self.dtype or torch.float32)

    def reference(self) -> Tensor:
        if self.inverse:
            block = self.rotation.shape[1]
            y = stock_ops.hadamard(self.x.float(), block) / (self.rotation.flatten() * block)
        else:
            y = rotate(self.x, self.rotation)
        return y.to(self.dtype or torch.float32).contiguous()
