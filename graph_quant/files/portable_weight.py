"""A weight of a portable file, which is prepared as it loads, for the CPU that runs it.

All of this compiles as TorchScript, with stock ops alone. The screening knows this module by its
name, which is in saved files.
"""

import enum
from typing import NamedTuple

import torch
from torch import Tensor, nn

from graph_quant._support.compat import torch_script
from graph_quant._support.quiet import quietly
from graph_quant.formats import unpack
from graph_quant.formats.base import PackedWeight, split_blocks
from graph_quant.ops import stock_ops

# Rotating a row costs what integers save on 256 outputs, and narrow inputs are no quicker either.
_LEAST_OUTPUTS = 257
_LEAST_INPUTS = 256
# A longer sum could overflow.
_MOST_INPUTS = 32768


class PortableWeight(NamedTuple):
    """A weight in plain tensors. The first four fields are the arguments of `stock_ops.decode`."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor | None
    width: int
    # Only where each row is this times pair-safe int8 codes.
    channel_scale: Tensor | None = None


def portable_weight(
    codes: Tensor, scale: Tensor, blocks: Tensor | None, width: int
) -> PortableWeight:
    """Unpacks a stored weight. `blocks` is None for a plain embedding table."""
    if blocks is None:
        return PortableWeight(codes[:, None], scale[:, None, None], None, width)
    weight = unpack(PackedWeight(codes, scale, blocks), width)
    zero_point = None if weight.zero_point is None else weight.zero_point.to(torch.int8)[..., None]
    per_block = weight.block_scale if weight.multiplier is None else weight.multiplier
    if per_block is None:
        rows, row_scale = weight.codes.contiguous()[:, None], scale[:, None, None]
        if zero_point is None:
            return PortableWeight(rows, row_scale, None, width, scale)
        return PortableWeight(rows, row_scale, zero_point[:, :1].contiguous(), width)
    rows = split_blocks(weight.codes, weight.block_size).contiguous()
    block_scale = (per_block * scale[:, None])[..., None].contiguous()
    is_two_level = weight.multiplier is not None
    if weight.bits == 4:
        low, high = rows.view(torch.uint8).chunk(2, -1)
        rows = low | high << 4
        block_scale = block_scale if is_two_level else block_scale.bfloat16()
    zero_point = None if zero_point is None else zero_point.contiguous()
    return PortableWeight(rows, block_scale, zero_point, width, scale if is_two_level else None)


class Use(enum.IntEnum):
    """What a model does with a weight. A weight prepared for one use serves the earlier ones."""

    LOOKUPS = 0
    LINEARS = 1
    FLOATS = 2


State = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, int, bool, bool]


def _optional(x: Tensor) -> Tensor | None:
    """Returns None for an empty tensor, which stands for it so that weights share one class."""
    return None if x.numel() == 0 else x


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else torch.ops.aten._version(x)


def _has_integer_product() -> bool:
    """Whether oneDNN's int8 product is fast on this CPU, and exact for pair-safe codes."""
    return torch.backends.cpu.get_cpu_capability() in ["AVX2", "AVX512"]


class PreparedWeight(nn.Module):
    """A weight that is prepared as int8 or floats when it loads. Only its scripted form is used.

    `channel_scale` is empty unless int8 products suit the weight.
    """

    codes: Tensor
    scale: Tensor
    zero_point: Tensor
    rotation: Tensor
    channel_scale: Tensor

    def __init__(
        self, weight: PortableWeight, rotation: Tensor | None, is_multiplied: bool
    ) -> None:
        super().__init__()
        stored = weight._asdict() | {"rotation": rotation}
        del stored["width"]
        self.width, self.is_multiplied = weight.width, is_multiplied
        for name, tensor in stored.items():
            self.register_buffer(name, torch.empty(0, device="cpu") if tensor is None else tensor)
        self._prepare()

    @torch.jit.export
    def __getstate__(self) -> State:
        return (
            self.codes,
            self.scale,
            self.zero_point,
            self.rotation,
            self.channel_scale,
            self.width,
            self.is_multiplied,
            self.training,
        )

    @torch.jit.export
    def __setstate__(self, state: State) -> None:
        self.codes, self.scale, self.zero_point, self.rotation, self.channel_scale = state[:5]
        self.width, self.is_multiplied, self.training = state[5:]
        self._prepare()

    def _prepare(self) -> None:
        nothing = self.scale.new_empty([0])
        self.floats, self.integers, self.offset, self.zeros = nothing, nothing, nothing, nothing
        block = self.rotation.size(1) if self.rotation.numel() > 0 else 1
        self.hadamard = stock_ops.hadamard_factors(block)
        self.prepared_version, self.prepared_scale = _version(self.codes), self.scale[:, 0].clone()
        if self.channel_scale.numel() > 0 and _has_integer_product():
            self._prepare_integers()
        elif self.is_multiplied:
            self.floats = self._decoded()

    def _prepare_integers(self) -> None:
        codes = self.codes.flatten(1)
        if codes.dtype != torch.int8:
            codes = (self._rotated_rows() / self.channel_scale[:, None]).round_().to(torch.int8)
        # It is laid out for a short input, which suits a long one too.
        self.integers = torch.ops.onednn.qlinear_prepack(codes, [16, self.width])
        self.zeros = torch.zeros_like(self.channel_scale, dtype=torch.int64)
        # Given the input's zero point, oneDNN would add these sums up at each call.
        self.offset = -128 * codes.sum(1, dtype=torch.int32) * self.channel_scale

    def _is_current(self) -> bool:
        """Whether the weight is as it was prepared. The scales show a write with no version."""
        is_unwritten = _version(self.codes) == self.prepared_version
        return is_unwritten and torch.equal(self.scale[:, 0], self.prepared_scale)

    def _rotated_rows(self) -> Tensor:
        return stock_ops.decode(self.codes, self.scale, _optional(self.zero_point), self.width)

    def _decoded(self) -> Tensor:
        return stock_ops.unrotate_weight(
            self._rotated_rows(), _optional(self.rotation), self.hadamard
        )

    @torch.jit.export
    def lookup(self, indices: Tensor) -> Tensor:
        zero_point = _optional(self.zero_point)
        rows = stock_ops.lookup(indices, self.codes, self.scale, zero_point, self.width)
        return stock_ops.unrotate_weight(rows, _optional(self.rotation), self.hadamard)

    @torch.jit.export
    def dense(self) -> Tensor:
        """Returns the weight in float32, for inputs that are not rotated."""
        return self.floats if self.floats.numel() > 0 and self._is_current() else self._decoded()

    def _takes_integers(self, x: Tensor) -> bool:
        wants_gradient = x.requires_grad and torch.is_grad_enabled()
        is_usual = x.is_floating_point() and x.numel() > 0 and x.size(-1) == self.width
        return self.offset.numel() > 0 and is_usual and not wants_gradient

    @torch.jit.export
    def quantized(self, x: Tensor) -> tuple[Tensor, Tensor] | None:
        """Returns the codes and scales of `x`, for every weight that has this one's rotation."""
        return self._quantize(x) if self._takes_integers(x) else None

    def _quantize(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rows = stock_ops.rotate(x.reshape(-1, self.width), self.rotation, self.hadamard).float()
        # Symmetric, since the product takes one zero point for all rows. It carries a NaN.
        row_scale = rows.abs().amax(1, True).mul_(1 / 127).clamp_min_(1e-37)
        # The cast drops the fraction, so the half rounds.
        return rows.div_(row_scale).add_(128.5).to(torch.uint8), row_scale

    def _integer_product(
        self, x: Tensor, bias: Tensor | None, quantized: tuple[Tensor, Tensor] | None
    ) -> Tensor:
        codes, row_scale = self._quantize(x) if quantized is None else quantized
        y: Tensor = torch.ops.onednn.qlinear_pointwise(
            codes,
            x_scale=1.0,
            x_zero_point=0,
            qw=self.integers,
            w_scale=self.channel_scale,
            w_zero_point=self.zeros,
            bias=self.offset,
            output_scale=1.0,
            output_zero_point=0,
            output_dtype=torch.float32,
            post_op_name="none",
            post_op_args=[],
            post_op_algorithm="",
        )
        y.mul_(row_scale)
        if bias is not None:
            y.add_(bias)
        return y.view(list(x.shape[:-1]) + [-1]).to(x.dtype)  # noqa: RUF005

    @torch.jit.export
    def linear(
        self, x: Tensor, bias: Tensor | None, quantized: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        if self._takes_integers(x) and self._is_current():
            return self._integer_product(x, bias, quantized)
        return stock_ops.linear(x, self.dense(), bias)


def _gains_from_integers(weight: PortableWeight, rotation: Tensor | None) -> bool:
    """Whether the weight is large, and rotated so that one range serves a row of its input."""
    is_large = len(weight.codes) >= _LEAST_OUTPUTS and _LEAST_INPUTS <= weight.width <= _MOST_INPUTS
    return is_large and rotation is not None and rotation.shape[1] > 1


def prepared_weight(
    weight: PortableWeight, rotation: Tensor | None, use: Use
) -> torch.jit.ScriptModule:
    if use is not Use.LINEARS or not _gains_from_integers(weight, rotation):
        weight = weight._replace(channel_scale=None)
    module = PreparedWeight(weight, rotation, is_multiplied=use is not Use.LOOKUPS)
    with quietly():
        return torch_script.jit_script(module.eval())
