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
from graph_quant._support.version import __version__
from graph_quant.cli import describe, export, quantize, serve
from graph_quant.cli.options import add_arguments


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="graph-quant", description="Quantizes PyTorch models for the CPU.")
    parser.add_argument("--version", action="version", version=f"graph-quant {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command = commands.add_parser("quantize", help="quantize a model, check it and save it")
    add_arguments(command)
    command.set_defaults(run=quantize.run)
    command = commands.add_parser("export", help="add a program for the runtime to a folder")
    export.add_arguments(command)
    command.set_defaults(run=export.run, json=False)
    command = commands.add_parser("serve", help="serve a quantized folder over the OpenAI API")
    serve.add_arguments(command)
    command.set_defaults(run=serve.run, json=False)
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
