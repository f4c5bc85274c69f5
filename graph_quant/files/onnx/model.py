"""Turns a quantized graph into an ONNX model, through torch's exporter."""

import copy
import dataclasses
from typing import Any

import torch
from torch import Tensor, fx, nn

from graph_quant._support.compat import torch_export
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant.capture.call import Call, named_tensors
from graph_quant.capture.export import dynamic_sizes
from graph_quant.capture.signature import example_inputs
from graph_quant.files.onnx import operators
from graph_quant.files.onnx.rewriting import rewrite_for_onnx
from graph_quant.graph.editing import find
from graph_quant.graph.effects import write_backs
from graph_quant.graph.guards import check_sizes, shape_message
from graph_quant.graph.keywords import safe_keywords
from graph_quant.graph.layers import stored_weight
from graph_quant.graph.module import CapturedModule
from graph_quant.graph.nodes import arguments
from graph_quant.passes._merging import LINEARS, layers_in
from graph_quant.record import RECORD_KEY, summary


class _Flat(nn.Module):
    """Takes and gives tensors alone, and keeps the graph's conditions on sizes."""

    def __init__(self, module: fx.GraphModule, call: Call, names: list[str]) -> None:
        """Each call puts its outputs' names in `names`."""
        super().__init__()
        checks = find(module, check_sizes)
        rules = [
            (arguments(node)["rule"], shape_message(arguments(node)["condition"]))
            for node in checks
        ]
        for node in checks:
            module.graph.erase_node(node)
        module.recompile()
        self.model = module

        def run(*tensors: Tensor) -> tuple[Tensor, ...]:
            outputs = named_tensors(call.run(self.model, tensors))
            (first, *rest), names[:] = outputs.values(), outputs
            return operators.guarded(first, [*tensors], rules), *rest

        self.run = run

    def forward(self, *tensors: Tensor) -> object:
        return self.run(*tensors)


def _check_can_export(module: CapturedModule) -> None:
    layers = (layer for node in find(module, *LINEARS) for layer in layers_in(node))
    if any(stored_weight(layer) is None for layer in layers):
        raise GraphQuantError(
            "this graph is from a pickle that does not record its schemes, which an .onnx file "
            "needs; load its state_dict into a new result of quantize"
        )
    if write_backs(module.graph):
        raise GraphQuantError(
            "this model changes its state or its inputs, which an ONNX model cannot; "
            "pass the state in and return it, or save the model as .pt"
        )
    if (dtype := summary(module).dtype) != torch.float32:
        raise GraphQuantError(
            f"ONNX Runtime lacks ops for {dtype} on the CPU; quantize the model in float32"
        )


def _label(model: Any, inputs: list[str], outputs: list[str]) -> None:
    """Also drops the exporter's notes, which name the folders of this machine."""
    from onnx_ir import Shape
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass

    for node in model.graph.all_nodes():
        node.name = node.metadata_props.get(operators.NAME, node.name)
    ClearMetadataAndDocStringPass()(model)
    graph = model.graph
    for value in (
        *graph.inputs,
        *graph.initializers.values(),
        *(x for node in graph.all_nodes() for x in node.outputs),
    ):
        value.metadata_props.clear()
    outputs = [f"{name}_out" if name in inputs else name for name in outputs]
    for value, name in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        value.name = name
    NameFixPass()(model)
    # The exporter names a size that it has fixed after its value, and so nothing would check it.
    for value in graph.inputs:
        value.shape = Shape(
            [int(str(size)) if str(size).isdigit() else size for size in value.shape]
        )


def to_onnx(module: CapturedModule) -> Any:
    _check_can_export(module)
    record = summary(module)
    assert record.example is not None
    args, kwargs = example_inputs(record.example)
    call = Call(module, args, safe_keywords(kwargs))
    names: list[str] = []
    flat = _Flat(rewrite_for_onnx(copy.copy(module)), call, names)
    sizes = (tuple(map(dynamic_sizes, call.tensors)),)
    try:
        with torch_export.exporting():
            program = torch.export.export(
                flat, tuple(call.tensors), dynamic_shapes=sizes, strict=False
            )
            model = torch.onnx.export(program, dynamo=True, verbose=False).model  # type: ignore[union-attr]
    except Exception as error:
        cause = error
        while isinstance(cause.__cause__, Exception):
            cause = cause.__cause__
        raise GraphQuantError(
            f"this model has no ONNX form ({first_line(cause)[:300]}); save it as .pt"
        ) from error
    _label(model, [one["name"] for one in record.inputs], names)
    model.metadata_props[RECORD_KEY] = dataclasses.replace(record, portable=True).to_json()
    return model
