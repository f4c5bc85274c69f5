"""Lowers an FX graph to a `Program`, with as many of its nodes as possible as native steps."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import fx
from torch.fx import Node

from graph_quant._support.calls import Function, map_leaves
from graph_quant._support.compat import torch_ops
from graph_quant.formats.base import ceil_div
from graph_quant.graph.effects import exposed_values, is_functional, is_pure, is_write_back
from graph_quant.graph.guards import GUARDS
from graph_quant.graph.nodes import (
    arguments,
    aten,
    calls,
    dtype_of,
    function_of,
    is_fixed,
    is_op,
    op_of,
    rank_of,
    shape_of,
)
from graph_quant.graph.observed import Size
from graph_quant.passes._patterns import ADD, KERNEL_FLOATS, MUL, SLICE_END, is_float_cast
from graph_quant.program.native_steps import is_op_step
from graph_quant.program.program import Program, ProgramBuilder, Slot, Step

# Each has a native step with the same name and arguments.
_VIEWS = (
    aten.flatten.using_ints,
    aten.movedim.int,
    aten.permute.default,
    aten.reshape.default,
    aten.select.int,
    aten.transpose.int,
    aten.unflatten.int,
    aten.unsqueeze.default,
)
_BINARY = {ADD: "add", MUL: "mul", aten.sub.Tensor: "sub"}


class _Native(NamedTuple):
    """The native step that can do a node's work."""

    name: str
    operands: list[Any]
    # How many tensors it gives, if the node gives a list of them.
    item_count: int | None = None


def is_size(node: Node) -> bool:
    """Whether a node gives a number, such as a size."""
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


def _split(node: Node, given: dict[str, Any]) -> _Native | None:
    x, how, axis = given.values()
    if not calls(node, aten.split_with_sizes.default):
        length = shape[axis] if (shape := shape_of(x)) else None
        if not (is_fixed(length) and isinstance(how, int) and length):
            return None
        length = int(length)
        each = ceil_div(length, how) if calls(node, aten.chunk.default) else how
        how = [min(each, length - start) for start in range(0, length, each)]
    return _Native("split_with_sizes", [x, how, axis], len(how)) if how else None


def _arithmetic(node: Node, given: dict[str, Any]) -> _Native | None:
    """Finds the step for a node that computes. That step's result is always contiguous."""
    dtype, inputs = dtype_of(node), node.all_input_nodes
    if is_float_cast(node):
        return _Native("to", [node.args[0], dtype])
    tensors = inputs[:1] if pads_with_zeros(node) else inputs
    if dtype not in KERNEL_FLOATS or any(dtype_of(x) != dtype for x in tensors):
        return None
    # ATen leaves the channels last, which the next convolution wants.
    if any(calls(x, aten.movedim.int) and x.args[1] == -1 for x in inputs):
        return None
    if calls(node, aten.cat.default):
        # An empty vector joins tensors of any rank, as a new cache does.
        parts = [x for x in given["tensors"] if shape_of(x) != (0,)]
        is_one_rank = len({rank_of(x) for x in parts}) == 1
        return _Native("cat", [parts, given["dim"]]) if is_one_rank else None
    if calls(node, aten.clone.default):
        return _Native("contiguous", inputs)
    if pads_with_zeros(node):
        return _Native("pad", [given["self"], given["pad"]])
    if calls(node, aten.neg.default):
        return _Native("mul", [given["self"], -1.0])
    if calls(node, *_BINARY) and given.get("alpha", 1) == 1 and isinstance(given["self"], Node):
        other = given["other"]
        if isinstance(other, Node):
            return _Native(_BINARY[node.target], [given["self"], other])
        # In 16 bits, ATen rounds a number before it adds it.
        if dtype == torch.float32 or calls(node, MUL):
            return _Native(_BINARY[node.target], [given["self"], float(other)])
    return None


def _native_step(node: Node, *, is_exposed: bool) -> _Native | None:
    if not is_op(node):
        return None
    given = arguments(node)
    namespace, name = torch_ops.overload_packet_name(op_of(node))
    if namespace == "graph_quant":
        results = len(torch_ops.schema(op_of(node)).returns)
        step = _Native(name, [*given.values()], results if results > 1 else None)
        return step if is_op_step(name) else None
    is_view = calls(node, *_VIEWS) and shape_of(node.args[0]) != ()
    if is_view or calls(node, aten.sym_size.int):
        return _Native(name, [*given.values()])
    if calls(node, aten.slice.Tensor) and given["step"] == 1:
        end = SLICE_END if given["end"] is None else given["end"]
        return _Native("slice", [given["self"], given["dim"], given["start"] or 0, end])
    if calls(node, aten.split_with_sizes.default, aten.split.Tensor, aten.chunk.default):
        return _split(node, given)
    if calls(node, aten.contiguous.default) and len(node.args) + len(node.kwargs) == 1:
        return _Native("contiguous", [given["self"]])
    return None if is_exposed else _arithmetic(node, given)


def _is_item(node: Node) -> bool:
    return calls(node, operator.getitem) and isinstance(node.args[1], int)


def _stretches(graph: fx.Graph, exposed: set[Node]) -> Iterator[dict[Node, _Native | None]]:
    """Orders the nodes so that the stretches of native steps are long.

    What needs nothing from the open stretch goes before it, and what does but cannot join it goes
    after. The items of a native step's results stay with that step.
    """
    if not is_functional(graph):
        yield dict.fromkeys(graph.nodes)
        return
    stretch: dict[Node, _Native | None] = {}
    after: dict[Node, _Native | None] = {}
    keeps_order = False
    for node in graph.nodes:
        step = _native_step(node, is_exposed=node in exposed)
        inputs = node.all_input_nodes
        is_ours = step is not None and is_op_step(step.name)
        if is_ours and any(x in after for x in inputs):
            yield from (stretch, after)
            stretch, after, keeps_order = {}, {}, False
        reads_stretch = any(x in stretch for x in inputs)
        reads_after = any(x in after for x in inputs)
        if _is_item(node):
            source = stretch.get(inputs[0])
            can_join = source is not None and source.item_count is not None
        else:
            is_list = step is not None and step.item_count
            is_read_whole = is_list and not all(map(_is_item, node.users))
            can_join = step is not None and not is_read_whole and (is_ours or reads_stretch)
        has_effect = node.op != "placeholder" and not is_pure(node)
        # A write must follow every read.
        is_late = has_effect and (keeps_order or node.op == "output" or is_write_back(node))
        if can_join and not reads_after:
            stretch[node] = step
        elif reads_stretch or reads_after or is_late:
            after[node] = None
            keeps_order |= has_effect
        else:
            yield {node: None}
    yield from (stretch, after)


def call_method(name: str, owner: object, /, *args: object, **kwargs: object) -> object:
    return getattr(owner, name)(*args, **kwargs)


def call_module(module: Function, /, *args: object, **kwargs: object) -> object:
    return module(*args, **kwargs)


class Lowering:
    """The lowering of one graph into a builder. `slots` may have its inputs and attributes."""

    def __init__(self, builder: ProgramBuilder, slots: dict[Node, Slot]) -> None:
        self._builder, self._slots = builder, slots
        self._items: dict[Node, tuple[Slot, ...]] = {}
        self._weights: dict[str, Slot] = {}
        self.outputs: Any = None

    def _with_slots(self, arguments: object) -> Any:
        return map_leaves(lambda x: self._slots[x] if isinstance(x, Node) else x, arguments)

    def _weight(self, name: str) -> Slot:
        if name not in self._weights:
            self._weights[name] = self._builder.add_weight(name)
        return self._weights[name]

    def _add_native(self, node: Node, step: _Native) -> None:
        gives_size = step.name == "sym_size"
        count = step.item_count or 1
        results = tuple(self._builder.new_slot(is_size=gives_size) for _ in range(count))
        operands = tuple(self._with_slots(step.operands))
        self._builder.steps.append(Step(step.name, operands, results=results))
        if step.item_count:
            self._items[node] = results
        else:
            self._slots[node] = results[0]

    def _add_call(self, node: Node) -> None:
        args, kwargs = self._with_slots((node.args, node.kwargs))
        function: Function
        if node.op == "call_method":
            function, args = call_method, (node.target, *args)
        elif node.op == "call_module":
            function, args = call_module, (self._weight(str(node.target)), *args)
        else:
            function = function_of(node)
        self._slots[node] = self._builder.new_slot(is_size=is_size(node))
        results = (self._slots[node],) if node.users else ()
        is_guard, has_effect = function in GUARDS, not is_pure(node)
        self._builder.steps.append(
            Step(function, args, kwargs, results, is_guard=is_guard, has_effect=has_effect)
        )

    def add(self, node: Node, step: _Native | None = None) -> None:
        if node in self._slots:
            return
        if node.op == "placeholder":
            self._slots[node] = self._builder.add_input(str(node.target), is_size=is_size(node))
        elif node.op == "get_attr":
            self._slots[node] = self._weight(str(node.target))
        elif node.op == "output":
            self.outputs = self._with_slots(node.args[0])
        elif step:
            self._add_native(node, step)
        elif _is_item(node) and node.args[0] in self._items:
            self._slots[node] = self._items[node.all_input_nodes[0]][cast(int, node.args[1])]
        else:
            self._add_call(node)

    def add_with_native_steps(self, graph: fx.Graph, exposed: set[Node]) -> None:
        """Adds all the nodes. Those that are `exposed` keep the strides that torch gives them."""
        for nodes in _stretches(graph, exposed):
            # One of our ops alone is quicker to call by itself.
            is_worthwhile = sum(is_op_step(step and step.name) for step in nodes.values()) > 1
            for node, step in nodes.items():
                self.add(node, step if is_worthwhile else None)


def lower_to_program(graph: fx.Graph, *, native_steps: bool) -> Program:
    """Returns a program that gives the graph's bits. Its weights have the attributes' names."""
    builder = ProgramBuilder()
    lowering = Lowering(builder, {})
    if native_steps:
        lowering.add_with_native_steps(graph, exposed_values(graph))
    else:
        for node in graph.nodes:
            lowering.add(node)
    return builder.build(lowering.outputs)
