"""The pooling op."""

from torch import Tensor

from graph_quant._support.errors import require
from graph_quant.ops import stock_ops
from graph_quant.ops.checks import check_float
from graph_quant.ops.geometry import MOST_EXTENT, output_size
from graph_quant.ops.spec import OpSpec

_KINDS = ("max", "mean", "mean_with_padding")


def _pooled_size(size: int, kernel: int, stride: int, padding: int, *, ceil_mode: bool) -> int:
    require(
        1 <= stride <= MOST_EXTENT and 0 <= 2 * padding <= min(kernel, MOST_EXTENT),
        "the stride is out of range, or the padding is more than half of the kernel",
    )
    # With `ceil_mode`, a last window may reach past the padding, if it starts before that.
    after = min(padding + stride - 1, kernel - 1) if ceil_mode else padding
    return output_size(size, [kernel, stride, padding, after, 1])


class Pool(OpSpec, op="pool"):
    """Pools a (batch, height, width, channels) tensor. An empty kernel covers the whole picture."""

    stock_form = staticmethod(stock_ops.pool)

    x: Tensor
    kind: str
    kernel: list[int]
    stride: list[int]
    padding: list[int]
    ceil_mode: bool

    def describe(self) -> Tensor:
        x = self.x
        check_float(x.dtype, "the input")
        require(self.kind in _KINDS, f"unknown kind '{self.kind}'")
        require(
            x.dim() == 4 and x.shape[1] > 0 and x.shape[2] > 0,
            "the input must have shape [batch, height, width, channels]",
        )
        require(
            len(self.kernel) in (0, 2)
            and len(self.stride) == len(self.padding) == len(self.kernel),
            "kernel, stride and padding must all have two entries, or none",
        )
        axes = zip(x.shape[1:3], self.kernel, self.stride, self.padding, strict=False)
        sizes = [_pooled_size(*axis, ceil_mode=self.ceil_mode) for axis in axes] or [1, 1]
        return x.new_empty((x.shape[0], *sizes, x.shape[3]))

    def reference(self) -> Tensor:
        if self.x.numel() == 0:
            return self.describe()
        settings = self.kind, self.kernel, self.stride, self.padding, self.ceil_mode
        return stock_ops.pool(self.x.float().contiguous(), *settings).to(self.x.dtype)
