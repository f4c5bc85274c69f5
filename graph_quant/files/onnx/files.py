"""Exports a quantized graph as ONNX, and writes, checks and reads such files."""

import copy
import dataclasses
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn

from graph_quant._support.compat import torch_export
from graph_quant._support.errors import GraphQuantError, first_line, required
from graph_quant.capture.call import Call, map_tensors, named_tensors
from graph_quant.capture.export import dynamic_sizes
from graph_quant.files.lowering import (
    agrees_roughly,
    example_call,
    lowerable,
    reference_run,
    with_known_shapes,
)
from graph_quant.files.onnx import operators
from graph_quant.files.onnx.rewriting import rewrite_for_onnx
from graph_quant.files.storage.files import locked, real_path, scratch_folder
from graph_quant.files.storage.folders import settle, switch
from graph_quant.files.storage.ownership import has_record, not_ours, onnx_metadata
from graph_quant.files.streams import File, is_replaceable, name_of, write_atomically
from graph_quant.graph.editing import find
from graph_quant.graph.effects import write_backs
from graph_quant.graph.guards import check_sizes, shape_message
from graph_quant.graph.module import CapturedModule
from graph_quant.graph.nodes import arguments
from graph_quant.graph.weights import stored_weight
from graph_quant.ops import LINEARS
from graph_quant.passes._linears import layers_in
from graph_quant.record import RECORD_KEY, Summary, attach_summary, summary

# Protobuf stops at 2 GB, and the nodes need room too.
MOST_EMBEDDED_BYTES = 2**31 - 2**27


class _Flat(nn.Module):
    """A graph that takes and returns only tensors, and keeps its size guards.

    Each call puts the names of its outputs in `names`.
    """

    def __init__(self, module: fx.GraphModule, call: Call, names: list[str]) -> None:
        super().__init__()
        rules = []
        for node in find(module, check_sizes):
            given = arguments(node)
            rules.append((given["rule"], shape_message(given["condition"])))
            module.graph.erase_node(node)
        module.recompile()
        self.model = module

        def run(*tensors: Tensor) -> tuple[Tensor, ...]:
            outputs = named_tensors(call.run(self.model, tensors))
            names[:] = outputs.keys()
            first, *rest = outputs.values()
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
    """Names the inputs and outputs, and drops the exporter's notes, which name local folders."""
    from onnx_ir import Shape
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass, NameFixPass

    for node in model.graph.all_nodes():
        node.name = node.metadata_props.get(operators.NAME, node.name)
    ClearMetadataAndDocStringPass()(model)
    graph = model.graph
    results = (x for node in graph.all_nodes() for x in node.outputs)
    for value in (*graph.inputs, *graph.initializers.values(), *results):
        value.metadata_props.clear()
    outputs = [f"{name}_out" if name in inputs else name for name in outputs]
    for value, name in zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=True):
        value.name = name
    NameFixPass()(model)
    # The exporter names a size that it has fixed after its value, and so nothing would check it.
    for value in graph.inputs:
        sizes = [int(str(size)) if str(size).isdigit() else size for size in value.shape]
        value.shape = Shape(sizes)


def _to_onnx(module: CapturedModule) -> Any:
    _check_can_export(module)
    record = summary(module)
    call = example_call(module)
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


class Session(nn.Module):
    """An ONNX Runtime session that takes the arguments of the graph that it was saved from."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        runtime = required("onnxruntime", "an .onnx file", "onnx")
        runtime.disable_telemetry_events()
        options = runtime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # Fatal errors only.
        self._session = runtime.InferenceSession(os.fspath(path), options, ["CPUExecutionProvider"])
        metadata = self._session.get_modelmeta().custom_metadata_map
        attach_summary(self, Summary.from_json(metadata[RECORD_KEY]))

    def forward(self, *args: object, **kwargs: object) -> dict[str, Tensor]:
        tensors: list[Tensor] = []
        named: dict[str, Tensor] = {}
        map_tensors(args, lambda x, _: tensors.append(x), "")
        for keyword, value in kwargs.items():
            map_tensors(value, lambda x, name: named.setdefault(name, x), keyword)
        named |= zip((x.name for x in self._session.get_inputs()), tensors, strict=False)
        try:
            arrays = {name: x.numpy(force=True) for name, x in named.items()}
            results = self._session.run(None, arrays)
        except Exception as error:
            raise GraphQuantError(f"ONNX Runtime refuses the input: {first_line(error)}") from error
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, map(torch.from_numpy, results), strict=True))


def _check(module: fx.GraphModule, path: Path) -> None:
    reference = reference_run(module, example_call(module))
    try:
        session = Session(path)
        if reference:
            tensors, expected = reference
            outputs = [x for x in expected.leaves if isinstance(x, Tensor)]
            if not all(map(agrees_roughly, outputs, session(*tensors).values())):
                raise GraphQuantError("it gives other outputs")
    except Exception as error:
        raise GraphQuantError(
            f"ONNX Runtime cannot run this model rightly ({first_line(error)[:300]}), so nothing "
            "was saved; save it as .pt"
        ) from error


def move_in_with_data(staged: Path, target: Path) -> None:
    """Replaces the model and the file of its weights together."""
    folder = real_path(target.parent)
    data = target.with_name(f"{target.name}.data")
    with locked(folder):
        settle(folder)
        # The weights have no record of their own.
        if data.exists() and not (target.exists() and has_record(target, ".onnx")):
            raise not_ours(data)
        switch(staged, folder, removed=set())


def save(module: nn.Module, file: File) -> None:
    for name in ("onnx", "onnxscript", "onnxruntime"):
        required(name, "an .onnx file", "onnx")
    import onnx_ir

    module = with_known_shapes(lowerable(module, portable=False), "an .onnx file")
    model = _to_onnx(module)
    target = Path(name_of(file))
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values())
    if size > MOST_EMBEDDED_BYTES:
        if not is_replaceable(file):
            raise GraphQuantError("weights over 2 GB go in a second file, so this needs a path")
        with scratch_folder(target.parent) as scratch:
            onnx_ir.save(model, scratch / target.name, external_data=f"{target.name}.data")
            _check(module, scratch / target.name)
            return move_in_with_data(scratch, target)
    beside = real_path(target).parent if is_replaceable(file) else Path(tempfile.gettempdir())
    with scratch_folder(beside) as scratch:
        written = scratch / "model.onnx"
        onnx_ir.save(model, written)
        _check(module, written)
        with written.open("rb") as source:
            write_atomically(file, lambda stream: shutil.copyfileobj(source, stream))


def read_record(file: File) -> Summary | None:
    metadata = onnx_metadata(file)
    if metadata is None:
        raise GraphQuantError(f"{name_of(file)} is truncated or damaged; copy or save it again")
    return Summary.from_json(metadata[RECORD_KEY]) if RECORD_KEY in metadata else None
