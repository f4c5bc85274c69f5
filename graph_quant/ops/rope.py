"""The op of rotary position embedding."""

from torch import Tensor

from graph_quant._support.errors import require
from graph_quant.ops import stock_ops
from graph_quant.ops.checks import check_float
from graph_quant.ops.spec import OpSpec


class Rope(OpSpec, op="rope"):
    """Turns each head of a (batch, length, heads * size) tensor by its position's angles."""

    row_arguments = ("x", "cos", "sin")
    reads_any_strides = True
    stock_form = staticmethod(stock_ops.rope)

    x: Tensor
    cos: Tensor
    sin: Tensor

    def describe(self) -> Tensor:
        x, cos = self.x, self.cos
        for tensor in (x, cos, self.sin):
            check_float(tensor.dtype, "each input")
        require(
            x.dim() == cos.dim() == 3
            and self.sin.shape == cos.shape
            and all(cos.shape[axis] == 1 or cos.shape[axis] == x.shape[axis] for axis in (0, 1))
            and cos.shape[2] > 0
            and cos.shape[2] % 2 == x.shape[2] % cos.shape[2] == 0,
            "cos and sin do not fit the input",
        )
        return x.new_empty(x.shape)

    def reference(self) -> Tensor:
        return stock_ops.rope(self.x, self.cos, self.sin)
