"""Copies an exported graph's nodes into ours, flattening its wrappers."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node
from torch.fx.node import Argument

from graph_quant._support.calls import Args, Kwargs
from graph_quant._support.errors import GraphQuantError
from graph_quant.capture.export import PREFIX
from graph_quant.capture.export_repairs import REAL_OPS
from graph_quant.graph.constants import add_constant, attribute, constant_of, origin_of
from graph_quant.graph.editing import Builder, infer_value, tidy
from graph_quant.graph.effects import STRIDE_READERS, may_be_view
from graph_quant.graph.module import Branch, CapturedModule
from graph_quant.graph.nodes import (
    aten,
    dtype_of,
    function_of,
    is_op,
    module_path,
    order_at,
    set_module_path,
)
from graph_quant.graph.origins import Origin

_NUMBER_CASTS = {torch.SymInt: torch.sym_int, torch.SymFloat: torch.sym_float}


def source_name(exported_name: str) -> str:
    return "" if exported_name == PREFIX else exported_name.removeprefix(f"{PREFIX}.")


def empty_module() -> CapturedModule:
    return CapturedModule(nn.Module(), fx.Graph()).eval()


def add_tensor(module: CapturedModule, tensor: Tensor, origin: Origin) -> Node:
    return module.graph.get_attr(add_constant(module, tensor, origin))


def copy_body(
    module: CapturedModule,
    exported: fx.GraphModule,
    inputs: Sequence[object],
    autocast: bool = False,
) -> Any:
    """Appends the nodes of `exported`, which reads `inputs`, and returns its result."""
    copies: dict[Node, Any] = {}
    for node, given in zip(exported.graph.find_nodes(op="placeholder"), inputs, strict=True):
        copies[node] = given
        if isinstance(given, Node) and "val" in node.meta:
            given.meta.setdefault("val", node.meta["val"])
    for node in exported.graph.nodes:
        if node.op == "get_attr":
            value = attribute(exported, node.target)
            copies[node] = (
                add_tensor(module, value, Origin(node.name)) if isinstance(value, Tensor) else value
            )
        elif node.op != "placeholder":
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            if node.op == "output":
                return args[0]
            copies[node] = _copy_call(module, node, args, kwargs, autocast)
    raise AssertionError("a graph ends in its output")


def _copy_call(
    module: CapturedModule, node: Node, args: Args, kwargs: Kwargs, autocast: bool
) -> Any:
    target = function_of(node)
    name = getattr(target, "__name__", "")
    if target is operator.getitem and not isinstance(args[0], Node):
        return args[0][args[1]]
    if target is aten._assert_tensor_metadata.default:
        return None
    if name == "wrap_with_set_grad_enabled":
        return copy_body(module, args[1], args[2:], autocast)
    if name == "wrap_with_autocast":
        return copy_body(module, args[4], args[5:], args[2] if args[0] == "cpu" else autocast)
    if name == "cond":
        copy = _add_branch(module, *args)
    elif any(isinstance(arg, nn.Module) for arg in args):
        raise GraphQuantError(
            f"cannot capture the model as a graph: it uses the control-flow op {name}. "
            "Use graph_quant.quantize_dynamic, which needs no capture."
        )
    else:
        if autocast and is_op(node) and not may_be_view(node):
            args, kwargs = _cast_like_result(module.graph, node, (args, kwargs))
        if target in STRIDE_READERS and (order := order_at(node.args[0])) is not None:
            end = module.graph.output(None)
            args = (Builder(end).in_order(args[0], order), *args[1:])
            module.graph.erase_node(end)
        copy = module.graph.call_function(REAL_OPS.get(target, target), args, kwargs)
    if (path := module_path(node)) is not None:
        set_module_path(copy, source_name(path))
    if "val" in node.meta:
        copy.meta["val"] = node.meta["val"]
    # TorchScript must be told which kind of number comes out.
    if target is aten.item.default and (cast := _NUMBER_CASTS.get(type(node.meta.get("val")))):
        copy = module.graph.call_function(cast, (copy,))
        copy.meta["val"] = node.meta["val"]
    return copy


def _cast_like_result(graph: fx.Graph, node: Node, arguments: Any) -> Any:
    """Spells out autocast's casts: each op there ran in the dtype of its result."""
    dtype = dtype_of(node)

    def cast(source: Node) -> Node:
        given = dtype_of(source)
        if not (dtype and given and dtype.is_floating_point and given.is_floating_point):
            return source
        if given == dtype:
            return source
        infer_value(result := graph.call_function(aten.to.dtype, (source, dtype)))
        return result

    return fx.map_arg(arguments, cast)


def _add_branch(
    module: CapturedModule,
    condition: Argument,
    then: fx.GraphModule,
    otherwise: fx.GraphModule,
    operands: Sequence[Any],
) -> Node:
    """Weights move inside the sides, where the passes see them as constants."""
    weights = [
        None if constant_of(x) is None or origin_of(x).is_state else constant_of(x)
        for x in operands
    ]
    variables = [x for x, weight in zip(operands, weights, strict=True) if weight is None]

    def build_side(exported: fx.GraphModule) -> CapturedModule:
        side = empty_module()
        kinds = [Tensor if dtype_of(variable) else int for variable in variables]
        placeholders = iter([side.graph.placeholder(f"x{i}", kind) for i, kind in enumerate(kinds)])
        inputs = [
            next(placeholders) if weight is None else add_tensor(side, weight, origin_of(operand))
            for operand, weight in zip(operands, weights, strict=True)
        ]
        side.graph.output(tuple(copy_body(side, exported, inputs)))
        tidy(side)
        return side

    name = f"branch_{len(list(module.children()))}"
    module.add_module(name, Branch(build_side(then), build_side(otherwise)))
    return module.graph.call_module(name, (condition, *variables))
