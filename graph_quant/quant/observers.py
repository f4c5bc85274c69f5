"""Observers: modules that pass their input through and record its range, with PyTorch's names."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from graph_quant._support.errors import GraphQuantError
from graph_quant.quant.qparams import code_range


class MinMaxObserver(nn.Module):
    """An observer that keeps the lowest and highest value seen.

    Give `num_channels` for one range to each channel along `ch_axis`: the buffers' shape is
    fixed from the start.
    """

    min_val: Tensor
    max_val: Tensor

    def __init__(
        self,
        dtype: torch.dtype = torch.uint8,
        *,
        symmetric: bool = False,
        reduce_range: bool = False,
        quant_min: int | None = None,
        quant_max: int | None = None,
        eps: float | None = None,
        num_channels: int | None = None,
        ch_axis: int | None = None,
    ) -> None:
        super().__init__()
        is_per_channel = num_channels is not None or ch_axis is not None
        if is_per_channel and (num_channels is None or num_channels <= 0):
            raise GraphQuantError("a per-channel observer needs a positive num_channels")
        limits = code_range(dtype, quant_min, quant_max, reduce_range=reduce_range)
        self.quant_min, self.quant_max = limits
        self.symmetric = symmetric or dtype.is_floating_point
        self.eps = float(eps or 0)
        self.ch_axis = ch_axis or 0
        shape = () if num_channels is None else (num_channels,)
        self.register_buffer("min_val", torch.full(shape, math.inf, dtype=torch.float32))
        self.register_buffer("max_val", torch.full(shape, -math.inf, dtype=torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        if x.numel() == 0:
            return x
        values = x.detach().to(self.min_val.dtype)
        if self.min_val.dim() == 0:
            low, high = torch.aminmax(values)
        else:
            channels = self.min_val.size(0)
            if x.size(self.ch_axis) != channels:
                raise GraphQuantError(
                    f"the observer has {channels} channels, but axis {self.ch_axis} of the "
                    f"input has {x.size(self.ch_axis)}"
                )
            low, high = torch.aminmax(values.movedim(self.ch_axis, 0).reshape(channels, -1), dim=1)
        self._update(low, high)
        return x

    def _update(self, low: Tensor, high: Tensor) -> None:
        self.min_val.copy_(torch.minimum(self.min_val, low))
        self.max_val.copy_(torch.maximum(self.max_val, high))

    def _is_fresh(self) -> bool:
        return bool((self.min_val > self.max_val).all())

    def _qparams(self, bounds: Tensor) -> tuple[Tensor, Tensor]:
        scale, zero_point = torch.ops.graph_quant.choose_qparams(
            bounds, [-1], self.quant_min, self.quant_max, self.symmetric, self.eps
        )
        return scale.flatten(), zero_point.flatten()

    @torch.jit.export
    def calculate_qparams(self) -> tuple[Tensor, Tensor]:
        """Returns (scale, zero_point), as vectors with one entry to a channel."""
        if self._is_fresh():
            warnings.warn("the observer has seen no data: scale 1, zero point 0", stacklevel=2)
            count = self.min_val.numel()
            return torch.ones(count, dtype=torch.float32), torch.zeros(count, dtype=torch.int32)
        return self._qparams(torch.stack([self.min_val, self.max_val], -1))

    @torch.jit.export
    def reset_min_max_vals(self) -> None:
        self.min_val.fill_(math.inf)
        self.max_val.fill_(-math.inf)


class MovingAverageMinMaxObserver(MinMaxObserver):
    """An observer that moves its range `averaging_constant` of the way to each later batch's."""

    def __init__(self, averaging_constant: float = 0.01, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not 0 < averaging_constant <= 1:
            raise GraphQuantError(f"averaging_constant must be in (0, 1], not {averaging_constant}")
        self.averaging_constant = float(averaging_constant)

    def _update(self, low: Tensor, high: Tensor) -> None:
        if not self._is_fresh():
            # In double, where the difference of two huge floats is finite.
            low = self.min_val.double().lerp(low.double(), self.averaging_constant)
            high = self.max_val.double().lerp(high.double(), self.averaging_constant)
        self.min_val.copy_(low)
        self.max_val.copy_(high)


class MinMaxDynamicQuantObserver(MinMaxObserver):
    """An observer of the extremes that gives the qparams of `choose_qparams_per_tensor`."""

    def __init__(self, *, reduce_range: bool = False) -> None:
        super().__init__(reduce_range=reduce_range)
        self.reduce_range = reduce_range

    def _qparams(self, bounds: Tensor) -> tuple[Tensor, Tensor]:
        scale, zero_point = torch.ops.graph_quant.choose_qparams_per_tensor(
            bounds, self.reduce_range
        )
        scales = torch.full([1], scale, dtype=torch.float64)
        return scales, torch.full([1], zero_point, dtype=torch.int32)
