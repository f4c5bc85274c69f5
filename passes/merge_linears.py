"""Merges the linears that read one activation, such as Q, K and V."""

from collections import defaultdict
from collections.abc import Hashable

from torch.fx import GraphModule, Node

from graph_quant.graph.editing import Builder, find, functional_pass, replace
from graph_quant.graph.effects import STRIDE_READERS, exposed_values
from graph_quant.graph.nodes import aten, calls
from graph_quant.ops import ops_where
from graph_quant.passes._linears import join, merge_key, out_features

_VIEWS = (aten.reshape.default, aten.transpose.int, aten.permute.default, aten.slice.Tensor)
_READ_ANY_STRIDES = (
    *ops_where(lambda spec: spec.reads_any_strides),
    *(aten.contiguous.default, aten.rms_norm.default, aten.cat.default),
    *(aten.mul.Tensor, aten.neg.default, aten.matmul.default),
)


def _takes_any_strides(user: Node) -> bool:
    if calls(user, *_VIEWS):
        return all(map(_takes_any_strides, user.users))
    return calls(user, *_READ_ANY_STRIDES)


@functional_pass
def merge_linears(module: GraphModule) -> None:
    """Merges the linears that share an input into one op.

    linear(x, q), linear(x, k), linear(x, v)  ->  split(linear(x, qkv))
    """
    # These ops would notice that a slice has another offset in memory.
    if find(module, *STRIDE_READERS):
        return
    exposed = exposed_values(module.graph)
    by_input: dict[Hashable, list[Node]] = defaultdict(list)
    for node in module.graph.nodes:
        if key := merge_key(node):
            by_input[key].append(node)
    for group in (group for group in by_input.values() if len(group) > 1):
        builder = Builder(group[0])
        widths = [out_features(linear) for linear in group]
        split = builder.call(aten.split_with_sizes.default, join(group, builder), widths, -1)
        parts = builder.items(split, len(group))
        # A slice has other strides than the tensor that it stands for.
        for index, linear in enumerate(group):
            if linear in exposed or not all(map(_takes_any_strides, linear.users)):
                parts[index] = builder.call(aten.contiguous.default, parts[index])
        for linear, part in zip(group, parts, strict=True):
            replace(linear, part)
