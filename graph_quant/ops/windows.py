"""Checks the geometry of a convolution."""

from collections.abc import Sequence

from torch import Tensor

from graph_quant._support.errors import GraphQuantError
from graph_quant.ops.checks import require
from graph_quant.ops.geometry import MOST_EXTENT


def output_size(size: int, axis: Sequence[int], transposed: bool) -> int:
    """`axis` has a kernel, a stride, two paddings and a dilation."""
    kernel, stride, before, after, dilation = axis
    require(
        min(kernel, stride, dilation) >= 1
        and min(before, after) >= -MOST_EXTENT * transposed
        and max(axis) <= MOST_EXTENT,
        "kernel, stride, padding or dilation is out of range",
    )
    reach = dilation * (kernel - 1) + 1 - before - after
    found = (size - 1) * stride + reach if transposed else (size - reach) // stride + 1
    # A symbolic size is checked when it is known.
    if isinstance(size, int) and min(size, found) < 1:
        raise GraphQuantError(
            f"an input of size {size} is too short for a kernel that spans "
            f"{reach + before + after} with this padding"
        )
    return found


def describe_patches(x: Tensor, window: Sequence[int], in_features: int) -> Tensor:
    rank, taps = len(window) // 5, 1
    if len(window) % 5 or rank > 3 or x.dim() - rank not in (1, 2):
        raise GraphQuantError(
            f"an input of shape {list(x.shape)} does not have the axes of window {list(window)}"
        )
    sizes = [output_size(x.shape[i - rank], window[5 * i : 5 * i + 5], False) for i in range(rank)]
    for size in window[::5]:
        taps *= size
    if x.shape[-rank - 1] * taps != in_features:
        raise GraphQuantError(
            f"the input has shape {list(x.shape)}, "
            f"but the layer takes {in_features // taps} channels"
        )
    return x.new_empty((*x.shape[: -rank - 1], *sizes, in_features))
