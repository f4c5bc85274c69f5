"""A convolution's geometry, and how its weight becomes a matrix."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from graph_quant._support.errors import GraphQuantError, require
from graph_quant.ops import stock_ops

# One integer sum holds a position's channels.
MOST_CHANNELS = 32768
MOST_EXTENT = 2**20
# With fewer input channels, a tap fills too little of the tile. A row is then a whole patch.
_LEAST_FOR_TAPS = 32
# Groups and transposed convolutions have only taps, which with fewer channels lose to float.
_LEAST_WITHOUT_PATCHES = 16
_MOST_RAW_CHANNELS = 2
# With fewer, gathering and quantizing a patch costs more than multiplying it in float.
_LEAST_CHANNEL_PAIRS = 128


def tap_rows(weight: Tensor, groups: int, transposed: bool) -> Tensor:
    """Returns a row for each tap and output channel, over the input channels of its group."""
    if transposed:
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return weight.flatten(2).permute(2, 0, 1).flatten(0, 1)


class Window(NamedTuple):
    """A convolution's geometry, in the order that the ops take it."""

    kernel: list[int]
    stride: list[int]
    # Before and after each axis. A transposed convolution cuts that much from its output.
    padding: list[int]
    dilation: list[int]
    groups: int
    transposed: bool

    @classmethod
    def of(cls, kernel: Sequence[int], given: Mapping[str, Any], transposed: bool) -> "Window":
        """Builds a window from `given`, which maps torch's argument names to their values."""

        def per_axis(name: str, default: int) -> list[int]:
            value = given.get(name) or default
            values = [value] if isinstance(value, int) else [*value]
            return (values * len(kernel))[: len(kernel)]

        dilation = per_axis("dilation", 1)
        if given.get("padding") == "same":
            spans = [step * (size - 1) for size, step in zip(kernel, dilation, strict=True)]
            pairs = [(span // 2, span - span // 2) for span in spans]
        elif given.get("padding") == "valid":
            pairs = [(0, 0)] * len(kernel)
        else:
            both = zip(per_axis("padding", 0), per_axis("output_padding", 0), strict=True)
            pairs = [(size, size - extra if transposed else size) for size, extra in both]
        padding = [size for pair in pairs for size in pair]
        return cls(
            [*kernel], per_axis("stride", 1), padding, dilation, given.get("groups", 1), transposed
        )

    @classmethod
    def from_axes(cls, axes: Sequence[int]) -> "Window":
        """Builds a window from what `by_axis` gives."""
        padding = [size for pair in zip(axes[2::5], axes[3::5], strict=True) for size in pair]
        return cls([*axes[0::5]], [*axes[1::5]], padding, [*axes[4::5]], 1, transposed=False)

    @property
    def by_axis(self) -> list[int]:
        """The kernel, stride, two paddings and dilation of each axis in turn, as one list."""
        return stock_ops.by_axis(*self[:4])

    @property
    def _overlaps(self) -> bool:
        is_patch = self.kernel == self.stride and set(self.dilation) == {1}
        return any(self.padding) or not (is_patch or set(self.kernel) == {1})

    def taps(self, shape: Sequence[int]) -> int:
        """Returns the taps for a weight of that shape, or 0 to run as a linear over patches."""
        is_wide = self._overlaps and shape[1] >= _LEAST_FOR_TAPS
        return math.prod(self.kernel) if is_wide or self.groups > 1 or self.transposed else 0

    def matrix_of(self, weight: Tensor) -> Tensor:
        if self.taps(weight.shape):
            return tap_rows(weight, self.groups, self.transposed)
        return weight.flatten(1)

    def output_sizes(self, sizes: Sequence[int]) -> list[int]:
        axes = self.by_axis
        return [
            output_size(size, axes[5 * i : 5 * i + 5], transposed=self.transposed)
            for i, size in enumerate(sizes)
        ]

    def reason_to_stay_float(self, shape: Sequence[int]) -> str | None:
        outputs, inputs = shape[0] // self.groups, shape[1]
        if self.transposed:
            outputs, inputs = inputs, outputs
        has_taps = self.taps(shape)
        if len(self.kernel) > 2 and (has_taps or self._overlaps):
            return "of 3D convolutions, only 1x1 and patch ones are quantized"
        if self.groups > 1 and min(inputs, outputs) < _LEAST_WITHOUT_PATCHES:
            return "it is depthwise or has narrow groups, and would be slower in int8"
        if self.transposed and inputs < _LEAST_WITHOUT_PATCHES:
            return "it is transposed and has few channels, and would be slower in int8"
        if self._overlaps and inputs <= _MOST_RAW_CHANNELS:
            return "it reads a raw signal of one or two channels, and would be slower in int8"
        if self._overlaps and inputs * outputs < _LEAST_CHANNEL_PAIRS:
            return "it has so few channels that it would be slower in int8"
        if (has_taps and inputs > MOST_CHANNELS) or max(*self.by_axis, self.groups) > MOST_EXTENT:
            return "its channels or its window pass the kernel's limits"
        return None


def output_size(size: int, axis: Sequence[int], *, transposed: bool = False) -> int:
    """Returns an output's length. `axis` has a kernel, a stride, two paddings and a dilation."""
    kernel, stride, before, after, dilation = axis
    least_padding = -MOST_EXTENT if transposed else 0
    require(
        min(kernel, stride, dilation) >= 1
        and min(before, after) >= least_padding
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
    rank = len(window) // 5
    if len(window) % 5 or rank > 3 or x.dim() - rank not in (1, 2):
        raise GraphQuantError(
            f"an input of shape {list(x.shape)} does not have the axes of window {list(window)}"
        )
    sizes = Window.from_axes(window).output_sizes(x.shape[-rank:])
    taps = math.prod(window[::5])
    if x.shape[-rank - 1] * taps != in_features:
        raise GraphQuantError(
            f"the input has shape {list(x.shape)}, "
            f"but the layer takes {in_features // taps} channels"
        )
    return x.new_empty((*x.shape[: -rank - 1], *sizes, in_features))
