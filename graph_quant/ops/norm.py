"""The ops of LayerNorm and RMSNorm, alone and fused with the quantization after them."""

from torch import Tensor

from graph_quant._support.errors import require
from graph_quant.ops import stock_ops
from graph_quant.ops.checks import check_float, check_vector
from graph_quant.ops.qparams import describe_quantized_activation, quantize_activation
from graph_quant.ops.rotate import check_rotation, rotate
from graph_quant.ops.spec import OpSpec


class _NormOp(OpSpec):
    row_arguments = ("x",)

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    # Whether it subtracts the mean, as LayerNorm does.
    center: bool

    def check(self) -> None:
        check_float(self.x.dtype, "the input")
        require(self.x.dim() >= 1 and self.x.shape[-1] >= 1, "the input needs a last dimension")
        check_vector(self.weight, self.x.shape[-1], "weight")
        check_vector(self.bias, self.x.shape[-1], "bias")

    def normalized(self) -> Tensor:
        return stock_ops.norm(self.x.float(), self.weight, self.bias, self.eps, self.center)


class Norm(_NormOp, op="norm"):
    """Normalizes over the last axis."""

    reads_any_strides = True

    def describe(self) -> Tensor:
        self.check()
        return self.x.new_empty(self.x.shape)

    def reference(self) -> Tensor:
        return self.normalized().to(self.x.dtype)


class NormQuantize(_NormOp, op="norm_quantize"):
    """Gives the codes, scale and zero point of a norm's result, and if asked its values too."""

    group_size: int
    keep_values: bool
    rotation: Tensor | None

    def describe(self) -> tuple[Tensor, ...]:
        self.check()
        require(
            self.group_size >= 1 or self.group_size == -1,
            f"group_size must be positive or -1 (token), not {self.group_size}",
        )
        check_rotation(self.rotation, self.x.shape[-1])
        values = self.x.new_empty(self.x.shape if self.keep_values else (0,))
        return *describe_quantized_activation(self.x, self.group_size), values

    def reference(self) -> tuple[Tensor, ...]:
        y = self.normalized()
        values = y.to(self.x.dtype) if self.keep_values else self.x.new_empty(0)
        return *quantize_activation(rotate(y, self.rotation), self.group_size), values
