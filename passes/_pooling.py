"""Reads ATen's 2D pooling as the arguments of our op."""

from typing import NamedTuple

from torch.fx import Node

from graph_quant.graph.nodes import arguments, aten, calls, dtype_of, shape_of
from graph_quant.passes._patterns import KERNEL_FLOATS


class Pooling(NamedTuple):
    kind: str
    kernel: list[int]
    stride: list[int]
    padding: list[int]
    ceil_mode: bool


_WHOLE_PICTURE = Pooling("mean", [], [], [], False)


def _pair(sizes: int | list[int]) -> list[int]:
    return [sizes, sizes] if isinstance(sizes, int) else [sizes[0], sizes[-1]]


def pooling_of(node: Node) -> Pooling | None:
    """Of a (batch, channels, height, width) input. A mean may also drop the last two axes."""
    windowed = (aten.max_pool2d.default, aten.avg_pool2d.default)
    if not calls(node, *windowed, aten.adaptive_avg_pool2d.default, aten.mean.dim):
        return None
    x, given = node.args[0], arguments(node)
    is_picture = len(shape_of(x) or ()) == 4 and dtype_of(x) == dtype_of(node) in KERNEL_FLOATS
    if not is_picture or len(node.all_input_nodes) > 1:
        return None
    if calls(node, aten.mean.dim):
        return _WHOLE_PICTURE if {axis % 4 for axis in given["dim"] or ()} == {2, 3} else None
    if not calls(node, *windowed):
        return _WHOLE_PICTURE if _pair(given["output_size"]) == [1, 1] else None
    if given.get("divisor_override") or _pair(given.get("dilation", 1)) != [1, 1]:
        return None
    mean = "mean_with_padding" if given.get("count_include_pad") else "mean"
    kind, kernel = "max" if node.target is windowed[0] else mean, _pair(given["kernel_size"])
    stride, padding = _pair(given["stride"] or kernel), _pair(given["padding"])
    return Pooling(kind, kernel, stride, padding, given["ceil_mode"])
