"""Assembles our module from one export: signature, checks, constants, body and output."""

from typing import Any

from torch import Tensor
from torch.export.graph_signature import InputKind
from torch.fx import Node

from graph_quant._support.errors import GraphQuantError
from graph_quant._support.tensors import identity
from graph_quant.capture.body import add_tensor, copy_body, empty_module, source_name
from graph_quant.capture.call import Call
from graph_quant.capture.conditions import ShapeChecks, assumed_conditions, dynamic_axes
from graph_quant.capture.export import Exported
from graph_quant.capture.signature import add_inputs, build_output
from graph_quant.graph.constants import constant_of
from graph_quant.graph.editing import tidy
from graph_quant.graph.effects import Memory
from graph_quant.graph.nodes import aten, shape_of
from graph_quant.graph.origins import Origin


class Assembly:
    def __init__(self, exported: Exported, call: Call, origins: dict[str, Origin]) -> None:
        program, self.module = exported.program, empty_module()
        graph = self.module.graph
        specs = program.graph_signature.input_specs
        placeholders = program.graph.find_nodes(op="placeholder")
        exported_inputs = [
            node
            for node, spec in zip(placeholders, specs, strict=True)
            if spec.kind is InputKind.USER_INPUT
        ]
        self.axes = list(dynamic_axes(exported_inputs).values())
        sizes = {
            name: [size if isinstance(size, int) else -1 for size in shape_of(node) or ()]
            for name, node in zip(call.names, exported_inputs, strict=True)
        }
        checked = add_inputs(graph, call, sizes)
        self.checks = ShapeChecks(self.module, checked, call.names)
        for condition in assumed_conditions(program, exported_inputs):
            self.checks.require(condition)

        # Export drops a `contiguous()` that the example did not need.
        dense = [graph.call_function(aten.contiguous.default, (node,)) for node in checked]
        users_inputs, tensors = iter(dense), {**program.state_dict, **program.constants}
        by_identity: dict[Any, Node] = {}

        def add_input(spec: Any) -> Node:
            if spec.kind is InputKind.USER_INPUT:
                return next(users_inputs)
            tensor = tensors.get(spec.target)
            if not isinstance(tensor, Tensor):
                raise GraphQuantError(
                    f"cannot capture the model as a graph: {spec.target or spec.kind.name} is "
                    "not a tensor. Use graph_quant.quantize_dynamic, which needs no capture."
                )
            if identity(tensor) not in by_identity:
                name = source_name(spec.target)
                origin = origins.get(name) or Origin(name)
                by_identity[identity(tensor)] = add_tensor(self.module, tensor, origin)
            return by_identity[identity(tensor)]

        leaves = copy_body(self.module, program.graph_module, [add_input(spec) for spec in specs])
        graph.output(build_output(graph, exported.output_structure, list(leaves)))
        self._protect_written_tensors(checked, dense)
        tidy(self.module)

    def _protect_written_tensors(self, checked: list[Node], dense: list[Node]) -> None:
        graph = self.module.graph
        memory = Memory(graph)
        for given, copy in zip(checked, dense, strict=True):
            given.meta.update(copy.meta)
            # A write must reach the caller's own tensor.
            if not memory.is_stable(copy):
                copy.replace_all_uses_with(given)
        written = [node for node in graph.find_nodes(op="get_attr") if not memory.is_stable(node)]
        for node in written:
            tensor = constant_of(node)
            assert tensor is not None
            setattr(self.module, str(node.target), tensor.clone())
        self.module.meta["graph_quant.writes_buffers"] = bool(written)
