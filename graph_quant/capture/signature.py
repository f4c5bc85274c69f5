"""Gives a graph the model's own signature, with a check of every input."""

import inspect
import operator
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from graph_quant._support.tensors import axis_order, in_order
from graph_quant.capture.call import Call, Leaf, Record
from graph_quant.graph.guards import check_constant, check_items, check_tensor
from graph_quant.graph.keywords import safe_name
from graph_quant.graph.nodes import arguments
from graph_quant.record import InputRecord, attach_summary, own_summary

# `typing`'s older spellings, which FX and TorchScript both read.
_GENERICS: dict[str, Any] = {
    name: getattr(typing, name.capitalize()) for name in ("tuple", "list", "dict", "optional")
}


def _annotation(value: object) -> Any:
    if isinstance(value, Tensor):
        return Tensor
    if isinstance(value, tuple) and value:
        return _GENERICS["tuple"][tuple(map(_annotation, value))]
    if isinstance(value, list | Mapping):
        kinds = set(map(_annotation, value.values() if isinstance(value, Mapping) else value))
        item = kinds.pop() if len(kinds) == 1 else Any
        if isinstance(value, list):
            return _GENERICS["list"][item]
        first_key = next(iter(value), "")
        return _GENERICS["dict"][type(first_key), item]
    return Any


def add_inputs(graph: Graph, call: Call, sizes: Mapping[str, list[int]]) -> list[Node]:
    """Adds the placeholders and their guards, and returns a node for each of `call.tensors`."""
    placeholders = []
    optional = False
    for parameter in call.parameters:
        annotation = _annotation(parameter.value)
        default = parameter.default
        optional = optional or default is not inspect.Parameter.empty
        if optional and annotation is not Any:
            annotation, default = _GENERICS["optional"][annotation], None
        elif optional and default is inspect.Parameter.empty:
            # Python allows no required parameter here, so leaving it out must fail its check.
            default = "" if parameter.value is None else None
        placeholders.append(graph.placeholder(safe_name(parameter.name), annotation, default))

    tensors: dict[str, Node] = {}

    def check(node: Node, value: Any, name: str) -> None:
        if isinstance(value, Tensor):
            expected = (name, value.dtype, sizes[name])
            tensors[name] = graph.call_function(check_tensor, (node, *expected))
        elif isinstance(value, Mapping | list | tuple):
            items = dict(value) if isinstance(value, Mapping) else dict(enumerate(value))
            checked = graph.call_function(check_items, (node, name, [*items]))
            for key in items:
                item = graph.call_function(operator.getitem, (checked, key))
                check(item, items[key], f"{name}[{key!r}]")
        else:
            graph.call_function(check_constant, (node, name, value))

    for parameter, placeholder in zip(call.parameters, placeholders, strict=True):
        check(placeholder, parameter.value, parameter.name)
    return [tensors[name] for name in call.names]


def ignore_keywords(module: GraphModule, names: Sequence[str]) -> None:
    """Lets a captured graph take these tensors too. Its model must not read them."""
    for name in names:
        with module.graph.inserting_after(module.graph.find_nodes(op="placeholder")[-1]):
            module.graph.placeholder(safe_name(name), _GENERICS["optional"][Tensor], None)
    module.recompile()
    record = own_summary(module)
    record.ignored = list(names)
    attach_summary(module, record)


def build_output(graph: Graph, structure: object, leaves: list[Node]) -> Any:
    if isinstance(structure, Leaf):
        return leaves[structure.index]
    if isinstance(structure, Record):
        fields = build_output(graph, structure.fields, leaves)
        return graph.call_function(structure.kind, (), fields)
    if isinstance(structure, dict):
        return {key: build_output(graph, item, leaves) for key, item in structure.items()}
    if isinstance(structure, list | tuple):
        return type(structure)(build_output(graph, item, leaves) for item in structure)
    return structure


def describe_input(name: str, dtype: torch.dtype, sizes: Sequence[int]) -> InputRecord:
    shape = [None if size < 0 else size for size in sizes]
    return {"name": name, "dtype": str(dtype).removeprefix("torch."), "shape": shape}


def describe_inputs(graph: Graph) -> list[InputRecord]:
    checks = map(arguments, graph.find_nodes(op="call_function", target=check_tensor))
    return [describe_input(check["name"], check["dtype"], check["sizes"]) for check in checks]


def describe_example(call: Call, tensors: Sequence[Tensor]) -> dict[str, Any]:
    """Returns the call as JSON, with shapes in place of tensors. `example_inputs` reads it."""

    def describe(value: object) -> dict[str, object]:
        if isinstance(value, Tensor):
            return {"tensor": [str(value.dtype), list(value.shape), axis_order(value)]}
        if isinstance(value, Mapping):
            return {"dict": [[key, describe(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": list(map(describe, value))}
        if isinstance(value, torch.dtype | torch.device):
            return {type(value).__name__: str(value)}
        return {"value": value}

    described: dict[str, Any] = call.run(lambda *args, **kwargs: describe((args, kwargs)), tensors)
    return described


def example_inputs(described: dict[str, Any]) -> Any:
    """Returns (args, kwargs) of the described shapes, filled with zeros."""
    ((kind, content),) = described.items()
    if kind == "tensor":
        # Older records have no order.
        dtype, shape, *order = content
        zeros = torch.zeros(shape, dtype=example_inputs({"dtype": dtype}))
        return in_order(zeros, order[0]) if order else zeros
    if kind == "dict":
        return {key: example_inputs(item) for key, item in content}
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(map(example_inputs, content))
    if kind == "dtype":
        return getattr(torch, content.removeprefix("torch."))
    return torch.device(content) if kind == "device" else content
