"""Reference of rotary position embedding on (batch, length, heads * size) tensors."""

from torch import Tensor

from graph_quant.ops import stock_ops
from graph_quant.ops.checks import check_float, require


def describe_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    for tensor in (x, cos, sin):
        check_float(tensor.dtype, "each input")
    require(
        x.dim() == cos.dim() == 3
        and sin.shape == cos.shape
        and all(cos.shape[axis] == 1 or cos.shape[axis] == x.shape[axis] for axis in (0, 1))
        and cos.shape[2] > 0
        and cos.shape[2] % 2 == x.shape[2] % cos.shape[2] == 0,
        "cos and sin do not fit the input",
    )
    return x.new_empty(x.shape)


rope = stock_ops.rope
