"""Quantized convolution layers. All of them compile as TorchScript."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from graph_quant._support.calls import Args, Function, Kwargs
from graph_quant._support.compat import torch_modules, torch_ops
from graph_quant.eager.layers import QuantizedLayer
from graph_quant.eager.lazy_weight import ReadOnly, is_traced
from graph_quant.eager.matrices import Geometry
from graph_quant.ops import ops, stock_ops
from graph_quant.ops.geometry import Window
from graph_quant.program.program import Program, Slot, Step
from graph_quant.program.text import to_text
from graph_quant.quant.weight import Form

# The number of spatial axes of each.
_RANKS = {torch.conv1d: 1, torch.conv2d: 2, torch.conv3d: 3}
# A program for the `run` op, which makes its one input contiguous.
_STEP = Step("contiguous", (Slot(0),), results=(Slot(1),))
_CONTIGUOUS = to_text(Program({Slot(0): "x"}, {}, (_STEP,), [Slot(1)]))
_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


def _as_convolution(layer: nn.Module) -> "QuantizedConvolution":
    """Types a float convolution as a quantized one, which has the same attributes."""
    return cast("QuantizedConvolution", layer)


def _window_of(module: nn.Module) -> Window:
    layer = _as_convolution(module)
    # In other modes the input is padded before the convolution.
    padding = layer.padding if layer.padding_mode == "zeros" else 0
    settings = vars(layer) | {"padding": padding}
    return Window.of(layer.kernel_size, settings, transposed=layer.transposed)


def _has_edited_padding(layer: "QuantizedConvolution") -> bool:
    """Whether a layer with a padding mode other than zeros pads by other sizes than `padding`."""
    used = torch_modules.mode_padding(layer)
    if layer.padding_mode == "zeros" or used is None:
        return False
    declared = Window.of(layer.kernel_size, vars(layer), transposed=False).padding
    by_axis = [declared[first : first + 2] for first in range(0, len(declared), 2)]
    return used != [size for pair in reversed(by_axis) for size in pair]


def _has_channels_last(x: Tensor) -> bool:
    """Whether torch would give a convolution of this tensor the channels-last layout."""
    if x.dim() != 4 or x.is_contiguous():
        return False
    return 0 < x.stride(1) <= x.stride(3) <= x.stride(2) <= x.stride(0)


class LazyKernel(ReadOnly):
    """A convolution's `.weight`. Convolutions with it run in int8; other uses dequantize it."""

    layer: "QuantizedConvolution"
    _is_param = True

    def __new__(cls, layer: "QuantizedConvolution") -> "LazyKernel":
        self = torch_ops.make_storageless(cls, layer.weight_shape, layer.matrix.like.dtype)
        self.layer = layer
        return self

    def dense(self) -> Tensor:
        return self.layer.dequantized()

    @classmethod
    def __torch_function__(
        cls, func: Function, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        given = dict(zip(_ARGUMENTS, args, strict=False)) | (kwargs or {})
        if func in _RANKS and isinstance(given["weight"], LazyKernel):
            layer = given["weight"].layer
            if len(layer.kernel_size) == _RANKS[func] and not layer.transposed:
                window = Window.of(layer.kernel_size, given, transposed=False)
                if window.groups == layer.groups:
                    geometry = cast(Geometry, tuple(window))
                    return layer.convolved(given["input"], given.get("bias"), geometry)
        return super().__torch_function__(func, types, args, kwargs)


class QuantizedConvolution(QuantizedLayer):
    if TYPE_CHECKING:
        # TorchScript would read annotations, and some of these are its constants.
        bias: Tensor | None
        groups: int
        transposed: bool
        kernel_size: tuple[int, ...]
        stride: tuple[int, ...]
        # A string only where it is not transposed, which TorchScript cannot be told.
        padding: Any
        dilation: tuple[int, ...]
        output_padding: tuple[int, ...]
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"]
        weight_shape: list[int]
        has_taps: bool
        wants_channels_last: bool

    @classmethod
    def reason_to_stay_float(cls, layer: nn.Module) -> str | None:
        if torch_modules.overrides_convolution(layer):
            return "its class overrides the convolution itself"
        if isinstance(layer, QuantizedLayer):
            return None
        if _has_edited_padding(_as_convolution(layer)):
            return "its padding was changed after it was built"
        return _window_of(layer).reason_to_stay_float(_as_convolution(layer).weight.shape)

    @classmethod
    def taps_of(cls, layer: nn.Module) -> int:
        return _window_of(layer).taps(_as_convolution(layer).weight.shape)

    @classmethod
    def as_matrix(cls, layer: nn.Module, weight: Tensor) -> Tensor:
        return _window_of(layer).matrix_of(weight)

    @classmethod
    def source_shape(cls, layer: nn.Module, form: Form) -> tuple[int, ...]:
        return tuple(_as_convolution(layer).weight.shape)

    @classmethod
    def note_layout(cls, module: nn.Module) -> None:
        layer = _as_convolution(module)
        layer.weight_shape = [*layer.weight.shape]
        layer.has_taps = bool(cls.taps_of(layer))
        layer.wants_channels_last = _has_channels_last(layer.weight)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        super()._apply(fn, recurse)
        if len(self.weight_shape) == 4:
            layout = torch.channels_last if self.wants_channels_last else torch.contiguous_format
            stand_in = torch.empty(2, 2, 2, 2, device="cpu", memory_format=layout)
            self.wants_channels_last = _has_channels_last(fn(stand_in))
        return self

    def dequantized(self) -> Tensor:
        rows = self.matrix.dequantized()
        if not self.has_taps:
            return rows.reshape(self.weight_shape)
        kernel = stock_ops.kernel_of(rows, self.weight_shape[2:], self.groups, self.transposed)
        return kernel.contiguous()

    @property
    def weight(self) -> Tensor:
        if torch.jit.is_scripting():
            return self.dequantized()
        else:
            return self.dequantized() if is_traced(self.matrix.like) else LazyKernel(self)

    def convolved(self, input: Tensor, bias: Tensor | None, window: Geometry) -> Tensor:
        kernel, stride, padding, dilation, groups, _ = window
        rank = len(kernel)
        if self.has_taps:
            x = input.movedim(-rank - 1, -1)
            if groups > 1:
                x = x.unflatten(-1, [groups, -1])
            y = self.matrix.convolve(x, bias, window)
        else:
            axes = stock_ops.by_axis(kernel, stride, padding, dilation)
            y = self.matrix.over_patches(input, bias, axes)
        y = y.movedim(-1, -rank - 1)
        # The result keeps its channels last only where torch's would.
        if rank == 3 and input.dim() == 5 and not input.is_contiguous() and input.stride(1) == 1:
            return y
        if rank == 2 and y.dim() == 4 and (self.wants_channels_last or _has_channels_last(input)):
            return y
        return y.contiguous() if torch.jit.is_scripting() else _made_contiguous(y)


@torch.jit.unused
def _made_contiguous(y: Tensor) -> Tensor:
    """Makes `y` contiguous, with a copy that moves channels several times as fast as torch's."""
    if y.requires_grad or is_traced(y) or y.is_contiguous():
        return y.contiguous()
    result: Tensor = ops.run(_CONTIGUOUS, [y], [])[0]
    return result


class _Ordinary(QuantizedConvolution):
    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # noqa: SIM102, as TorchScript compiles all of a condition
            if torch_modules.overrides_convolution(self):
                return torch_modules.stock_convolution_forward(self, input)
        kernel, dilation = self.weight_shape[2:], list(self.dilation)
        padding: list[int] = []
        last_axis_first: list[int] = []
        for axis in range(len(kernel)):
            if isinstance(self.padding, str):
                span = dilation[axis] * (kernel[axis] - 1) if self.padding == "same" else 0
                padding += [span // 2, span - span // 2]
            else:
                padding += [list(self.padding)[axis]] * 2
            last_axis_first = padding[-2:] + last_axis_first
        if self.padding_mode != "zeros":
            if not torch.jit.is_scripting():
                last_axis_first = torch_modules.mode_padding(self) or last_axis_first
            input = functional.pad(input, last_axis_first, self.padding_mode)
            padding = [0] * len(padding)
        window = (kernel, list(self.stride), padding, dilation, self.groups, False)
        return self.convolved(input, self.bias, window)


class _Transposed(QuantizedConvolution):
    weights_are_transposed = True

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        kernel, stride, dilation = self.weight_shape[2:], list(self.stride), list(self.dilation)
        padding: list[int] = []
        for axis in range(len(kernel)):
            cut, extra = list(self.padding)[axis], list(self.output_padding)[axis]
            if output_size is not None:
                back = axis - len(kernel)
                span = dilation[axis] * (kernel[axis] - 1) + 1
                extra = output_size[back] - (input.size(back) - 1) * stride[axis] - span + 2 * cut
                if extra < 0 or extra >= stride[axis]:
                    raise ValueError("this input cannot give the requested output_size")
            padding += [cut, cut - extra]
        window = (kernel, stride, padding, dilation, self.groups, True)
        return self.convolved(input, self.bias, window)


class QuantizedConv1d(_Ordinary, nn.Conv1d):  # type: ignore[override]
    pass


class QuantizedConv2d(_Ordinary, nn.Conv2d):  # type: ignore[override]
    pass


class QuantizedConv3d(_Ordinary, nn.Conv3d):  # type: ignore[override]
    """A 3D convolution that cuts its input into patches. No other kind is quantized."""


class QuantizedConvTranspose1d(_Transposed, nn.ConvTranspose1d):  # type: ignore[override]
    pass


class QuantizedConvTranspose2d(_Transposed, nn.ConvTranspose2d):  # type: ignore[override]
    pass
