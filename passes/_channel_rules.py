"""The native steps of poolings, group norm and patches, whose inputs have their channels first."""

from functools import partial

import torch

from graph_quant.graph.nodes import dtype_of
from graph_quant.passes._patterns import KERNEL_FLOATS
from graph_quant.passes._translation import RULES, Rule, Translation, need
from graph_quant.program.program import Slot


def _by_axis(sizes: int | list[int], rank: int, before: int) -> list[int]:
    """Returns a window's sizes for a height and a width. A line has `before` as its height's."""
    listed = [*sizes] if isinstance(sizes, list | tuple) else [sizes]
    need(all(type(size) is int for size in listed))
    return [before if rank == 1 else listed[0], listed[-1]]


def _pooling(t: Translation, rank: int) -> Slot:
    given = t.given
    need(t.rank(t.x) == rank + 2 and dtype_of(t.x) in KERNEL_FLOATS)
    need(_by_axis(given.get("dilation", 1), rank, 1) == [1, 1])
    need(not given.get("divisor_override"))
    mean = "mean_with_padding" if given.get("count_include_pad") else "mean"
    kind = "max" if "dilation" in given else mean
    # Torch describes other strides for max_pool1d than it gives. The values are the same anyway.
    need((kind, rank) != ("max", 1) or not t.has_torch)
    kernel = _by_axis(given["kernel_size"], rank, 1)
    stride = _by_axis(given["stride"] or given["kernel_size"], rank, 1)
    window = kernel, stride, _by_axis(given["padding"], rank, 0), given["ceil_mode"]
    picture = t.step("unsqueeze", t.x, 2) if rank == 1 else t.x
    pooled = t.step("pool", t.step("movedim", picture, 1, -1), kind, *window)
    channels_first = t.step("movedim", pooled, -1, 1)
    return t.step("select", channels_first, 2, 0) if rank == 1 else channels_first


def _whole_maximum(t: Translation, rank: int) -> list[Slot]:
    """Gives the values alone, so a node whose indices are read stays in torch."""
    need(_by_axis(t.given["output_size"], rank, 1) == [1, 1])
    return [t.step("amax", t.x, [*range(-rank, 0)], True)]


_POOLINGS: dict[str, Rule] = {
    **{f"{kind}_pool{n}d": partial(_pooling, rank=n) for kind in ("avg", "max") for n in (1, 2)},
    **{f"adaptive_max_pool{n}d": partial(_whole_maximum, rank=n) for n in (1, 2)},
}
RULES.update(_POOLINGS)


@RULES.of("group_norm")
def _group_norm(t: Translation) -> Slot:
    x, groups, weight, bias, eps, _ = t.given.values()
    need(t.rank(x) >= 2 and all(dtype_of(y) == t.dtype for y in (weight, bias) if y))
    need(t.dtype in KERNEL_FLOATS)
    y = t.step("group_norm", x, groups, float(eps))
    for name, factor in (("mul", weight), ("add", bias)):
        if factor is not None:
            y = t.step(name, y, t.step("reshape", factor, [-1, *[1] * (t.rank(x) - 2)]))
    return t.step("to", y, t.dtype)


def patches(t: Translation) -> Slot:
    """Does what `stock_ops.patches` does, by indexing. Torch's own views are faster."""
    x, window = t.given.values()
    rank = len(window) // 5
    need(not t.has_torch and t.rank(x) == rank + 2)
    axes = [window[5 * axis : 5 * axis + 5] for axis in range(rank)]
    y = t.step("pad", x, [size for axis in reversed(axes) for size in axis[2:4]], 0)
    for index, (kernel, stride, _, _, dilation) in enumerate(axes):
        # Each indexing turns an axis into two: the patches' starts, and the taps of each.
        axis, span = 2 + 2 * index, dilation * (kernel - 1)
        end = t.step("number", "sub", t.step("sym_size", y, axis), span)
        starts = t.step("unsqueeze", t.step("arange", 0, end, stride, torch.int64), 1)
        taps = t.step("arange", 0, span + 1, dilation, torch.int64)
        y = t.step("index", y, axis, [t.step("add", starts, taps)], False)
    order = [0, *range(2, 2 * rank + 2, 2), 1, *range(3, 2 * rank + 2, 2)]
    return t.step("flatten", t.step("permute", y, order), rank + 1, -1)
