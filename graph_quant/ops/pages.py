"""The pages in which the decoding loop keeps its KV cache.

A page holds 32 positions of every layer and head. Each head has, in this order:

    float32 key scales    (32)
    float32 value scales  (32)
    key codes             (size / 2, 32, 2)
    value codes           (16, size, 2)

The codes are int16, or int8 of rotated heads. `size` is the head's, padded to a multiple of 16.
Pages exist only in memory, but a saved program has each layer's offset, so their sizes must stay.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from graph_quant._support.errors import require
from graph_quant.formats.base import ceil_div
from graph_quant.ops.checks import check_float
from graph_quant.ops.spec import OpSpec
from graph_quant.ops.stock_ops import hadamard
from graph_quant_runtime.sequence import PAGE

LARGEST_HEAD = 512
_SCALE_BYTES = 2 * 4 * PAGE
# In int16, the limits are on a key's norm and on a value's largest code.
_LONGEST_KEY = 32000
_LARGEST_VALUE = 8000
_LARGEST_INT8_CODE = 127


def _rounded(x: Tensor, extent: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Returns the codes and the scales that take `extent` to `limit`."""
    codes = (x * (limit / extent)[..., None]).nan_to_num(0, 0, 0).round()
    return codes, extent / limit


@dataclass(frozen=True)
class PagedLayer:
    """The part of each page that holds one layer."""

    offset: int
    heads: int
    head_size: int
    is_int8: bool

    @property
    def _size(self) -> int:
        return 16 * ceil_div(self.head_size, 16)

    @property
    def _code_dtype(self) -> torch.dtype:
        return torch.int8 if self.is_int8 else torch.int16

    @property
    def _rotation_block(self) -> int:
        return min(self._size & -self._size, 128) if self.is_int8 else 1

    @property
    def end(self) -> int:
        code_bytes = 2 * PAGE * self._size * self._code_dtype.itemsize
        return self.offset + self.heads * (_SCALE_BYTES + code_bytes)

    def _views(self, pages: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the key scales, value scales, keys and values, with an axis for the heads."""
        heads = pages[..., self.offset : self.end].unflatten(-1, (self.heads, -1))
        key_scales, value_scales = heads[..., :_SCALE_BYTES].view(torch.float32).chunk(2, -1)
        keys, values = heads[..., _SCALE_BYTES:].view(self._code_dtype).chunk(2, -1)
        keys = keys.unflatten(-1, (-1, PAGE, 2)).transpose(-3, -2)
        values = values.unflatten(-1, (PAGE // 2, -1, 2)).transpose(-2, -1)
        return key_scales, value_scales, keys, values

    def store(self, page: Tensor, slot: int, key: Tensor, value: Tensor) -> None:
        """Writes one position's key and value, each (heads, head_size), into a page."""
        padded = (functional.pad(x.float(), (0, self._size - self.head_size)) for x in (key, value))
        key, value = (hadamard(x, self._rotation_block) for x in padded)
        if self.is_int8:
            key_extent = key.abs().amax(-1)
            key_limit = value_limit = _LARGEST_INT8_CODE
        else:
            key_extent = key.norm(dim=-1)
            key_limit, value_limit = _LONGEST_KEY, _LARGEST_VALUE
        key_scales, value_scales, keys, values = self._views(page)
        key_codes, key_scales[:, slot] = _rounded(key, key_extent, key_limit)
        value_codes, value_scales[:, slot] = _rounded(value, value.abs().amax(-1), value_limit)
        keys[:, slot] = key_codes.unflatten(-1, (-1, 2))
        values[:, slot // 2, slot % 2] = value_codes

    def read(self, pages: Sequence[Tensor], length: int) -> tuple[Tensor, Tensor]:
        """Returns the keys and the values, as (heads, length, head_size)."""
        own_part = PagedLayer(0, self.heads, self.head_size, self.is_int8)
        stacked = torch.stack([page[self.offset : self.end] for page in pages])
        key_scales, value_scales, keys, values = own_part._views(stacked)

        def decoded(codes: Tensor, scales: Tensor) -> Tensor:
            block = self._rotation_block
            x = (codes * (scales / block)[..., None]).transpose(0, 1).flatten(1, 2)[:, :length]
            return hadamard(x, block)[..., : self.head_size]

        return decoded(keys.flatten(-2), key_scales), decoded(values.flatten(2, 3), value_scales)


def paged_layers(keys: Sequence[Tensor], is_int8: bool) -> list[PagedLayer]:
    """Lays out a page for each layer's keys, whose last axes are (heads, length, head_size)."""
    layers: list[PagedLayer] = []
    for x in keys:
        offset = layers[-1].end if layers else 0
        layers.append(PagedLayer(offset, x.shape[-3], x.shape[-1], is_int8))
    return layers


class PackPages(OpSpec, op="pack_pages"):
    """Stores each layer's (heads, length, head_size) keys and values in pages."""

    keys: list[Tensor]
    values: list[Tensor]
    # Whether the codes are int8.
    narrow: bool

    def describe(self) -> Tensor:
        keys = self.keys
        require(len(keys) == len(self.values) > 0, "it needs keys and values for each layer")
        for key, value in zip(keys, self.values, strict=True):
            check_float(key.dtype, "keys")
            check_float(value.dtype, "values")
            require(
                key.dim() == 3 and key.shape == value.shape and key.shape[1] == keys[0].shape[1],
                "keys and values must have shape [heads, length, head_size], with one length for "
                "all layers",
            )
            require(
                key.shape[0] > 0 and 0 < key.shape[2] <= LARGEST_HEAD,
                f"pages take heads of 1 to {LARGEST_HEAD} values",
            )
        shape = ceil_div(keys[0].shape[1], PAGE), paged_layers(keys, self.narrow)[-1].end
        return keys[0].new_empty(shape, dtype=torch.uint8)

    def reference(self) -> Tensor:
        pages = self.describe().zero_()
        layers = paged_layers(self.keys, self.narrow)
        for layer, key, value in zip(layers, self.keys, self.values, strict=True):
            for position in range(key.shape[1]):
                page, slot = divmod(position, PAGE)
                layer.store(pages[page], slot, key[:, position], value[:, position])
        return pages
