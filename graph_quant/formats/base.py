"""The base classes of the weight formats, and the panels that packed weights are laid out in."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from graph_quant._support.errors import GraphQuantError, require

# A panel is this many output channels, whose codes are interleaved.
PANEL = 16
BLOCK_SIZES = (128, 64, 32, 16)
MAX_IN_FEATURES = 2**24
# A weight's scale is no denormal, which `torch.set_flush_denormal` would read as zero.
LEAST_SCALE = torch.finfo(torch.float32).tiny
MISMATCH = "its codes and blocks do not belong together"
_CHECKED_AT_ONCE = 2**20
_CHUNK_VALUES = 2**18

# Rounding calls these ops. They are registered later, since their references read these formats.
ops: Any = torch.ops.graph_quant


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def split_blocks(rows: Tensor, size: int) -> Tensor:
    """Reshapes (..., K) to (..., blocks, size), and fills the last block with zeros."""
    shortfall = -rows.shape[-1] % size
    return (pad(rows, (0, shortfall)) if shortfall else rows).unflatten(-1, (-1, size))


def row_chunks(weight: Tensor) -> Iterator[Tensor]:
    """Yields whole panels of float32 rows, few enough that temporaries stay in cache."""
    rows = max(_CHUNK_VALUES // weight.shape[1] // PANEL, 1) * PANEL
    return (chunk.float().contiguous() for chunk in weight.detach().split(rows))


def to_panels(per_row: Tensor) -> Tensor:
    """Rearranges (N, A, B) as (panels, A, 16, B)."""
    shortfall = -len(per_row) % PANEL
    padded = pad(per_row, (0, 0, 0, 0, 0, shortfall)) if shortfall else per_row
    return padded.unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous()


def from_panels(panels: Tensor, rows: int) -> Tensor:
    return panels.transpose(1, 2).flatten(0, 1)[:rows]


def pack_blocks(words: Tensor) -> Tensor:
    """Lays (N, blocks, words) out as a weight's `blocks` tensor."""
    return to_panels(words).transpose(2, 3).contiguous()


def check_tensor(name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if (tensor.dtype, tensor.shape) != (dtype, shape):
        raise GraphQuantError(
            f"{name} must be {dtype} of shape {list(shape)}, "
            f"not {tensor.dtype} of shape {list(tensor.shape)}"
        )


def check_scale(name: str, scale: Tensor, shape: tuple[int, ...]) -> None:
    check_tensor(name, scale, torch.float32, shape)
    # The bits are compared, since an older file has denormals.
    is_valid = (scale.view(torch.int32) > 0) & scale.isfinite()
    require(bool(is_valid.all()), f"{name} is not positive and finite")


class PackedWeight(NamedTuple):
    """The tensors of a packed weight, in the order that the ops take them."""

    codes: Tensor
    scale: Tensor
    blocks: Tensor

    def block_words(self) -> Tensor:
        """Returns `blocks` as (N, blocks, words)."""
        return from_panels(self.blocks.transpose(2, 3), len(self.scale))


class WeightCodes(NamedTuple):
    """An unpacked weight: (codes - zero_point) * (multiplier or block_scale) * scale."""

    codes: Tensor  # int8 (N, K); 0 to 15 at 4 bits
    scale: Tensor  # float32 (N,)
    zero_point: Tensor | None  # int32 (N, blocks); None promises pair-safe codes
    block_scale: Tensor | None  # float32 (N, blocks); bfloat16 values at 4 bits
    block_size: int
    bits: int
    multiplier: Tensor | None = None  # int32 (N, blocks), from 1 to 8

    def per_value(self, per_block: Tensor) -> Tensor:
        return per_block.repeat_interleave(self.block_size, 1)[:, : self.codes.shape[1]]

    def centered(self) -> Tensor:
        codes = self.codes.to(torch.int32)
        codes = codes if self.zero_point is None else codes - self.per_value(self.zero_point)
        return codes if self.multiplier is None else codes * self.per_value(self.multiplier)

    def block_sums(self) -> Tensor:
        return split_blocks(self.centered(), self.block_size).sum(-1, dtype=torch.int32)

    def dequantize(self) -> Tensor:
        scale = self.scale[:, None]
        if self.block_scale is not None:
            scale = self.per_value(scale * self.block_scale)
        return self.centered().float() * scale


class Grouping(NamedTuple):
    """The groups and blocks into which a scheme divides the rows of a weight."""

    # The number of values that share a scale, or -1 for a whole row.
    group: int
    # The number of values that the kernels add up as integers.
    block_size: int
    is_symmetric: bool

    def as_codes(
        self, codes: Tensor, scale: Tensor, zero_point: Tensor | None, bits: int
    ) -> WeightCodes:
        """Repeats each group's scale and zero point for each of its blocks."""
        blocks = ceil_div(codes.shape[1], self.block_size)
        repeats = self.group // self.block_size if self.group > 0 else blocks

        def per_block(per_group: Tensor) -> Tensor:
            return per_group.repeat_interleave(repeats, 1)[:, :blocks].contiguous()

        zero_point = None if zero_point is None else per_block(zero_point)
        if self.group < 0:
            return WeightCodes(codes, scale[:, 0], zero_point, None, self.block_size, bits)
        ones = scale.new_ones(len(codes))
        return WeightCodes(codes, ones, zero_point, per_block(scale), self.block_size, bits)


class WeightFormat(abc.ABC):
    """One way to store a weight: its rounding, the tensors that hold it, and their checks."""

    parts: tuple[str, ...]

    @abc.abstractmethod
    def quantize(
        self, rows: Tensor, grouping: Grouping, feedback: Tensor | None
    ) -> Sequence[Tensor]:
        """Returns the `parts` for float32 rows. fitting/compensation.py describes `feedback`."""

    @abc.abstractmethod
    def check(self, parts: Sequence[Tensor], shape: tuple[int, int], grouping: Grouping) -> None:
        """Refuses stored parts that are damaged, or are not those of a weight of that shape."""


class PackedFormat(WeightFormat):
    """A format in panels, which the kernels multiply by."""

    parts = PackedWeight._fields
    bits: int
    codes_dtype: torch.dtype
    # The last axes of the codes: the 4 bytes that each channel of a panel has in one step.
    step_shape: tuple[int, ...]

    @abc.abstractmethod
    def round(self, rows: Tensor, grouping: Grouping, feedback: Tensor | None) -> WeightCodes: ...

    @abc.abstractmethod
    def pack(self, weight: WeightCodes) -> PackedWeight: ...

    @abc.abstractmethod
    def unpack(self, weight: PackedWeight, in_features: int, block_size: int) -> WeightCodes: ...

    @abc.abstractmethod
    def check_panels(self, weight: PackedWeight, in_features: int, block_size: int) -> None:
        """Refuses codes whose sums differ from those in `blocks`, which serve as a checksum."""

    @abc.abstractmethod
    def block_shapes(self, in_features: int) -> list[tuple[tuple[int, int], Grouping]]:
        """Lists each (blocks, words) that a row may have in `blocks`, with the row's grouping."""

    def has_codes(self, codes: Tensor) -> bool:
        return codes.dtype == self.codes_dtype and codes.dim() == 2 + len(self.step_shape)

    def quantize(self, rows: Tensor, grouping: Grouping, feedback: Tensor | None) -> PackedWeight:
        return self.pack(self.round(rows, grouping, feedback))

    def grouping_of(self, weight: PackedWeight, in_features: int) -> Grouping:
        """Reads the block size from the tensors' shapes, and refuses shapes that do not fit."""
        codes, scale, blocks = weight
        panels = ceil_div(scale.shape[0], PANEL)
        steps = ceil_div(in_features, 32 // self.bits)
        if not self.has_codes(codes) or codes.shape != (panels, steps, *self.step_shape):
            raise GraphQuantError(
                f"weight is not a packed weight of {scale.shape[0]} x {in_features}: "
                f"it is {codes.dtype} of shape {list(codes.shape)}"
            )
        for shape, grouping in self.block_shapes(in_features):
            if blocks.dtype == torch.int32 and blocks.shape == (panels, *shape, PANEL):
                return grouping
        raise GraphQuantError(
            f"weight_blocks does not belong to this weight: "
            f"it is {blocks.dtype} of shape {list(blocks.shape)}"
        )

    def check(self, parts: Sequence[Tensor], shape: tuple[int, int], grouping: Grouping) -> None:
        weight = PackedWeight(*parts)
        width = shape[1]
        check_scale("scale", weight.scale, shape[:1])
        found = self.grouping_of(weight, width)
        has_same_blocks = ceil_div(width, found.block_size) == ceil_div(width, grouping.block_size)
        require(
            has_same_blocks and (found.group > 0) == (grouping.group > 0),
            "its tensors are not those of its scheme",
        )
        panels = max(_CHECKED_AT_ONCE // (width * PANEL), 1)
        codes, blocks = weight.codes.split(panels), weight.blocks.split(panels)
        for piece in zip(codes, weight.scale.split(panels * PANEL), blocks, strict=True):
            self.check_panels(PackedWeight(*piece), width, found.block_size)


def pair_sums(unsigned_words: Tensor) -> Tensor:
    """Adds up the four bytes of each int32 word in pairs, one pair in each half of the word."""
    return (unsigned_words & 0x00FF00FF).add_((unsigned_words >> 8).bitwise_and_(0x00FF00FF))


def sums_and_counts(
    pairs: Tensor, in_features: int, block_size: int, bits: int
) -> tuple[Tensor, Tensor]:
    """Returns each block's sum of (panels, steps, 16) `pair_sums`, and its number of codes."""
    starts = torch.arange(0, in_features, block_size, dtype=torch.int32)[:, None]
    if shortfall := len(starts) * block_size * bits // 32 - pairs.shape[1]:
        pairs = pad(pairs, (0, 0, 0, shortfall))
    halves = pairs.unflatten(1, (len(starts), -1)).sum(2, dtype=torch.int32)
    return (halves & 0xFFFF) + (halves >> 16), (in_features - starts).clamp(max=block_size)


def check_block_scales(scale: Tensor) -> None:
    check_scale("a scale in blocks", scale, scale.shape)
