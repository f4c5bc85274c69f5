"""Gives the products of a mixture's experts one spelling, and finds their routers."""

import dataclasses

from torch.fx import GraphModule, Node

from graph_quant._support.compat import torch_ops
from graph_quant.graph.constants import constant_of, origin_of
from graph_quant.graph.editing import Builder, find, replace
from graph_quant.graph.effects import changing_constants
from graph_quant.graph.nodes import arguments, aten, calls, is_op
from graph_quant.ops import ops, stock_ops
from graph_quant.ops.experts import GROUPED_PRODUCTS

EXPERTS = (stock_ops.experts, ops.experts.default)
_PRODUCTS = (aten.linear.default, ops.linear.default, *EXPERTS)


def _stored_weight(operand: Node) -> tuple[Node, bool]:
    """With whether it holds its inputs first, as the product takes them."""
    if calls(operand, aten.transpose.int):
        given = arguments(operand)
        if {given["dim0"] % 3, given["dim1"] % 3} == {1, 2}:
            return operand.all_input_nodes[0], False
    return operand, True


def _respelled(node: Node, changing: set[Node]) -> Node | None:
    x, operand, ends, *others = arguments(node).values()
    source, is_transposed = _stored_weight(operand)
    weight = constant_of(source)
    if weight is None or weight.dim() != 3 or ends is None or any(others) or source in changing:
        return None
    origin, builder, count = origin_of(source), Builder(node), len(weight)
    if origin.place is None or origin.place.shape != weight.shape:
        return None
    place = dataclasses.replace(origin.place, transposed=is_transposed, experts=count)
    matrix = (weight.mT if is_transposed else weight).flatten(0, 1)
    constant = builder.constant(matrix, dataclasses.replace(origin, place=place))
    call = builder.call
    # The rows are sorted by expert, and `ends` says where those of each end.
    rows = call(aten.arange.default, call(aten.sym_size.int, x, 0))
    is_past_end = call(aten.ge.Tensor, call(aten.unsqueeze.default, rows, 1), ends)
    indices = call(aten.sum.dim_IntList, is_past_end, [1], True)
    y = call(stock_ops.experts, call(aten.unsqueeze.default, x, 1), constant, None, count, indices)
    return call(aten.select.int, y, 1, 0)


def respell_grouped_products(module: GraphModule) -> None:
    for node in list(filter(is_op, module.graph.nodes)):
        is_grouped = torch_ops.overload_packet_name(node.target)[1] in GROUPED_PRODUCTS
        if is_grouped and (product := _respelled(node, changing_constants(module))) is not None:
            replace(node, product)


def routers_in(module: GraphModule) -> set[Node]:
    """The float linears from whose results the experts' indices come."""
    waiting = [arguments(node)["indices"] for node in find(module, *EXPERTS)]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if not calls(node, aten.sym_size.int, *_PRODUCTS):
            waiting += (sources := set(node.all_input_nodes) - seen)
            seen |= sources
    counts = {arguments(node)["count"] for node in find(module, *EXPERTS)}
    linears = (node for node in seen if calls(node, aten.linear.default))
    weights = {node: constant_of(arguments(node)["weight"]) for node in linears}
    return {
        node for node, weight in weights.items() if weight is not None and len(weight) in counts
    }
