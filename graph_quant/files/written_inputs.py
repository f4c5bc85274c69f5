"""Keeps an exported program's writes to its inputs right, whatever memory the inputs have.

Export takes every input for a dense tensor of its own, so it would fold a check for overlap away.
The nodes are therefore put into the finished program. They use only stock ops.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from graph_quant._support.calls import Function
from graph_quant.graph.guards import overlap_message
from graph_quant.graph.nodes import aten, calls


class _Writer:
    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._spans: dict[Node, tuple[Node, Node, Node]] = {}

    def _call(self, value: object, target: Function, *args: Any) -> Node:
        """`value` only tells the serializer the result's type."""
        node = self._graph.call_function(target, args)
        node.meta["val"] = value
        return node

    def _number(self, target: Function, *args: object) -> Node:
        return self._call(0, target, *args)

    def _flag(self, target: Function, *args: object) -> Node:
        return self._call(True, target, *args)

    def _span(self, x: Node) -> tuple[Node, Node, Node]:
        """An empty view of its storage, and the bytes there at which it starts and ends."""
        if x not in self._spans:
            value: Tensor = x.meta["val"]
            first = last = self._number(aten.sym_storage_offset.default, x)
            for axis in range(value.dim()):
                steps = self._number(operator.sub, self._number(aten.sym_size.int, x, axis), 1)
                stride = self._number(aten.sym_stride.int, x, axis)
                last = self._number(operator.add, last, self._number(operator.mul, steps, stride))
            past = self._number(operator.add, last, 1)
            start, end = (self._number(operator.mul, at, value.itemsize) for at in (first, past))
            storage = self._call(value.new_empty(0), aten.as_strided.default, x, [0], [1], 0)
            self._spans[x] = storage, start, end
        return self._spans[x]

    def assert_apart(self, written: Node, other: Node) -> None:
        (storage, start, end), (other_storage, other_start, other_end) = map(
            self._span, (written, other)
        )
        is_same_storage = self._flag(aten.is_set_to.default, storage, other_storage)
        is_apart = self._flag(torch.sym_not, is_same_storage)
        for left, right in ((end, other_start), (other_end, start)):
            is_apart = self._flag(operator.or_, is_apart, self._flag(operator.le, left, right))
        self._call(None, aten._assert_scalar.default, is_apart, overlap_message(written.name))


def _written(graph: fx.Graph, inputs: list[Node]) -> list[Node]:
    """Also aims each write at the input itself. Export sees no difference between the example and
    its `contiguous()`, which for another input is a copy."""
    written = []
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target = write.args[0]
        while calls(target, aten.contiguous.default):
            target = target.args[0]
        if target in inputs:
            write.update_arg(0, target)
            written.append(target)
    return written


def guard_written_inputs(program: torch.export.ExportedProgram) -> None:
    graph, names = program.graph, program.graph_signature.user_inputs
    placeholders = graph.find_nodes(op="placeholder")
    inputs = [x for x in placeholders if x.name in names and isinstance(x.meta["val"], Tensor)]
    writer = _Writer(graph)
    with graph.inserting_before(placeholders[-1].next):
        for target in _written(graph, inputs):
            for other in inputs:
                if other is not target:
                    writer.assert_apart(target, other)
    program.graph_module.recompile()
