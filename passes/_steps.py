"""Which nodes the `run` op can do, and their operands there."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from graph_quant._support.compat import torch_ops
from graph_quant.graph.nodes import (
    arguments,
    aten,
    calls,
    dtype_of,
    is_fixed,
    is_op,
    op_of,
    shape_of,
)
from graph_quant.graph.observed import Size
from graph_quant.ops.schemas import STEP_OPS
from graph_quant.passes._patterns import ADD, KERNEL_FLOATS, MUL, is_float_cast

_VIEWS = {
    aten.flatten.using_ints: "flatten",
    aten.movedim.int: "movedim",
    aten.permute.default: "permute",
    aten.reshape.default: "reshape",
    aten.select.int: "select",
    aten.transpose.int: "transpose",
    aten.unflatten.int: "unflatten",
    aten.unsqueeze.default: "unsqueeze",
}
_BINARY = {ADD: "add", MUL: "mul", aten.sub.Tensor: "sub"}
_END = 2**63 - 1


class Step(NamedTuple):
    name: str
    operands: list[Any]
    # None for a single tensor; 0 for a size.
    items: int | None = None

    @property
    def is_ours(self) -> bool:
        return self.name in STEP_OPS


def is_size(node: Node) -> bool:
    """Of an operand, which is a size or a tensor."""
    if is_op(node):
        return not any("Tensor" in str(x.type) for x in torch_ops.schema(op_of(node)).returns)
    if isinstance(node.meta.get("val"), int | torch.SymInt | Size):
        return True
    is_arithmetic = node.op == "call_function" and node.target is not operator.getitem
    return is_arithmetic and dtype_of(node) is None and all(map(is_size, node.all_input_nodes))


def pads_with_zeros(node: Node) -> bool:
    if not calls(node, aten.pad.default, aten.constant_pad_nd.default):
        return False
    given = arguments(node)
    return given.get("mode", "constant") == "constant" and given["value"] in (None, 0)


def _split(node: Node, given: dict[str, Any]) -> Step | None:
    x, how, axis = given.values()
    length = (shape_of(x) or [None] * 9)[axis]
    if not calls(node, aten.split_with_sizes.default):
        if not (is_fixed(length) and isinstance(how, int) and length):
            return None
        length = int(length)
        each = -(-length // how) if calls(node, aten.chunk.default) else how
        how = [min(each, length - start) for start in range(0, length, each)]
    return Step("split_with_sizes", [x, how, axis], len(how)) if how else None


def _arithmetic(node: Node, given: dict[str, Any]) -> Step | None:
    """Its result is contiguous, whatever the inputs' strides."""
    dtype, inputs = dtype_of(node), node.all_input_nodes
    if is_float_cast(node):
        return Step("to", [node.args[0], dtype])
    tensors = inputs[:1] if pads_with_zeros(node) else inputs
    if dtype not in KERNEL_FLOATS or any(dtype_of(x) != dtype for x in tensors):
        return None
    # ATen leaves the channels last, which the next convolution wants.
    if any(calls(x, aten.movedim.int) and x.args[1] == -1 for x in inputs):
        return None
    if calls(node, aten.cat.default):
        # An empty vector joins tensors of any rank, as a new cache does.
        parts = [x for x in given["tensors"] if shape_of(x) != (0,)]
        is_one_rank = len({len(shape_of(x) or ()) for x in parts}) == 1
        return Step("cat", [parts, given["dim"]]) if is_one_rank else None
    if calls(node, aten.clone.default):
        return Step("contiguous", inputs)
    if pads_with_zeros(node):
        return Step("pad", [given["self"], given["pad"]])
    if calls(node, aten.neg.default):
        return Step("mul", [given["self"], -1.0])
    if calls(node, *_BINARY) and given.get("alpha", 1) == 1 and isinstance(given["self"], Node):
        other = given["other"]
        # In 16 bits, ATen rounds a number before it adds it.
        if isinstance(other, Node) or dtype == KERNEL_FLOATS[0] or calls(node, MUL):
            name = _BINARY[node.target]
            return Step(name, [given["self"], other if isinstance(other, Node) else float(other)])
    return None


def step_for(node: Node, is_exposed: bool) -> Step | None:
    if not is_op(node):
        return None
    given, (namespace, name) = arguments(node), torch_ops.overload_packet_name(op_of(node))
    if namespace == "graph_quant":
        results = len(torch_ops.schema(op_of(node)).returns)
        return (
            Step(name, [*given.values()], results if results > 1 else None)
            if name in STEP_OPS
            else None
        )
    if node.target in _VIEWS and shape_of(node.args[0]) != ():
        return Step(_VIEWS[node.target], [*given.values()])
    if calls(node, aten.sym_size.int):
        return Step("sym_size", [*given.values()], 0)
    if calls(node, aten.slice.Tensor) and given["step"] == 1:
        end = _END if given["end"] is None else given["end"]
        return Step("slice", [given["self"], given["dim"], given["start"] or 0, end])
    if calls(node, aten.split_with_sizes.default, aten.split.Tensor, aten.chunk.default):
        return _split(node, given)
    if calls(node, aten.contiguous.default) and len(node.args) + len(node.kwargs) == 1:
        return Step("contiguous", [given["self"]])
    return None if is_exposed else _arithmetic(node, given)
