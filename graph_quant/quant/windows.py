"""A convolution's geometry, and how its weight becomes a matrix."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

# One integer sum holds a position's channels.
MOST_CHANNELS = 32768
MOST_EXTENT = 2**20
# With fewer channels in a group, a tap fills too little of the tile to beat float.
_LEAST_CHANNELS, _LEAST_IN_GROUPS = 3, 8


def tap_rows(weight: Tensor, groups: int, transposed: bool) -> Tensor:
    """A row for each tap and output channel, over the input channels of its group."""
    if transposed:
        weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return weight.flatten(2).permute(2, 0, 1).flatten(0, 1)


class Window(NamedTuple):
    """In the order that the ops take them."""

    kernel: list[int]
    stride: list[int]
    # Before and after each axis. A transposed convolution cuts that much from its output.
    padding: list[int]
    dilation: list[int]
    groups: int
    transposed: bool

    @classmethod
    def of(cls, kernel: Sequence[int], given: Any, transposed: bool) -> "Window":
        """`given` maps the names of torch's arguments to their values."""

        def per_axis(name: str, default: int) -> list[int]:
            value = given.get(name) or default
            return (([value] if isinstance(value, int) else [*value]) * len(kernel))[: len(kernel)]

        dilation = per_axis("dilation", 1)
        if isinstance(given.get("padding"), str):
            is_same = given["padding"] == "same"
            spans = [
                step * (size - 1) * is_same for size, step in zip(kernel, dilation, strict=True)
            ]
            pairs = [(span // 2, span - span // 2) for span in spans]
        else:
            both = zip(per_axis("padding", 0), per_axis("output_padding", 0), strict=True)
            pairs = [(size, size - extra * transposed) for size, extra in both]
        padding = [size for pair in pairs for size in pair]
        return cls(
            [*kernel], per_axis("stride", 1), padding, dilation, given.get("groups", 1), transposed
        )

    @property
    def taps(self) -> int:
        """0 for a 1x1 or patch convolution, which is a linear over its patches."""
        is_patch = self.kernel == self.stride and set(self.dilation) == {1}
        is_plain = self.groups == 1 and not self.transposed and not any(self.padding)
        return 0 if is_plain and (is_patch or set(self.kernel) == {1}) else math.prod(self.kernel)

    def matrix_of(self, weight: Tensor) -> Tensor:
        return tap_rows(weight, self.groups, self.transposed) if self.taps else weight.flatten(1)

    def reason_to_stay_float(self, shape: Sequence[int]) -> str | None:
        channels = (shape[0] // self.groups, shape[1])
        if not self.taps:
            return None
        if len(self.kernel) > 2:
            return "of 3D convolutions, only 1x1 and patch ones are quantized"
        if self.groups > 1 and min(channels) < _LEAST_IN_GROUPS:
            return (
                f"it is depthwise or has under {_LEAST_IN_GROUPS} channels in a group, "
                "and would be slower in int8"
            )
        if channels[not self.transposed] < _LEAST_CHANNELS:
            return "it reads a raw signal of one or two channels, and would be slower in int8"
        extents = (*self.kernel, *self.stride, *self.padding, *self.dilation, self.groups)
        if channels[not self.transposed] > MOST_CHANNELS or max(extents) > MOST_EXTENT:
            return "its channels or its window pass the kernel's limits"
        return None
