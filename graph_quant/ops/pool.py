"""Reference of pooling on (batch, height, width, channels) tensors."""

from torch import Tensor

from graph_quant.ops import stock_ops
from graph_quant.ops.checks import check_float, require
from graph_quant.ops.geometry import MOST_EXTENT, output_size

_KINDS = ("max", "mean", "mean_with_padding")


def _pooled_size(size: int, kernel: int, stride: int, padding: int, ceil_mode: bool) -> int:
    require(
        1 <= stride <= MOST_EXTENT and 0 <= 2 * padding <= min(kernel, MOST_EXTENT),
        "the stride is out of range, or the padding is more than half of the kernel",
    )
    # With `ceil_mode`, a last window may reach past the padding, if it starts before that.
    after = min(padding + stride - 1, kernel - 1) if ceil_mode else padding
    return output_size(size, [kernel, stride, padding, after, 1], False)


def describe_pool(
    x: Tensor, kind: str, kernel: list[int], stride: list[int], padding: list[int], ceil_mode: bool
) -> Tensor:
    """An empty kernel covers the whole picture."""
    check_float(x.dtype, "the input")
    require(kind in _KINDS, f"unknown kind '{kind}'")
    require(
        x.dim() == 4 and x.shape[1] > 0 and x.shape[2] > 0,
        "the input must have shape [batch, height, width, channels]",
    )
    require(
        len(kernel) in (0, 2) and len(stride) == len(padding) == len(kernel),
        "kernel, stride and padding must all have two entries, or none",
    )
    axes = zip(x.shape[1:3], kernel, stride, padding, strict=False)
    sizes = [_pooled_size(*axis, ceil_mode) for axis in axes] or [1, 1]
    return x.new_empty((x.shape[0], *sizes, x.shape[3]))


def pool(
    x: Tensor, kind: str, kernel: list[int], stride: list[int], padding: list[int], ceil_mode: bool
) -> Tensor:
    if x.numel() == 0:
        return describe_pool(x, kind, kernel, stride, padding, ceil_mode)
    pooled = stock_ops.pool(x.float().contiguous(), kind, kernel, stride, padding, ceil_mode)
    return pooled.to(x.dtype)
