"""Lowers a graph to a program of native steps alone, which runs without torch.

Such a program takes and gives flat lists of tensors. Its interface says how those make up the
graph's own arguments and result.
"""

import inspect
import operator
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from graph_quant._support.errors import GraphQuantError, first_few
from graph_quant.graph import guards
from graph_quant.graph.effects import may_write
from graph_quant.graph.module import copy_graph
from graph_quant.graph.nodes import calls, dtype_of, is_op
from graph_quant.passes.guard_gradients import remove_gradient_guards
from graph_quant.passes.lower_to_program import call_method, call_module, lower_without_torch
from graph_quant.passes.skip_padding import pack_padding
from graph_quant.program.program import Program, Slot, Step, slots_in
from graph_quant.record import own_summary
from graph_quant_runtime.graph import Structure, as_constant
from graph_quant_runtime.program import Interface

_INPUT_GUARDS = (guards.check_tensor, guards.check_items, guards.check_constant)
_WAY_OUT = "Convert the array, or quantize again with such an example."


@dataclass(frozen=True)
class Standalone:
    """All that a .gq file holds."""

    program: Program
    weights: list[Tensor]
    interface: Interface
    # For a language model.
    drafts: Tensor | None = None


class NoProgram(GraphQuantError):
    """The error of a model that cannot run without torch. Its message is the reason alone."""


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _described(dtype: torch.dtype | None) -> dict[str, object]:
    """Describes an input's or an output's dtype. NumPy has no bfloat16, so float32 stands in."""
    if dtype == torch.bfloat16:
        return {"dtype": "float32", "torch_dtype": "bfloat16"}
    return {"dtype": dtype and dtype_name(dtype)}


class _Flattening:
    """Gives a graph one placeholder for each tensor, no guards of those, and a list as output."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._graph = module.graph
        self.inputs: list[dict[str, Any]] = []
        self.outputs: list[dict[str, Any]] = []
        self._leaves: list[Node] = []
        self._start = next(x for x in self._graph.nodes if x.op != "placeholder")
        ignored = own_summary(module).ignored
        placeholders = self._graph.find_nodes(op="placeholder")
        self.parameters = [*map(self._parameter, placeholders[: len(placeholders) - len(ignored)])]
        self.parameters += [{"name": x, "default": None, "value": {"ignored": 0}} for x in ignored]
        output = self._graph.output_node()
        self.result = self._result(output.args[0])
        output.args = (self._leaves,)
        for node in reversed(self._graph.nodes):
            if node in placeholders or calls(node, *_INPUT_GUARDS) or self._only_passes_on(node):
                self._graph.erase_node(node)

    def _only_passes_on(self, node: Node) -> bool:
        """Whether a node unpacks an argument or packs the result."""
        unpacks = calls(node, operator.getitem) and calls(node.args[0], guards.check_items)
        return unpacks or (isinstance(node.target, type) and not node.users)

    def _parameter(self, placeholder: Node) -> dict[str, object]:
        guard = next((x for x in placeholder.users if calls(x, *_INPUT_GUARDS)), None)
        name = str(guard.args[1] if guard else placeholder.target)
        has_default = placeholder.args and placeholder.args[0] is not inspect.Parameter.empty
        default = {"default": as_constant(placeholder.args[0])} if has_default else {}
        if guard is None and not placeholder.users:
            return {"name": name, **default, "value": {"ignored": 0}}
        # A traced graph has no guards, and knows nothing of its inputs.
        value = self._argument(placeholder) if guard else self._input(placeholder, name, None, None)
        return {"name": name, **default, "value": value}

    def _argument(self, node: Node) -> Structure:
        guard = next(x for x in node.users if calls(x, *_INPUT_GUARDS))
        _, name, *expected = guard.args
        if guard.target is guards.check_constant:
            return {"constant": as_constant(expected[0])}
        if guard.target is guards.check_tensor:
            return self._input(guard, str(name), *expected)
        return {"items": [(item.args[1], self._argument(item)) for item in guard.users]}

    def _input(self, node: Node, name: str, dtype: Any, sizes: Any) -> Structure:
        index = len(self.inputs)
        shape = sizes and [None if size < 0 else size for size in sizes]
        self.inputs.append({"name": name, **_described(dtype), "shape": shape})
        with self._graph.inserting_before(self._start):
            placeholder = self._graph.placeholder(f"gq_input_{index}")
        placeholder.meta = dict(node.meta)
        node.replace_all_uses_with(placeholder)
        return {"array": index}

    def _result(self, value: Any) -> Structure:
        if isinstance(value, Node) and isinstance(value.target, type):
            kind = "record" if issubclass(value.target, tuple) else "dict"
            return {kind: [(key, self._result(item)) for key, item in value.kwargs.items()]}
        if isinstance(value, Node):
            self._leaves.append(value)
            self.outputs.append(_described(dtype_of(value)))
            return {"array": len(self._leaves) - 1}
        if isinstance(value, Mapping):
            return {"dict": [(key, self._result(item)) for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"list" if isinstance(value, list) else "tuple": [*map(self._result, value)]}
        return {"constant": as_constant(value)}


def _op_name(step: Step, program: Program) -> str:
    if step.op is call_module:
        return f"the module {program.weights[step.args[0]]}"
    if step.op is call_method:
        return f"Tensor.{step.args[0]}"
    return str(step.op if hasattr(step.op, "overloadpacket") else getattr(step.op, "__name__", ""))


def _refuse_python_steps(program: Program) -> None:
    steps = [step for step in program.steps if not step.is_native]
    # What only unpacks or measures another op's result is rarely the cause.
    causes = [x for x in steps if x.op is not operator.getitem and not x.is_guard] or steps
    causes = [x for x in causes if not any(slot.is_size for slot in x.results)] or causes
    if names := [*dict.fromkeys(_op_name(step, program) for step in causes)]:
        raise NoProgram(f"the runtime has no native step for {first_few(names, 5)}")


def _with_checked_inputs(program: Program, flat: _Flattening) -> Program:
    """Adds a guard for each input, and the casts between float32 and bfloat16."""
    used = [*program.inputs, *program.weights, *slots_in([x.results for x in program.steps])]
    next_index = max(slot.index for slot in used) + 1
    inputs: dict[Slot, str] = {}
    outputs: list[Slot] = []
    before, after = [], []
    for slot, known in zip(program.inputs, flat.inputs, strict=True):
        given = Slot(next_index + len(inputs)) if "torch_dtype" in known else slot
        inputs[given] = known["name"]
        if known["dtype"]:
            sizes = [-1 if size is None else size for size in known["shape"] or ()]
            shape = ", ".join("*" if size < 0 else str(size) for size in sizes)
            expected = f"{known['name']} must be {known['dtype']} of shape ({shape})"
            operands = given, getattr(torch, known["dtype"]), sizes, expected, _WAY_OUT
            before.append(Step("check_tensor", operands, is_guard=True))
        if given != slot:
            before.append(Step("to", (given, torch.bfloat16), results=(slot,)))
    for slot, known in zip(program.outputs, flat.outputs, strict=True):
        outputs.append(
            Slot(next_index + len(inputs) + len(outputs)) if "torch_dtype" in known else slot
        )
        if outputs[-1] != slot:
            after.append(Step("to", (slot, torch.float32), results=(outputs[-1],)))
    return replace(program, inputs=inputs, steps=(*before, *program.steps, *after), outputs=outputs)


def standalone(module: fx.GraphModule) -> Standalone:
    """Returns a graph's program for the runtime, or raises `NoProgram`."""
    module = copy_graph(module)
    graph, record = module.graph, own_summary(module)
    if writer := next(filter(may_write, graph.nodes), None):
        name = writer.target if is_op(writer) else writer.name
        raise NoProgram(f"it changes its state, an input or another tensor in place, by {name}")
    if (record.config or {}).get("skip_padding"):
        pack_padding(graph)
    remove_gradient_guards(graph)
    flat = _Flattening(module)
    program = lower_without_torch(graph)
    _refuse_python_steps(program)
    interface = {
        "kind": "graph",
        "labels": record.labels,
        "inputs": flat.inputs,
        "outputs": flat.outputs,
        "parameters": flat.parameters,
        "result": flat.result,
    }
    weights = [operator.attrgetter(name)(module) for name in program.weights.values()]
    return Standalone(_with_checked_inputs(program, flat), weights, interface)
