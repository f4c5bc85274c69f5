"""Exports a quantized graph as an ExportedProgram with dynamic shapes."""

import functools
import inspect
import operator
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from graph_quant._support.calls import Args, Function, Kwargs
from graph_quant._support.compat import torch_export, torch_trees
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.quiet import quietly
from graph_quant.capture.call import map_tensors
from graph_quant.capture.export import dynamic_sizes
from graph_quant.capture.signature import example_inputs
from graph_quant.graph.editing import spell_out
from graph_quant.graph.guards import check_items, overlap_message
from graph_quant.graph.keywords import accept_keywords, safe_keywords, safe_name
from graph_quant.graph.module import with_own_state
from graph_quant.graph.nodes import arguments, aten, calls
from graph_quant.record import Summary, own_summary


class _OverlapGuards:
    """A writer of nodes, in stock ops, that refuse inputs which share memory.

    They go into the finished program. Export takes every input for a dense tensor of its own, so it
    would fold such a check away.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._spans: dict[Node, tuple[Node, Node, Node]] = {}

    def _call(self, value: object, target: Function, *args: Any) -> Node:
        """Adds a node. `value` only tells the serializer the result's type."""
        node = self._graph.call_function(target, args)
        node.meta["val"] = value
        return node

    def _number(self, target: Function, *args: object) -> Node:
        return self._call(0, target, *args)

    def _flag(self, target: Function, *args: object) -> Node:
        return self._call(True, target, *args)

    def _span(self, x: Node) -> tuple[Node, Node, Node]:
        """Returns an empty view of a tensor's storage, and its start and end there, in bytes."""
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
        storage, start, end = self._span(written)
        other_storage, other_start, other_end = self._span(other)
        is_same_storage = self._flag(aten.is_set_to.default, storage, other_storage)
        is_apart = self._flag(torch.sym_not, is_same_storage)
        for left, right in ((end, other_start), (other_end, start)):
            is_apart = self._flag(operator.or_, is_apart, self._flag(operator.le, left, right))
        self._call(None, aten._assert_scalar.default, is_apart, overlap_message(written.name))


def _redirect_writes(graph: fx.Graph, inputs: list[Node]) -> list[Node]:
    """Aims each write at the input itself, and returns the inputs that are written to.

    Export does not tell the example from its `contiguous()`, which for another input is a copy.
    """
    written = []
    for write in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target = write.args[0]
        while calls(target, aten.contiguous.default):
            target = target.args[0]
        if target in inputs:
            write.update_arg(0, target)
            written.append(target)
    return written


def _guard_written_inputs(program: torch.export.ExportedProgram) -> None:
    graph = program.graph
    names = program.graph_signature.user_inputs
    placeholders = graph.find_nodes(op="placeholder")
    inputs = [x for x in placeholders if x.name in names and isinstance(x.meta["val"], Tensor)]
    guards = _OverlapGuards(graph)
    with graph.inserting_before(placeholders[-1].next):
        for target in _redirect_writes(graph, inputs):
            for other in inputs:
                if other is not target:
                    guards.assert_apart(target, other)
    program.graph_module.recompile()


def _safe_key(key: Any) -> Any:
    """Escapes a key of a program's inputs, which torch writes into source as it is."""
    is_plain = not isinstance(key, str) or re.fullmatch(r"[\w .-]*", key, re.ASCII)
    return key if is_plain else safe_name(key)


def _with_safe_keys(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {_safe_key(key): _with_safe_keys(item) for key, item in value.items()}
    return type(value)(map(_with_safe_keys, value)) if type(value) in (list, tuple) else value


def without_keywords(
    names: list[str], _: object, args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs]:
    return args, {name: value for name, value in kwargs.items() if name not in names}


def module_of(program: torch.export.ExportedProgram, record: Summary | None) -> fx.GraphModule:
    """Returns a program's module, which takes the model's own keywords and keys."""
    with quietly():
        module = program.module()
    if record and record.example and record.format_version >= 2:
        example = example_inputs(record.example)
        _, spec = torch_trees.tree_flatten(example)
        _, safe_spec = torch_trees.tree_flatten(_with_safe_keys(example))
        if safe_spec != spec:
            hook = lambda _, args, kwargs: _with_safe_keys((args, kwargs))  # noqa: E731
            module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
        accept_keywords(module, safe_keywords(example[1]))
        if record.ignored:
            drop = functools.partial(without_keywords, record.ignored)
            module.register_forward_pre_hook(drop, prepend=True, with_kwargs=True)
    return module


def _with_plain_outputs(module: fx.GraphModule) -> fx.GraphModule:
    """Returns a copy that gives tuples and dicts, as the loader may lack the model's classes."""
    plain = with_own_state(module)
    for node in list(plain.graph.nodes):
        if isinstance(node.target, type):
            is_tuple = issubclass(node.target, tuple)
            spell_out(node, tuple(node.kwargs.values()) if is_tuple else node.kwargs)
        elif calls(node, check_items):
            node.update_arg(2, [*map(_safe_key, arguments(node)["keys"])])
        elif calls(node, operator.getitem) and calls(node.args[0], check_items):
            node.update_arg(1, _safe_key(node.args[1]))
    plain.recompile()
    return plain


def _with_omitted_last(module: fx.GraphModule, args: Args, kwargs: Kwargs) -> fx.GraphModule:
    """Moves the inputs that the example omits to the end, since export binds them by position."""
    inputs = module.graph.find_nodes(op="placeholder")
    for node in reversed(inputs[len(args) : -1]):
        if node.target not in kwargs:
            inputs[-1].append(node)
    module.recompile()
    return module


def export_graph(module: fx.GraphModule) -> torch.export.ExportedProgram:
    example = own_summary(module).example
    assert example is not None
    args, kwargs = _with_safe_keys(example_inputs(example))
    # A format-1 record may have them in another order than the signature, which export would swap.
    order = inspect.signature(module.forward).parameters
    kwargs = safe_keywords(kwargs)
    kwargs = {name: kwargs[name] for name in order if name in kwargs}
    sizes: Any = torch.export.ShapesCollection()

    def mark_dynamic(tensor: Tensor, name: str) -> None:
        sizes[tensor] = dynamic_sizes(tensor)

    map_tensors((args, kwargs), mark_dynamic, "")
    try:
        with torch_export.exporting():
            plain = _with_omitted_last(_with_plain_outputs(module), args, kwargs)
            program = torch.export.export(plain, args, kwargs, dynamic_shapes=sizes, strict=False)
    except Exception as error:
        raise GraphQuantError(
            f"torch.export fails on this model ({first_line(error)}); save it as TorchScript, "
            "under a name that does not end in .pt2"
        ) from error
    torch_export.drop_layout_guards(program)
    _guard_written_inputs(program)
    returned = program.graph.output_node().args[0]
    if strings := [x for x in torch_trees.tree_flatten(returned)[0] if isinstance(x, str)]:
        raise GraphQuantError(
            f"the model returns the string {strings[0]!r}, and torch cannot open a .pt2 file that "
            "does; save it as TorchScript, under a name that does not end in .pt2"
        )
    return program
