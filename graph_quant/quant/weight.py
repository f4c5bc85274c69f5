"""The one stored form of a weight, for both entry points and every file."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graph_quant import formats
from graph_quant._support.errors import GraphQuantError, require
from graph_quant.config import HALF, Scheme
from graph_quant.formats import unpack
from graph_quant.formats.base import (
    MAX_IN_FEATURES,
    PANEL,
    PackedWeight,
    WeightCodes,
    WeightFormat,
    ceil_div,
    check_scale,
    check_tensor,
    row_chunks,
)
from graph_quant.ops import ops
from graph_quant.ops.checks import FLOAT_DTYPES
from graph_quant.ops.stock_ops import kernel_of
from graph_quant.quant.rotation import rotate_weight, rotation_for

PARTS = ("codes", "scale", "blocks", "rotation", "input_scale", "input_zero_point")
# Rotating and scaling multiply a weight by 2**19 at most.
_LARGEST_ROTATED = 2.0**100


def reason_to_stay_float(weight: Tensor) -> str | None:
    if weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {weight.dtype}"
    if weight.layout != torch.strided or type(weight.detach()) is not Tensor:
        return "its weight is not a plain dense tensor"
    if weight.numel() == 0:
        return "its weight is empty"
    if weight.shape[-1] > MAX_IN_FEATURES:
        return f"its rows are longer than {MAX_IN_FEATURES}"
    return None


def check_weight(weight: Tensor, name: str, scheme: Scheme) -> None:
    if weight.device.type != "cpu":
        raise GraphQuantError(
            f"{name} is on the device '{weight.device}'; graph-quant runs on the CPU, "
            "so load the model there, or fill it from a file with graph_quant.load"
        )
    largest = torch.stack(torch.aminmax(weight.detach())).float().abs().max()
    if not largest.isfinite():
        raise GraphQuantError(
            f"{name} holds NaN or an infinity (as float32); repair the weight or skip its layer"
        )
    if scheme == HALF and not largest.half().isfinite():
        raise GraphQuantError(f"{name} is too large for float16; use dtype=torch.qint8")
    if scheme.rotation and largest > _LARGEST_ROTATED:
        raise GraphQuantError(
            f"{name} holds {largest:.3g}, which is too large to rotate; pass Config(rotate=False)"
        )


def quantize_weight(
    weight: Tensor, scheme: Scheme, rotation: Tensor | None = None, feedback: Tensor | None = None
) -> list[Tensor]:
    """Returns the parts of the scheme's format. No temporary is as large as the weight."""
    rows, width = weight.shape
    # Compensation goes column by column, so it takes all the rows at once.
    chunks = row_chunks(weight) if feedback is None else [weight.detach().float().contiguous()]
    parts: list[Tensor] = []
    done = 0
    for chunk in chunks:
        rotated = rotate_weight(chunk, rotation)
        pieces = scheme.format(width).quantize(rotated, scheme.grouping, feedback)
        for index, piece in enumerate(pieces):
            if done == 0:
                # A part has a row for each output channel, or else for each panel.
                length = rows if len(piece) == len(chunk) else ceil_div(rows, PANEL)
                parts.append(piece.new_empty(length, *piece.shape[1:]))
            start = done if len(parts[index]) == rows else done // PANEL
            parts[index][start : start + len(piece)] = piece
        done += len(chunk)
    return parts


@dataclass(frozen=True)
class Form:
    """The description of a quantized weight: everything but its values."""

    scheme: Scheme
    out_features: int
    in_features: int
    # The dtype of the float weight that it stands for.
    dtype: torch.dtype
    # Whether the source model holds it with its inputs first.
    transposed: bool = False
    # A convolution's kernel positions, if it has a row for each of them and each output channel.
    taps: int = 0
    # A mixture's number of experts, whose rows follow each other.
    experts: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    @property
    def size(self) -> int:
        return self.out_features * self.in_features

    @property
    def source_shape(self) -> tuple[int, ...]:
        """The float weight's shape, unless it is a convolution's."""
        rows = self.out_features // (self.experts or 1)
        matrix = (self.in_features, rows) if self.transposed else (rows, self.in_features)
        return (self.experts, *matrix) if self.experts else matrix

    def stands_for(self, shape: Sequence[int]) -> bool:
        """Whether a source's weight of that shape can have this form."""
        if math.prod(shape) != self.size:
            return False
        if self.taps:
            if len(shape) <= 2 or math.prod(shape[2:]) != self.taps:
                return False
            if self.transposed:
                return shape[0] % self.in_features == 0
            return shape[1] == self.in_features
        is_reshaped = len(shape) != 2 and not self.experts
        return is_reshaped or tuple(shape) == self.source_shape

    @property
    def format(self) -> WeightFormat:
        return self.scheme.format(self.in_features)

    @property
    def parts(self) -> tuple[str, ...]:
        """The names of the tensors that a weight of this form has."""
        if self.scheme.activations == "calibrated":
            return *self.format.parts, "input_scale", "input_zero_point"
        return (*self.format.parts, "rotation") if self.scheme.rotation else self.format.parts


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A form and the tensors that it names. docs/format.md describes them."""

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
        """Quantizes a checked (out_features, in_features) weight, with a scheme fitted to it."""
        form = Form(scheme, weight.shape[0], weight.shape[1], weight.dtype)
        if rotation is None:
            rotation = rotation_for(weight, scheme)
        parts = quantize_weight(weight, scheme, rotation, feedback)
        return cls(form, rotation=rotation, **dict(zip(form.format.parts, parts, strict=True)))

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
        """Returns those rows, or all of (out_features, in_features), in float32."""
        if self.scheme == HALF:
            return (self.codes if rows is None else self.codes[rows]).float()
        rows = torch.arange(self.form.out_features) if rows is None else rows
        values: Tensor = ops.embedding(
            rows, *self.packed, self.form.in_features, None, self.rotation
        )
        return values

    def as_source(self, shape: Sequence[int]) -> Tensor:
        """Returns the float32 values, laid out as the source's weight of that shape."""
        form = self.form
        values = self.dequantize()
        if form.taps:
            return kernel_of(values, [*shape[2:]], shape[0] // form.in_features, form.transposed)
        matrices = values.unflatten(0, (form.experts or 1, -1))
        return (matrices.mT if form.transposed else matrices).reshape(shape)

    def rows(self, start: int, stop: int) -> "QuantizedWeight":
        """Returns some output channels. Each is rounded on its own, so nothing is lost."""
        return join([self], slice(start, stop))

    def check(self) -> None:
        """Refuses parts that do not belong to the form or to each other."""
        scheme, shape = self.scheme, self.form.shape
        parts = [getattr(self, name) for name in self.form.format.parts]
        self.form.format.check(parts, shape, scheme.grouping)
        if scheme.rotation:
            blocks = (shape[1] // scheme.rotation, scheme.rotation)
            require(shape[1] % scheme.rotation == 0, "its scheme is damaged")
            check_scale("rotation", self.rotation.abs(), blocks)
        if self.input_scale is not None:
            calls = (self.input_scale.numel(),)
            check_scale("input_scale", self.input_scale, calls)
            check_tensor("input_zero_point", self.input_zero_point, torch.int32, calls)
            require(not (self.input_zero_point >> 8).any(), "input_zero_point is not a uint8 code")


def is_same_rotation(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b or (a is not None and b is not None and torch.equal(a, b))


def _stacked(parts: Sequence[Tensor | None], rows: slice) -> Tensor | None:
    tensors = [part for part in parts if part is not None]
    return torch.cat(tensors)[rows].clone() if tensors else None


def _joined_codes(rows: Sequence[WeightCodes], kept: slice) -> WeightCodes:
    """Joins unpacked weights, whose tensors all have a row for each output channel."""
    return WeightCodes._make(
        _stacked(parts, kept) if isinstance(parts[0], Tensor) else parts[0]
        for parts in zip(*rows, strict=True)
    )


def join(weights: Sequence[QuantizedWeight], kept: slice = slice(None)) -> QuantizedWeight:
    """Joins the output channels of weights with one scheme and rotation, and keeps a slice."""
    first = weights[0]
    counts = [one.form.out_features for one in weights]
    start, stop, _ = kept.indices(sum(counts))
    cut = first.with_form(out_features=stop - start)
    if first.blocks is not None and any(n % PANEL for n in (start, stop, *counts)):
        rows = [unpack(one.packed, first.form.in_features) for one in weights]
        packed = formats.format_of(first.packed).pack(_joined_codes(rows, kept))
        return dataclasses.replace(cut, **packed._asdict())
    # Packed tensors have a row for each panel.
    panels = kept if first.blocks is None else slice(start // PANEL, stop // PANEL)
    return dataclasses.replace(
        cut,
        codes=torch.cat([one.codes for one in weights])[panels].clone(),
        scale=_stacked([one.scale for one in weights], kept),
        blocks=_stacked([one.blocks for one in weights], panels),
    )
