"""The `graph-quant` command."""

import argparse
import io
import json
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from graph_quant._support.errors import GraphQuantError
from graph_quant.cli import describe, export, quantize
from graph_quant.cli.options import add_arguments
from graph_quant_runtime.command import parser_with_serve


def _parser() -> argparse.ArgumentParser:
    parser, commands = parser_with_serve("Quantizes PyTorch models for the CPU.")
    command = commands.add_parser("quantize", help="quantize a model, check it and save it")
    add_arguments(command)
    command.set_defaults(run=quantize.run)
    command = commands.add_parser("export", help="add a program for the runtime to a folder")
    export.add_arguments(command)
    command.set_defaults(run=export.run, json=False)
    command = commands.add_parser("inspect", help="print a file's record without running it")
    command.add_argument("file", metavar="PATH", type=Path, help="a file or a folder")
    command.add_argument("--json", action="store_true", help="print it as JSON, with every label")
    command.set_defaults(run=describe.inspect)
    command = commands.add_parser("info", help="print the kernel path and library")
    command.set_defaults(run=describe.info, json=False)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A layer's name may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    # The hub client logs every retry; a failure is reported once, below.
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        message = options.run(options)
    except (GraphQuantError, OSError, torch.jit.Error) as error:
        # TorchScript puts a guard's message after its own traceback.
        message = " ".join(str(error).rpartition("builtins.RuntimeError: ")[2].split())
        if options.json:
            print(json.dumps({"written": False, "error": message}))
    except KeyboardInterrupt:
        return 130
    if message:
        print(f"graph-quant: error: {message}", file=sys.stderr)
    return 1 if message else 0
