"""The ops that choose qparams, quantize and dequantize. docs/numerics.md has the formulas."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from graph_quant._support.compat import torch_shapes
from graph_quant._support.errors import GraphQuantError, require
from graph_quant.formats.base import ceil_div
from graph_quant.ops.checks import check_float, check_qparams_dtypes, check_zero_points
from graph_quant.ops.spec import OpSpec, ops

ONE_SCALE = "its activations have one scale for all tokens"
CODE_LIMITS = {
    torch.uint8: (0, 255),
    torch.int8: (-128, 127),
    torch.int16: (-(2**15), 2**15 - 1),
    torch.uint16: (0, 2**16 - 1),
    torch.int32: (-(2**31), 2**31 - 1),
    torch.float8_e4m3fn: (-448, 448),
    torch.float8_e5m2: (-57344, 57344),
}
# The least value of each dtype whose reciprocal is finite in it.
_SCALE_FLOORS = {
    torch.float16: float.fromhex("0x1.01p-16"),
    torch.bfloat16: float.fromhex("0x1.08p-128"),
    torch.float32: float.fromhex("0x1.000008p-128"),
    torch.float64: float.fromhex("0x0.4000000000001p-1022"),
}
_WIDE_DTYPES = (torch.float64, torch.int32, torch.int64, torch.uint32, torch.uint64)


def _arithmetic_dtype(*dtypes: torch.dtype) -> torch.dtype:
    return torch.float64 if any(dtype in _WIDE_DTYPES for dtype in dtypes) else torch.float32


def _full_block(x: Tensor, block_size: Sequence[int]) -> list[int]:
    """Lines `block_size` up with the last axes. -1 is a whole axis, and [] the whole tensor."""
    require(
        len(block_size) <= x.dim(),
        f"block_size {list(block_size)} has more axes than the input's {x.dim()}",
    )
    require(
        all(size >= 1 or size == -1 for size in block_size),
        f"block_size entries must be positive or -1, not {list(block_size)}",
    )
    return [*[1 if block_size else -1] * (x.dim() - len(block_size)), *block_size]


def qparams_shape(x: Tensor, block_size: Sequence[int]) -> list[int]:
    sizes = zip(x.shape, _full_block(x, block_size), strict=True)
    return [1 if size == -1 else ceil_div(length, size) for length, size in sizes]


def _check_numeric(x: Tensor) -> None:
    require(
        not x.is_complex() and x.dtype != torch.bool,
        f"x must have a floating-point or integer dtype, not {x.dtype}",
    )


def _code_limits(dtype: torch.dtype) -> tuple[int, int]:
    require(dtype in CODE_LIMITS, f"codes cannot have dtype {dtype}")
    return CODE_LIMITS[dtype]


def check_code_range(quant_min: int, quant_max: int, limits: tuple[int, int]) -> None:
    require(
        limits[0] <= quant_min < quant_max <= limits[1],
        f"quant_min and quant_max must rise within {list(limits)}, "
        f"not be {quant_min} and {quant_max}",
    )


def _check_qparams(x: Tensor, scale: Tensor, zero_point: Tensor, block_size: Sequence[int]) -> None:
    check_qparams_dtypes(scale, zero_point)
    shape = qparams_shape(x, block_size)
    fits = list(scale.shape) == shape or math.prod(shape) == scale.numel() == 1
    if zero_point.shape != scale.shape or not fits:
        raise GraphQuantError(
            f"scale {list(scale.shape)} and zero_point {list(zero_point.shape)} must have shape "
            f"{shape}, one entry to a block"
        )


def _block_ranges(x: Tensor, block_size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Returns each block's least and greatest value, widened to include zero."""
    if x.numel() == 0:
        zeros = x.new_zeros(qparams_shape(x, block_size))
        return zeros, zeros
    low, high = x.clamp(max=0), x.clamp(min=0)
    for axis, size in enumerate(_full_block(x, block_size)):
        size = x.shape[axis] if size == -1 else min(size, x.shape[axis])
        if size > 1:
            padding = [0, 0] * (x.dim() - 1 - axis) + [0, -x.shape[axis] % size]
            low = pad(low, padding).unflatten(axis, (-1, size)).amin(axis + 1)
            high = pad(high, padding).unflatten(axis, (-1, size)).amax(axis + 1)
    return low, high


def _per_value(per_block: Tensor, x: Tensor, block_size: Sequence[int]) -> Tensor:
    per_block = per_block.reshape(qparams_shape(x, block_size))
    for axis, size in enumerate(_full_block(x, block_size)):
        if size > 1 and per_block.shape[axis] > 1:
            per_block = per_block.repeat_interleave(size, axis).narrow(axis, 0, x.shape[axis])
    return per_block


def _cast_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts a scale. In 16 bits it rounds up, so that the codes still cover the range."""
    cast = scale.to(dtype)
    if dtype.itemsize == 2:
        cast = torch.where(cast < scale, cast.nextafter(cast.new_tensor(math.inf)), cast)
    return cast


class _BlockwiseOp(OpSpec):
    """An op with one scale and zero point for each block of `x`."""

    x: Tensor
    block_size: Sequence[int]
    quant_min: int
    quant_max: int

    def why_rows_mix(self) -> str | None:
        return None if len(self.block_size) == 1 else ONE_SCALE


class ChooseQparams(_BlockwiseOp, op="choose_qparams"):
    """Gives each block of `x` the scale and zero point that cover its range."""

    row_arguments = ("x",)

    symmetric: bool
    eps: float
    scale_dtype: torch.dtype | None

    def describe(self) -> tuple[Tensor, Tensor]:
        x = self.x
        _check_numeric(x)
        check_code_range(self.quant_min, self.quant_max, CODE_LIMITS[torch.int32])
        check_float(self.scale_dtype, "scale_dtype")
        require(0 <= self.eps < math.inf, f"eps must be finite and not negative, not {self.eps}")
        shape = qparams_shape(x, self.block_size)
        scale = x.new_empty(shape, dtype=self.scale_dtype or torch.float32)
        return scale, x.new_empty(shape, dtype=torch.int32)

    def reference(self) -> tuple[Tensor, Tensor]:
        quant_min = self.quant_min
        dtype = self.scale_dtype or torch.float32
        arithmetic = _arithmetic_dtype(self.x.dtype)
        low, high = (x.double() for x in _block_ranges(self.x.to(arithmetic), self.block_size))
        half_span = torch.maximum(-low, high) if self.symmetric else high / 2 - low / 2
        # Zero for a finite range and NaN otherwise. Dividing by a tensor is a true division.
        poison = (low - low) + (high - high)
        exact = half_span / (poison + (self.quant_max - quant_min) / 2)
        exact = exact.clamp(min=max(_SCALE_FLOORS[dtype], _SCALE_FLOORS[arithmetic], self.eps))
        require(
            not (exact > min(torch.finfo(dtype).max, torch.finfo(arithmetic).max)).any(),
            f"the range (or eps) is too wide for scale_dtype {dtype}; "
            "use a wider scale_dtype, with float64 input if float32 is too narrow",
        )
        scale = _cast_scale(exact, dtype)
        if self.symmetric:
            zero_point = torch.full_like(low, (quant_min + self.quant_max + 1) // 2)
        else:
            zero_point = quant_min - (low / scale).round().nan_to_num(0)
        return scale.contiguous(), zero_point.clamp(quant_min, self.quant_max).int().contiguous()


class ChooseQparamsPerTensor(OpSpec, op="choose_qparams_per_tensor"):
    """Gives torch's own dynamic scale and zero point for a whole tensor, as Python numbers."""

    x: Tensor
    reduce_range: bool

    def describe(self) -> None:
        _check_numeric(self.x)
        # Any stand-in for these Python numbers would be baked into a traced graph.
        if self.x.is_meta or torch_shapes.fake_mode_of(self.x):
            raise torch_shapes.depends_on_data(self.overload)

    def reference(self) -> tuple[float, int]:
        low, high = (bound.reshape(()) for bound in _block_ranges(self.x.float(), []))
        require(
            bool(low.isfinite() and high.isfinite()),
            "x holds NaN or an infinity (as float32), so it has no finite range",
        )
        # The tensors are float32 and the numbers doubles: each step rounds where torch's does.
        top = 127 if self.reduce_range else 255
        floor = low.new_tensor(6.1e-5)
        scale = (high.item() - low.item()) / top
        if low.new_tensor(scale).item() < _SCALE_FLOORS[torch.float32]:
            scale = 0.1
        if scale < floor.item():
            if low == 0:
                high = floor * top
            elif high == 0:
                low = -floor * top
            else:
                stretch = floor / low.new_tensor(scale)
                low, high = low * stretch, high * stretch
            scale = floor.item()
        below, above = -low.item() / scale, high.item() / scale
        zero_point = below if -below < top - above else top - above
        return scale, round(min(max(zero_point, 0), top))


class Quantize(_BlockwiseOp, op="quantize"):
    """Rounds `x` to codes."""

    row_arguments = ("x", "scale", "zero_point")

    scale: Tensor
    zero_point: Tensor
    dtype: torch.dtype | None

    def describe(self) -> Tensor:
        x = self.x
        _check_numeric(x)
        check_code_range(self.quant_min, self.quant_max, _code_limits(self.dtype or torch.uint8))
        _check_qparams(x, self.scale, self.zero_point, self.block_size)
        return x.new_empty(x.shape, dtype=self.dtype or torch.uint8)

    def reference(self) -> Tensor:
        x = self.x
        check_zero_points(self.zero_point, self.quant_min, self.quant_max)
        dtype = self.dtype or torch.uint8
        arithmetic = _arithmetic_dtype(x.dtype, self.scale.dtype)
        reciprocal = _per_value(self.scale.to(arithmetic).reciprocal(), x, self.block_size)
        steps = x.to(arithmetic) * reciprocal
        if not dtype.is_floating_point:
            steps = steps.round().nan_to_num(-math.inf)
        codes = steps.double() + _per_value(self.zero_point.double(), x, self.block_size)
        return codes.clamp(self.quant_min, self.quant_max).to(dtype).contiguous()


class Dequantize(OpSpec, op="dequantize"):
    """Computes (codes - zero_point) * scale."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor
    block_size: Sequence[int]
    dtype: torch.dtype | None

    def describe(self) -> Tensor:
        codes = self.codes
        _code_limits(codes.dtype)
        check_float(self.dtype, "dtype")
        _check_qparams(codes, self.scale, self.zero_point, self.block_size)
        return codes.new_empty(codes.shape, dtype=self.dtype or torch.float32)

    def reference(self) -> Tensor:
        codes = self.codes
        check_zero_points(self.zero_point, *_code_limits(codes.dtype))
        dtype = self.dtype or torch.float32
        arithmetic = _arithmetic_dtype(codes.dtype, self.scale.dtype, dtype)
        zero_point = _per_value(self.zero_point.to(arithmetic), codes, self.block_size)
        scale = _per_value(self.scale.to(arithmetic), codes, self.block_size)
        values = (codes.to(arithmetic) - zero_point) * scale
        limit = torch.finfo(dtype).max
        return values.clamp(-limit, limit).to(dtype).contiguous()


def activation_block(group_size: int) -> list[int]:
    """Returns the `block_size` for a linear op's `group_size`: -1 is a token, 0 the tensor."""
    return [group_size] if group_size else []


def quantize_activation(x: Tensor, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    block_size = activation_block(group_size)
    scale, zero_point = ops.choose_qparams(x.float(), block_size)
    return ops.quantize(x.float(), scale, zero_point, block_size), scale, zero_point


def describe_quantized_activation(x: Tensor, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    shape = qparams_shape(x, activation_block(group_size))
    scale = x.new_empty(shape, dtype=torch.float32)
    return x.new_empty(x.shape, dtype=torch.uint8), scale, x.new_empty(shape, dtype=torch.int32)
