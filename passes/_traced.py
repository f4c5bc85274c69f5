"""Respells a symbolically traced graph in ATen's ops, as far as that needs no shapes."""

import inspect
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import Argument, Target
from torch.nn import functional

from graph_quant._support.compat import torch_ops
from graph_quant.graph.constants import constant_of, source_of
from graph_quant.graph.editing import Builder, replace_nested
from graph_quant.graph.nodes import aten, calls, is_op, op_of
from graph_quant.ops import stock_ops, stock_sequences
from graph_quant.passes._patterns import SLICE_END
from graph_quant.passes._traced_layers import Hoister, LayerCall, bag_of_rows


def _spellings(name: str, op: torch_ops.OpOverload) -> dict[Target, torch_ops.OpOverload]:
    """Maps a tensor's method, and any functions of the same name, to their op."""
    functions = (getattr(home, name, None) for home in (torch, functional))
    return dict.fromkeys([name, *filter(None, functions)], op)


# Only tensors take these, and they are respelled wherever they stand.
_OF_TENSORS: dict[Target, torch_ops.OpOverload] = {
    functional.linear: aten.linear.default,
    functional.scaled_dot_product_attention: aten.scaled_dot_product_attention.default,
    operator.matmul: aten.matmul.default,
    torch.cat: aten.cat.default,
    torch.stack: aten.stack.default,
}
for _name in "addmm bmm gelu matmul mm relu sigmoid silu tanh".split():
    _OF_TENSORS |= _spellings(_name, getattr(aten, _name).default)
# Numbers or other objects may have these too, so their first argument must be known for a tensor.
_OF_KNOWN_TENSORS: dict[Target, torch_ops.OpOverload] = {
    operator.add: aten.add.Tensor,
    operator.mul: aten.mul.Tensor,
    operator.neg: aten.neg.default,
    operator.sub: aten.sub.Tensor,
    operator.truediv: aten.div.Tensor,
    "contiguous": aten.contiguous.default,
    "softmax": aten.softmax.int,
    torch.softmax: aten.softmax.int,
    **_spellings("flatten", aten.flatten.using_ints),
    **_spellings("transpose", aten.transpose.int),
    **_spellings("unsqueeze", aten.unsqueeze.default),
}
# Methods that take their sizes one by one.
_WITH_SIZES = {"permute": aten.permute, "reshape": aten.reshape, "view": aten.view}
_GIVE_TENSORS = (stock_ops.bag, stock_sequences.last_state)


def _is_whole(index: object) -> bool:
    return isinstance(index, slice) and index == slice(None)


class _Respeller:
    def __init__(self, module: GraphModule) -> None:
        self._module, self._hoist = module, Hoister(module)
        self._tensors: set[Node] = set()

    def _is_tensor(self, x: object) -> bool:
        return isinstance(x, Node) and (x in self._tensors or constant_of(x) is not None)

    def _note(self, node: Node) -> None:
        """Notes which tensors a node's op shows up, among its arguments and as its result."""
        if calls(node, aten.linear.default, aten.layer_norm.default):
            self._tensors.add(node.all_input_nodes[0])
        returned = (
            [str(x.type) for x in torch_ops.schema(op_of(node)).returns] if is_op(node) else []
        )
        is_output = calls(node, stock_sequences.like_input) and node.args[1] in self._tensors
        if returned == ["Tensor"] or calls(node, *_GIVE_TENSORS) or is_output:
            self._tensors.add(node)

    def _lookup(self, node: Node) -> Node | None:
        bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
        bound.apply_defaults()
        given, builder = bound.arguments, Builder(node)
        if given["max_norm"] is not None:
            return None
        if node.target is functional.embedding:
            return builder.call(aten.embedding.default, given["weight"], given["input"])
        table, padding = constant_of(given["weight"]), given["padding_idx"]
        if table is None or isinstance(padding, Node):
            return None
        options = [given[name] for name in ("offsets", "mode", "per_sample_weights")]
        options += [None if padding is None else padding % len(table), given["include_last_offset"]]
        return bag_of_rows(builder, given["weight"], given["input"], *options)

    def _indexed(self, node: Node) -> Node | None:
        """Respells `x.shape[i]`, `x.unbind()[i]`, and indexing by numbers and slices."""
        x: Any = node.args[0]
        index, call = node.args[1], Builder(node).call
        is_shape = calls(x, getattr) and x.args[1] == "shape"
        is_size = isinstance(x, Node) and x.target == "size" and len(x.args) + len(x.kwargs) == 1
        if (is_shape or is_size) and self._is_tensor(x.args[0]) and type(index) is int:
            return call(aten.sym_size.int, x.args[0], index)
        is_unbound = isinstance(x, Node) and x.target in ("unbind", torch.unbind) and not x.kwargs
        if is_unbound and x.args[0] in self._tensors and type(index) is int:
            axis = x.args[1] if len(x.args) > 1 else 0
            return call(aten.select.int, x.args[0], axis, index)
        parts = index if isinstance(index, tuple) else (index,)
        numbers = [
            y for p in parts for y in ((p.start, p.stop, p.step) if type(p) is slice else [0])
        ]
        are_plain = all(type(part) in (int, slice) for part in parts)
        are_fixed = all(y is None or type(y) is int for y in numbers)
        if x not in self._tensors or not (are_plain and are_fixed) or all(map(_is_whole, parts)):
            return None
        # From the last, so that the earlier axes keep their numbers.
        for axis, part in reversed([*enumerate(parts)]):
            if isinstance(part, int):
                x = call(aten.select.int, x, axis, part)
            elif isinstance(part, slice) and not _is_whole(part):
                end = SLICE_END if part.stop is None else part.stop
                x = call(aten.slice.Tensor, x, axis, part.start or 0, end, part.step or 1)
        return x

    def _method(self, node: Node) -> Node | None:
        x, *rest = node.args
        if x not in self._tensors or node.kwargs:
            return None
        if node.target == "size":
            is_of_an_axis = [*map(type, rest)] == [int]
            return Builder(node).call(aten.sym_size.int, x, *rest) if is_of_an_axis else None
        sizes = rest[0] if len(rest) == 1 and isinstance(rest[0], tuple | list) else rest
        # A lone node may be a whole shape, or a dtype.
        are_sizes = len(sizes) > 1 or [*map(type, sizes)] == [int]
        op = _WITH_SIZES[str(node.target)].default
        return Builder(node).call(op, x, [*sizes]) if are_sizes else None

    def _function(self, node: Node) -> Node | None:
        args, kwargs = list(node.args), dict(node.kwargs)
        if not args and "input" in kwargs:
            args = [kwargs.pop("input")]
        op = _OF_TENSORS.get(node.target)
        if op is None and args and isinstance(args[0], Node) and args[0] in self._tensors:
            op = _OF_KNOWN_TENSORS.get(node.target)
        if op in (aten.cat.default, aten.stack.default) and isinstance(args[:1] and args[0], Node):
            return None
        if op is None or kwargs.pop("inplace", False):
            return None
        names = [parameter.name for parameter in torch_ops.schema(op).arguments]
        if len(args) > len(names) or not set(kwargs) <= set(names):
            return None
        return Builder(node).call(op, *args, **kwargs)

    def _respelled(self, node: Node) -> Argument:
        if node.op == "call_module":
            layer = self._module.get_submodule(str(node.target))
            return LayerCall(node, layer, self._hoist).respelled(self._tensors)
        if calls(node, functional.embedding, functional.embedding_bag):
            return self._lookup(node)
        if calls(node, operator.getitem):
            return self._indexed(node)
        if node.op == "call_method" and node.target in (*_WITH_SIZES, "size"):
            return self._method(node)
        if node.op in ("call_function", "call_method"):
            return self._function(node)
        if "." in str(node.target) and (tensor := constant_of(node)) is not None:
            return self._hoist(node, tensor, source_of(node))
        return None

    def run(self) -> None:
        graph = self._module.graph
        self._tensors.update(x for x in graph.find_nodes(op="placeholder") if x.type is Tensor)
        # The walk skips the items that have gone with their tuples.
        for node in graph.nodes:
            before = node.prev
            new = self._respelled(node)
            while before.next is not node:
                before = before.next
                self._note(before)
            if new is None:
                continue
            tuples = node.all_input_nodes[:1] if calls(node, operator.getitem) else []
            replace_nested(node, new)
            # A shape or a tuple whose items have all been respelled.
            for unread in (x for x in tuples if not x.users):
                graph.erase_node(unread)


def respell_traced(module: GraphModule) -> None:
    _Respeller(module).run()
