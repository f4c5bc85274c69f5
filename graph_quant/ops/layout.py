"""The stored form of a quantized weight, the same for every CPU. See docs/format.md."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from graph_quant._support.errors import GraphQuantError

PANEL = 16
BLOCK_SIZES = (128, 64, 32, 16)
# A weight's scale is no denormal, which `torch.set_flush_denormal` would read as zero.
LEAST_SCALE = torch.finfo(torch.float32).tiny
MAX_IN_FEATURES = 2**24
# Two-level weights: the values that share a multiplier, the longest row, and the largest product
# of a multiplier and a centered code, which keeps every pair of them safe on AVX2.
TWO_LEVEL_BLOCK = 32
TWO_LEVEL_MAX_FEATURES = 32768
TWO_LEVEL_LIMIT = 64
_CHECKED_AT_ONCE = 2**20
_CHUNK_VALUES = 2**18


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def split_blocks(rows: Tensor, size: int) -> Tensor:
    """(..., K) to (..., blocks, size), filling the last block with zeros."""
    shortfall = -rows.shape[-1] % size
    return (pad(rows, (0, shortfall)) if shortfall else rows).unflatten(-1, (-1, size))


def row_chunks(weight: Tensor) -> Iterator[Tensor]:
    """Whole panels of float32 rows, few enough that temporaries stay small and in cache."""
    rows = max(_CHUNK_VALUES // weight.shape[1] // PANEL, 1) * PANEL
    return (chunk.float().contiguous() for chunk in weight.detach().split(rows))


class PackedWeight(NamedTuple):
    """In the order that the ops take them."""

    codes: Tensor
    scale: Tensor
    blocks: Tensor

    @property
    def is_two_level(self) -> bool:
        return self.codes.dim() == 3 and self.codes.dtype == torch.int8


class WeightCodes(NamedTuple):
    """A weight, row by row: (codes - zero_point) * (multiplier or block_scale) * scale."""

    codes: Tensor  # int8 (N, K); 0 to 15 at 4 bits
    scale: Tensor  # float32 (N,)
    zero_point: Tensor | None  # int32 (N, blocks); None promises pair-safe codes
    block_scale: Tensor | None  # float32 (N, blocks); bfloat16 values at 4 bits
    block_size: int
    bits: int
    multiplier: Tensor | None = None  # int32 (N, blocks), from 1 to 15

    def per_value(self, per_block: Tensor) -> Tensor:
        return per_block.repeat_interleave(self.block_size, 1)[:, : self.codes.shape[1]]

    def centered(self) -> Tensor:
        codes = self.codes.to(torch.int32)
        codes = codes if self.zero_point is None else codes - self.per_value(self.zero_point)
        return codes if self.multiplier is None else codes * self.per_value(self.multiplier)

    def dequantize(self) -> Tensor:
        scale = self.scale[:, None]
        if self.block_scale is not None:
            scale = self.per_value(scale * self.block_scale)
        return self.centered().float() * scale


def _to_panels(per_row: Tensor) -> Tensor:
    """(N, A, B) to (panels, A, 16, B)."""
    shortfall = -len(per_row) % PANEL
    padded = pad(per_row, (0, 0, 0, 0, 0, shortfall)) if shortfall else per_row
    return padded.unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous()


def _from_panels(panels: Tensor, rows: int) -> Tensor:
    return panels.transpose(1, 2).flatten(0, 1)[:rows]


def _as_words(codes: Tensor, dtype: torch.dtype) -> Tensor:
    """Neighbouring codes as one integer, which torch moves and shifts far more quickly."""
    groups = split_blocks(codes, dtype.itemsize)
    return groups.flatten().contiguous().view(dtype).view(groups.shape[:-1])


def _codes_to_panels(codes: Tensor) -> Tensor:
    words = _to_panels(_as_words(codes, torch.int32)[..., None])
    return words.flatten().view(codes.dtype).view(*words.shape[:-1], 4)


def _add_pairs(codes: Tensor) -> Tensor:
    """Of int8 codes, in int16."""
    pairs = _as_words(codes, torch.int16)
    return (pairs << 8).bitwise_right_shift_(8).add_(pairs >> 8)


def _check_pair_sums(lowest: Tensor, highest: Tensor) -> None:
    if lowest < -128 or highest > 128:
        raise GraphQuantError(
            "two neighbouring weight codes add up to more than 128, which would overflow on "
            "AVX2; give the weight zero points, which selects the kernel for any codes"
        )


def _nibbles(codes: Tensor) -> Tensor:
    eights = split_blocks(codes.view(torch.uint8), 8)
    return _to_panels(eights[..., :4] | eights[..., 4:] << 4).flatten(2)


def _pack_two_level(weight: WeightCodes, zero_point: Tensor, multiplier: Tensor) -> PackedWeight:
    total = weight.centered().sum(1, keepdim=True, dtype=torch.int32)
    block_bytes = split_blocks((multiplier << 4 | zero_point).to(torch.uint8), 4)
    words = torch.cat([total, block_bytes.contiguous().view(torch.int32)[..., 0]], 1)
    blocks = _to_panels(words[..., None]).transpose(2, 3).contiguous()
    return PackedWeight(_nibbles(weight.codes).view(torch.int8), weight.scale, blocks)


def pack(weight: WeightCodes) -> PackedWeight:
    if weight.multiplier is not None and weight.zero_point is not None:
        return _pack_two_level(weight, weight.zero_point, weight.multiplier)
    if weight.zero_point is None:
        pair_sums = _add_pairs(weight.codes)
        _check_pair_sums(*pair_sums.aminmax())
        sums = split_blocks(pair_sums, weight.block_size // 2).sum(-1, dtype=torch.int16).int()
        zero_point = torch.zeros_like(sums)
    else:
        sums = split_blocks(weight.centered(), weight.block_size).sum(-1, dtype=torch.int32)
        zero_point = weight.zero_point
    scale_bits = [] if weight.block_scale is None else [weight.block_scale.view(torch.int32)]
    if weight.bits == 4:
        codes = _nibbles(weight.codes)
        words = [scale_bits[0] | (sums & 0xFFF) << 4 | zero_point]
    else:
        codes = _codes_to_panels(weight.codes)
        if weight.zero_point is not None:
            codes = codes.view(torch.uint8) ^ 0x80
        words = [zero_point << 16 | sums & 0xFFFF, *scale_bits]
    blocks = _to_panels(torch.stack(words, -1)).transpose(2, 3).contiguous()
    return PackedWeight(codes, weight.scale, blocks)


def are_valid_scales(scale: Tensor) -> bool:
    """Whether all are positive and finite. It reads their bits, as an older file has denormals."""
    return bool(((scale.view(torch.int32) > 0) & scale.isfinite()).all())


def can_be_two_level(in_features: int) -> bool:
    return in_features % TWO_LEVEL_BLOCK == 0 and in_features <= TWO_LEVEL_MAX_FEATURES


def block_size_of(weight: PackedWeight, in_features: int) -> int:
    """Checks that the three tensors belong together."""
    codes, scale, blocks = weight
    if not 1 <= in_features <= MAX_IN_FEATURES:
        raise GraphQuantError(f"in_features must be from 1 to {MAX_IN_FEATURES}, not {in_features}")
    if scale.dtype != torch.float32 or scale.dim() != 1:
        raise GraphQuantError(
            f"weight_scale must be a float32 vector, not {scale.dtype} of shape "
            f"{list(scale.shape)}; cast a model before quantizing it, not after"
        )
    panels = ceil_div(scale.shape[0], PANEL)
    shapes = (panels, ceil_div(in_features, 8), 64), (panels, ceil_div(in_features, 4), PANEL, 4)
    if codes.dtype not in (torch.int8, torch.uint8) or codes.shape != shapes[codes.dim() != 3]:
        raise GraphQuantError(
            f"weight is not a packed weight of {scale.shape[0]} x {in_features}: "
            f"it is {codes.dtype} of shape {list(codes.shape)}"
        )
    has_words = blocks.dtype == torch.int32 and blocks.dim() == 4
    is_two_level = has_words and weight.is_two_level and can_be_two_level(in_features)
    words = 1 + ceil_div(in_features, 4 * TWO_LEVEL_BLOCK)
    if is_two_level and blocks.shape == (panels, words, 1, PANEL):
        return TWO_LEVEL_BLOCK
    for size in BLOCK_SIZES if has_words and not weight.is_two_level else ():
        for words in (1, 2) if codes.dim() == 4 else (1,):
            if blocks.shape == (panels, ceil_div(in_features, size), words, PANEL):
                return size
    raise GraphQuantError(
        f"weight_blocks does not belong to this weight: "
        f"it is {blocks.dtype} of shape {list(blocks.shape)}"
    )


def unpack(weight: PackedWeight, in_features: int) -> WeightCodes:
    block_size, rows = block_size_of(weight, in_features), len(weight.scale)
    words = _from_panels(weight.blocks.transpose(2, 3), rows)
    zero_point = block_scale = multiplier = None
    if weight.codes.dim() == 3:
        both = _from_panels(weight.codes.view(torch.uint8).unflatten(2, (PANEL, 4)), rows)
        codes, first = torch.cat([both & 15, both >> 4], -1), words[..., 0]
        if weight.is_two_level:
            first = first[:, 1:, None] >> torch.arange(0, 32, 8, dtype=torch.int32)
            first = first.flatten(1)[:, : in_features // block_size]
            multiplier = first >> 4 & 15
        else:
            block_scale = (first & -65536).view(torch.float32)
        zero_point = first & 15
    else:
        codes = _from_panels(weight.codes, rows)
        if codes.dtype == torch.uint8:
            codes, zero_point = codes ^ 0x80, words[..., 0] >> 16
        if words.shape[-1] == 2:
            block_scale = words[..., 1].contiguous().view(torch.float32)
    codes = codes.flatten(1)[:, :in_features].view(torch.int8)
    bits = 4 if weight.codes.dim() == 3 else 8
    return WeightCodes(codes, weight.scale, zero_point, block_scale, block_size, bits, multiplier)


def _pair_sums(codes: Tensor) -> Tensor:
    """(panels, steps, 16) words. Each half is the sum of some of a channel's unsigned codes."""
    words = codes.contiguous().view(torch.int32).reshape(*codes.shape[:2], PANEL)
    if codes.dim() == 3:
        words = (words & 0x0F0F0F0F) + (words >> 4 & 0x0F0F0F0F)
    elif codes.dtype == torch.int8:
        words = words ^ -0x7F7F7F80
    return (words & 0x00FF00FF).add_((words >> 8).bitwise_and_(0x00FF00FF))


def _check_two_level(weight: PackedWeight, in_features: int) -> None:
    rows = unpack(weight, in_features)
    assert rows.multiplier is not None
    assert rows.zero_point is not None
    reach = rows.multiplier * rows.zero_point.maximum(15 - rows.zero_point)
    totals = weight.blocks[:, 0].flatten()[: len(weight.scale)]
    if (reach > TWO_LEVEL_LIMIT).any() or (rows.centered().sum(1) != totals).any():
        raise GraphQuantError("its codes and blocks do not belong together")


def check_packed(weight: PackedWeight, in_features: int) -> None:
    """Checks the values too: the sums in `blocks` serve as a checksum of the codes."""
    size, is_four_bit = block_size_of(weight, in_features), weight.codes.dim() == 3
    per_step = 8 if is_four_bit else 4
    starts = torch.arange(0, in_features, size, dtype=torch.int32)[:, None]
    counts = (in_features - starts).clamp(max=size)
    panels = max(_CHECKED_AT_ONCE // (in_features * PANEL), 1)
    parts = (
        weight.codes.split(panels),
        weight.scale.split(panels * PANEL),
        weight.blocks.split(panels),
    )
    if weight.is_two_level:
        for part in zip(*parts, strict=True):
            _check_two_level(PackedWeight(*part), in_features)
        return
    for codes, _, blocks in zip(*parts, strict=True):
        pairs, first = _pair_sums(codes), blocks[:, :, 0]
        if codes.dtype == torch.int8:
            _check_pair_sums(*(bound - 256 for bound in pairs.view(torch.int16).aminmax()))
        if shortfall := len(starts) * size // per_step - pairs.shape[1]:
            pairs = pad(pairs, (0, 0, 0, shortfall))
        halves = pairs.unflatten(1, (len(starts), -1)).sum(2, dtype=torch.int32)
        sums = (halves & 0xFFFF) + (halves >> 16)
        if is_four_bit:
            agrees = (sums - (first & 15) * counts) == first << 16 >> 20
        else:
            sums -= 128 * (counts + -counts % per_step)
            agrees = (sums - (first >> 16) * counts) == first << 16 >> 16
        if not agrees.all():
            raise GraphQuantError("its codes and blocks do not belong together")
    if is_four_bit or weight.blocks.shape[2] == 2:
        bits = weight.blocks[:, :, 0] & -65536 if is_four_bit else weight.blocks[:, :, 1]
        scale = (
            bits.transpose(1, 2).flatten(0, 1)[: len(weight.scale)].contiguous().view(torch.float32)
        )
        if not are_valid_scales(scale):
            raise GraphQuantError("a scale in blocks is not positive and finite")
