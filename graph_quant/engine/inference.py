"""Finds out which ops can be deferred, and the layouts of their results.

An op runs once on stand-ins, so its own CPU kernel says what it would return. Torch's meta kernels
give other strides, and take seconds to import.
"""

import itertools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graph_quant._support.calls import Args, Function, Kwargs, leaves_of, map_leaves
from graph_quant._support.compat import torch_dispatch, torch_ops
from graph_quant.engine.layouts import Layout, layout_of, signature
from graph_quant.engine.memo import Memo
from graph_quant.ops import LAYER_OPS, stock_ops

_VIEWS = frozenset(
    "alias chunk detach expand expand_as flatten mT movedim narrow numpy_T permute reshape "
    "reshape_as select slice split split_with_sizes squeeze swapaxes t transpose unbind unflatten "
    "unfold unsqueeze view view_as".split()
)
# As with a pointwise op, each axis of their results is as long as an input's axis, or 1.
_KEEP_SIZES = frozenset(
    "_to_copy addmm amax amin argmax baddbmm batch_norm bmm clone contiguous cumsum dropout flip "
    "full_like hardsigmoid hardswish layer_norm leaky_relu linalg_vector_norm linear log_softmax "
    "masked_fill matmul max mean min ones_like relu6 rms_norm roll rsub "
    "scaled_dot_product_attention softmax square std sum to tril triu type_as var where "
    "zeros_like".split()
)
_OTHERS = frozenset(
    "adaptive_avg_pool1d adaptive_avg_pool2d avg_pool1d avg_pool2d cat concat constant_pad_nd "
    "conv1d conv2d einsum glu group_norm max_pool1d max_pool2d pad repeat stack topk "
    "upsample_bilinear2d upsample_nearest2d".split()
)
# These fail on an index that is out of range, so their error would come late.
INDEXING = (torch.ops.aten.gather.default, torch.ops.aten.index.Tensor)
_LONGEST_KEPT_AXIS = 4


class Inferred(NamedTuple):
    layouts: tuple[Layout, ...]
    is_list: bool
    # Whether the results lie in the memory of the op's first tensor, or are that very tensor.
    is_view: bool
    is_input: bool


def _name(op: Function) -> str:
    """Returns an ATen op's name, or an empty string for any other function."""
    if isinstance(op, torch_ops.OpOverload) and op.namespace == "aten":
        return torch_ops.overload_packet_name(op)[1]
    return ""


def can_wait(op: torch_ops.OpOverload, given: dict[str, Any]) -> bool:
    """Whether the op only computes its result, and fails on no values."""
    if op.namespace != "aten":
        return op in LAYER_OPS
    if op is torch.ops.aten.view.dtype or torch_ops.draws_random_numbers(op, lambda: given):
        return False
    if op in INDEXING:
        # A mask would select as many values as it has ones.
        indices = [x for x in given.get("indices", ()) if x is not None]
        return not any(x.dtype in (torch.bool, torch.uint8) for x in indices)
    if given.get("training") or torch_ops.schema(op).is_mutable:
        return False
    return torch.Tag.pointwise in op.tags or _name(op) in _VIEWS | _KEEP_SIZES | _OTHERS


def _run(op: Function, args: Args, kwargs: Kwargs) -> Inferred:
    stand_ins: list[Tensor] = []

    def stand_in(value: object) -> object:
        if not isinstance(value, Layout):
            return value
        if getattr(op, "namespace", None) == "graph_quant":
            stand_ins.append(value.empty("meta"))
        else:
            stand_ins.append(value.empty() if _name(op) in _VIEWS else value.zeros())
        return stand_ins[-1]

    result = op(*map_leaves(stand_in, args), **map_leaves(stand_in, kwargs))
    results = [result] if isinstance(result, Tensor) else [*result]
    if any(x.device != stand_ins[0].device or x.layout != torch.strided for x in results):
        raise ValueError("a result is not a plain tensor on the CPU")
    is_view = any(torch_dispatch.shares_memory(x, stand_ins[0]) for x in results)
    is_list = not isinstance(result, Tensor)
    layouts = tuple(map(layout_of, results))
    return Inferred(layouts, is_list=is_list, is_view=is_view, is_input=result is stand_ins[0])


def _short_sizes(op: Function, layouts: list[Layout], numbers: set[int]) -> dict[int, int]:
    """Maps each size in the layouts to a short one. Equal sizes stay equal, and others distinct."""
    sizes = {size for layout in layouts for size in layout.shape}
    kept = {size for size in sizes if size <= _LONGEST_KEPT_AXIS} | numbers
    if _name(op) == "scaled_dot_product_attention":
        # The keys' heads must divide the queries'.
        kept |= {size for layout in layouts for size in layout.shape[-3:-2]}
    free = (size for size in itertools.count(_LONGEST_KEPT_AXIS + 1) if size not in kept)
    return {size: size for size in kept} | {size: next(free) for size in sorted(sizes - kept)}


def _run_shortened(op: Function, args: Args, kwargs: Kwargs) -> Inferred:
    """Runs the op on small stand-ins, so that the cost is the same at every size."""
    leaves = leaves_of((args, kwargs))
    layouts = [x for x in leaves if isinstance(x, Layout)]
    short = _short_sizes(op, layouts, {1, *(x for x in leaves if type(x) is int)})
    full = {shortened: size for size, shortened in short.items()}

    def shorten(value: object) -> object:
        return value.resized([short[x] for x in value.shape]) if type(value) is Layout else value

    found = _run(op, map_leaves(shorten, args), map_leaves(shorten, kwargs))
    if found.is_input:
        return found._replace(layouts=(layouts[0],))
    shapes = [[full.get(size, -1) for size in x.shape] for x in found.layouts]
    if isinstance(op, torch_ops.OpOverload) and _name(op) == "cat":
        axis = torch_ops.named_arguments(op, args, kwargs)["dim"]
        shapes[0][axis] = sum(x.shape[axis] for x in layouts if x.shape != (0,))
    return found._replace(layouts=tuple(map(Layout.resized, found.layouts, shapes)))


def _can_be_shortened(op: Function, args: Args) -> bool:
    if op in (stock_ops.channel_norm, stock_ops.quick_gelu) or _name(op) == "cat":
        return True
    if _name(op) in ("contiguous", "to"):
        # They copy a tensor that has gaps, and a shortened one has none.
        return bool(args[0].is_dense)
    return _name(op) in _KEEP_SIZES or torch.Tag.pointwise in getattr(op, "tags", ())


_known: Memo[Hashable, Inferred | None] = Memo(2**13)


def infer(op: Function, args: Args, kwargs: Kwargs) -> Inferred | None:
    """Describes an op's results, or returns None if it would fail. Tensors are given as layouts."""
    key = op, signature((args, kwargs))
    if known := _known.get(key):
        return known
    try:
        with torch_dispatch.without_dispatch_modes():
            found = (_run_shortened if _can_be_shortened(op, args) else _run)(op, args, kwargs)
    except Exception:
        return None
    return _known.keep(key, found)
