"""The `graph-quant` command."""

import argparse
import io
import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch

from graph_quant._support.errors import GraphQuantError
from graph_quant._support.version import FORMAT_VERSION, __version__
from graph_quant.cli import quantize
from graph_quant.export.files import examine
from graph_quant.ops import native


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _info(_: argparse.Namespace) -> None:
    print(f"graph-quant: {__version__} (file format {FORMAT_VERSION})")
    print(f"torch: {torch.__version__} ({torch.get_num_threads()} threads)")
    print(f"kernel path: {native.current_path()}")
    print(f"available paths: {' '.join(native.available_paths())}")
    if left_out := native.paths_not_built():
        print(f"not built, since the compiler could not: {' '.join(left_out)}")
    print(f"library: {native.library_file or 'none'}")


def _inspect(options: argparse.Namespace) -> None:
    contents = examine(options.file)
    record = contents.summary
    if record is None:
        raise GraphQuantError(
            f"{options.file} has no graph-quant record; graph_quant.save writes one"
        )
    print(f"file: {contents.kind}, {'portable' if record.portable else 'native'}")
    print(f"format version: {record.format_version}")
    print(f"written by: graph-quant {record.library_version}")
    print(f"config: {json.dumps(record.config) if record.config else 'none recorded'}")
    print(f"layers quantized: {len(record.quantized)}, left in float: {len(record.left_in_float)}")
    for layer in record.layers:
        print(f"  {layer.name} ({layer.kind}, {layer.bytes:,} bytes): {layer.outcome}")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="graph-quant", description="Quantizes PyTorch models for the CPU.")
    parser.add_argument("--version", action="version", version=f"graph-quant {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command = commands.add_parser("quantize", help="quantize a model, save it and measure it")
    quantize.add_arguments(command)
    command.set_defaults(run=quantize.run)
    command = commands.add_parser("inspect", help="print a file's record without running it")
    command.add_argument("file", metavar="FILE", type=Path)
    command.set_defaults(run=_inspect)
    commands.add_parser("info", help="print the kernel path and library").set_defaults(run=_info)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A layer's name may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    # The hub client logs every retry; a failure is reported once, below.
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        options.run(options)
    except (GraphQuantError, OSError, torch.jit.Error) as error:
        # TorchScript puts a guard's message after its own traceback.
        message = str(error).rpartition("builtins.RuntimeError: ")[2]
        print(f"graph-quant: error: {' '.join(message.split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
