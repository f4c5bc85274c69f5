"""The one stored form of a weight, for both entry points and every file."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError
from graph_quant.config import HALF, TABLE, Scheme
from graph_quant.ops import ops
from graph_quant.ops.checks import require
from graph_quant.ops.layout import (
    PANEL,
    PackedWeight,
    WeightCodes,
    are_valid_scales,
    ceil_div,
    check_packed,
    pack,
    unpack,
)
from graph_quant.ops.stock_ops import kernel_of
from graph_quant.quant import rounding
from graph_quant.quant.rotation import rotation_for

PARTS = ("codes", "scale", "blocks", "rotation", "input_scale", "input_zero_point")


@dataclass(frozen=True)
class Form:
    """All that describes a quantized weight but its values."""

    scheme: Scheme
    out_features: int
    in_features: int
    # Of the float weight that it stands for.
    dtype: torch.dtype
    # Whether the source model holds it with its inputs first.
    transposed: bool = False
    # Of a convolution, which has a row for each tap and output channel.
    taps: int = 0
    # Of a mixture, which has the rows of that many experts in turn.
    experts: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    @property
    def size(self) -> int:
        return self.out_features * self.in_features

    @property
    def source_shape(self) -> tuple[int, ...]:
        """Of any weight but a convolution's."""
        rows = self.out_features // (self.experts or 1)
        matrix = (self.in_features, rows) if self.transposed else (rows, self.in_features)
        return (self.experts, *matrix) if self.experts else matrix

    def stands_for(self, shape: Sequence[int]) -> bool:
        """Whether a source's weight of that shape can have this form."""
        if math.prod(shape) != self.size:
            return False
        if self.taps:
            has_inputs = len(shape) > 2 and (
                shape[0] % self.in_features == 0
                if self.transposed
                else shape[1] == self.in_features
            )
            return has_inputs and math.prod(shape[2:]) == self.taps
        is_reshaped = len(shape) != 2 and not self.experts
        return is_reshaped or tuple(shape) == self.source_shape

    @property
    def parts(self) -> tuple[str, ...]:
        if self.scheme.activations == "calibrated":
            return *PARTS[:3], *PARTS[4:]
        return PARTS[: {HALF: 1, TABLE: 2}.get(self.scheme, 4 if self.scheme.rotation else 3)]


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """Has the parts that its form names. docs/format.md describes them."""

    form: Form
    codes: Tensor
    scale: Any = None
    blocks: Any = None
    rotation: Any = None
    # One entry for each call of a calibrated layer.
    input_scale: Any = None
    input_zero_point: Any = None

    @classmethod
    def of(
        cls,
        weight: Tensor,
        scheme: Scheme,
        rotation: Tensor | None = None,
        feedback: Tensor | None = None,
    ) -> "QuantizedWeight":
        """From a checked (out_features, in_features) weight, and a scheme that is fitted to it."""
        form = Form(scheme, weight.shape[0], weight.shape[1], weight.dtype)
        if scheme == HALF:
            dense = torch.contiguous_format
            return cls(form, weight.detach().to(torch.float16, copy=True, memory_format=dense))
        if scheme == TABLE:
            return cls(form, *rounding.quantize_table(weight))
        rotation = rotation_for(weight, scheme) if rotation is None else rotation
        packed = rounding.quantize_weight(weight, scheme, rotation, feedback)
        return cls(form, *packed, rotation)

    @property
    def scheme(self) -> Scheme:
        return self.form.scheme

    @property
    def packed(self) -> PackedWeight:
        return PackedWeight(self.codes, self.scale, self.blocks)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (*self.packed, self.rotation) if part is not None)

    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name in PARTS if (x := getattr(self, name)) is not None}

    def map(self, change: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        return QuantizedWeight(self.form, **{k: change(x) for k, x in self.tensors().items()})

    def clone(self) -> "QuantizedWeight":
        return self.map(lambda x: x.clone(memory_format=torch.contiguous_format))

    def with_form(self, **changes: Any) -> "QuantizedWeight":
        return dataclasses.replace(self, form=dataclasses.replace(self.form, **changes))

    def equals(self, other: "QuantizedWeight") -> bool:
        pairs = zip(self.tensors().values(), other.tensors().values(), strict=False)
        return self.form == other.form and all(a is b or torch.equal(a, b) for a, b in pairs)

    def dequantize(self, rows: Tensor | None = None) -> Tensor:
        """Those rows, or all of (out_features, in_features), in float32."""
        if self.scheme == HALF:
            return (self.codes if rows is None else self.codes[rows]).float()
        rows = torch.arange(self.form.out_features) if rows is None else rows
        values: Tensor = ops.embedding(
            rows, *self.packed, self.form.in_features, None, self.rotation
        )
        return values

    def as_source(self, shape: Sequence[int]) -> Tensor:
        """Dequantized, and laid out as the source's weight of that shape."""
        values, form = self.dequantize(), self.form
        if form.taps:
            return kernel_of(values, [*shape[2:]], shape[0] // form.in_features, form.transposed)
        matrices = values.unflatten(0, (form.experts or 1, -1))
        return (matrices.mT if form.transposed else matrices).reshape(shape)

    def rows(self, start: int, stop: int) -> "QuantizedWeight":
        """Output channels are rounded apart, so they can be cut and joined with no loss."""
        return join([self], slice(start, stop))

    def check(self) -> None:
        """Refuses parts that do not belong to the form or to each other."""
        scheme, shape = self.scheme, self.form.shape
        if scheme in (HALF, TABLE):
            _check_part("codes", self.codes, torch.int8 if scheme == TABLE else torch.half, shape)
        if scheme == HALF:
            return require(bool(self.codes.isfinite().all()), "it holds NaN or an infinity")
        _check_scale("scale", self.scale, shape[:1])
        if scheme != TABLE:
            check_packed(self.packed, shape[1])
            is_two_level = scheme.is_two_level(shape[1])
            dtype = torch.int8 if scheme.weights == "int8" or is_two_level else torch.uint8
            words = 2 if scheme.bits == 8 and scheme.weight_group else 1
            require(
                (self.codes.dtype, self.codes.dim() == 3, self.blocks.shape[2])
                == (dtype, scheme.bits == 4, words)
                and (is_two_level or self.blocks.shape[1] == ceil_div(shape[1], scheme.block_size)),
                f"its tensors are not those of its scheme, {scheme}",
            )
        if scheme.rotation:
            blocks = (shape[1] // scheme.rotation, scheme.rotation)
            require(shape[1] % scheme.rotation == 0, "its scheme is damaged")
            _check_scale("rotation", self.rotation.abs(), blocks)
        if self.input_scale is not None:
            calls = (self.input_scale.numel(),)
            _check_scale("input_scale", self.input_scale, calls)
            _check_part("input_zero_point", self.input_zero_point, torch.int32, calls)
            require(not (self.input_zero_point >> 8).any(), "input_zero_point is not a uint8 code")


def _check_part(name: str, part: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if (part.dtype, part.shape) != (dtype, shape):
        raise GraphQuantError(
            f"{name} must be {dtype} of shape {list(shape)}, "
            f"not {part.dtype} of shape {list(part.shape)}"
        )


def _check_scale(name: str, scale: Tensor, shape: tuple[int, ...]) -> None:
    _check_part(name, scale, torch.float32, shape)
    require(are_valid_scales(scale), f"{name} is not positive and finite")


def is_same_rotation(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b or (a is not None and b is not None and torch.equal(a, b))


def _stacked(parts: Sequence[Tensor | None], rows: slice) -> Tensor | None:
    tensors = [part for part in parts if part is not None]
    return torch.cat(tensors)[rows].clone() if tensors else None


def _joined_codes(rows: Sequence[WeightCodes], kept: slice) -> WeightCodes:
    """Each of their tensors has a row for each output channel."""
    return WeightCodes._make(
        _stacked(parts, kept) if isinstance(parts[0], Tensor) else parts[0]
        for parts in zip(*rows, strict=True)
    )


def join(weights: Sequence[QuantizedWeight], kept: slice = slice(None)) -> QuantizedWeight:
    """The `kept` ones of all the output channels of weights with one scheme and rotation."""
    first, counts = weights[0], [one.form.out_features for one in weights]
    start, stop, _ = kept.indices(sum(counts))
    cut = first.with_form(out_features=stop - start)
    if first.blocks is not None and any(n % PANEL for n in (start, stop, *counts)):
        rows = [unpack(one.packed, first.form.in_features) for one in weights]
        return dataclasses.replace(cut, **pack(_joined_codes(rows, kept))._asdict())
    # Packed tensors have a row for each panel.
    panels = kept if first.blocks is None else slice(start // PANEL, stop // PANEL)
    return dataclasses.replace(
        cut,
        codes=torch.cat([one.codes for one in weights])[panels].clone(),
        scale=_stacked([one.scale for one in weights], kept),
        blocks=_stacked([one.blocks for one in weights], panels),
    )
