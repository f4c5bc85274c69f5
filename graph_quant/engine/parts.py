"""Cuts a graph at each write and each call that the passes do not know.

What lies between is functional, so every fusion is safe there. A value that leaves a part is one
of its outputs, and so keeps its memory and its strides.
"""

import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx, nn
from torch.fx import Node

from graph_quant._support.compat import torch_shapes
from graph_quant.graph.effects import is_pure, may_write
from graph_quant.graph.module import IS_SIDE
from graph_quant.graph.nodes import is_op


class Part(fx.GraphModule):
    """Only the passes read it, so it needs no code and no `state_dict`."""

    def recompile(self) -> Any:
        return None


def _is_barrier(node: Node) -> bool:
    if node.op in ("placeholder", "output") or may_write(node):
        return True
    values = [x.meta.get("val") for x in node.all_input_nodes]
    if is_op(node):
        return not is_pure(node)
    is_item = node.target is operator.getitem and is_op(node.all_input_nodes[0])
    is_size = isinstance(node.meta.get("val"), torch_shapes.SYMBOLIC) and all(
        isinstance(x, torch_shapes.SYMBOLIC) for x in values
    )
    is_made = isinstance(node.meta.get("val"), Tensor) and not values
    return not (is_size or is_made or (is_item and isinstance(values[0], list | tuple)))


def stretches(graph: fx.Graph, constants: dict[Node, Tensor]) -> Iterator[list[Node] | Node]:
    """Each part's nodes, and each node between the parts. Constants belong to neither."""
    part: list[Node] = []
    for node in graph.nodes:
        if node in constants:
            continue
        if _is_barrier(node):
            yield from [part, node] if part else [node]
            part = []
        else:
            part.append(node)


def cut_out(
    nodes: list[Node], constants: dict[Node, Tensor]
) -> tuple[Part, list[Node], list[Node]]:
    """The part, with the nodes that it takes and those that it gives."""
    inside, graph, part = set(nodes), fx.Graph(), Part(nn.Module(), fx.Graph())
    outer = [*dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)]
    inputs = [x for x in outer if x not in constants]
    outputs = [x for x in nodes if any(user not in inside for user in x.users)]
    copies = {x: graph.placeholder(x.name) for x in inputs}
    for x in (x for x in outer if x in constants):
        part.register_buffer(x.name, constants[x])
        copies[x] = graph.create_node("get_attr", x.name)
    for x, copy in copies.items():
        copy.meta["val"] = x.meta.get("val")
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[x] for x in outputs))
    part.graph = graph
    vars(part)[IS_SIDE] = True
    return part, inputs, outputs
