"""The `inspect` and `info` commands."""

import argparse
import json

import torch

from graph_quant._support.errors import GraphQuantError
from graph_quant._support.version import FORMAT_VERSION, __version__
from graph_quant.files.save_load import examine
from graph_quant.ops import native

_SHOWN_LABELS = 20
_FOR_SCRIPTS = "format_version library_version portable source inputs ignored labels config layers"


def info(_: argparse.Namespace) -> None:
    print(f"graph-quant: {__version__} (file format {FORMAT_VERSION})")
    print(f"torch: {torch.__version__} ({torch.get_num_threads()} threads)")
    print(f"kernel path: {native.current_path()}")
    print(f"available paths: {' '.join(native.available_paths())}")
    if left_out := native.paths_not_built():
        print(f"not built, since the compiler could not: {' '.join(left_out)}")
    print(f"library: {native.library_file or 'none'}")


def inspect(options: argparse.Namespace) -> None:
    contents = examine(options.file)
    record = contents.summary
    if record is None:
        raise GraphQuantError(
            f"{options.file} has no graph-quant record; graph_quant.save writes one"
        )
    if options.json:
        fields = json.loads(record.to_json())
        shown = {name: fields[name] for name in _FOR_SCRIPTS.split()}
        shown = {"kind": contents.kind, **shown, "changed_files": contents.changed_files}
        shown |= {"program": contents.program} if contents.program else {}
        return print(json.dumps(shown, indent=2))
    print(f"file: {contents.kind}, {'portable' if record.portable else 'native'}")
    print(f"format version: {record.format_version}")
    print(f"written by: graph-quant {record.library_version}")
    if contents.changed_files:
        print(f"changed or removed since: {', '.join(contents.changed_files)}")
    if contents.program:
        print(f"program: {contents.program}")
    print(f"source: {record.source or 'none recorded'}")
    print("inputs (* is dynamic):" if record.inputs else "inputs: none recorded")
    for one in record.inputs:
        sizes = ", ".join("*" if size is None else str(size) for size in one["shape"])
        print(f"  {one['name']}: {one['dtype']} ({sizes})")
    more = f", ... ({len(record.labels)} in all)" if len(record.labels) > _SHOWN_LABELS else ""
    labels = (f"{index}={label}" for index, label in enumerate(record.labels[:_SHOWN_LABELS]))
    print(f"labels: {', '.join(labels) or 'none'}{more}")
    print(f"config: {json.dumps(record.config) if record.config else 'none recorded'}")
    print(f"layers quantized: {len(record.quantized)}, left in float: {len(record.left_in_float)}")
    for layer in record.layers:
        print(f"  {layer.name} ({layer.kind}, {layer.bytes:,} bytes): {layer.outcome}")
