"""The entry point of `graph-quant`. It serves without torch, and hands other commands on."""

import argparse
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from graph_quant_runtime.errors import GraphQuantError
from graph_quant_runtime.server import command as serve
from graph_quant_runtime.version import __version__


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def parser_with_serve(description: str) -> tuple[Parser, Any]:
    """Returns the command's parser, and the object that adds subcommands to it."""
    parser = Parser(prog="graph-quant", description=description)
    parser.add_argument("--version", action="version", version=f"graph-quant {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command = commands.add_parser("serve", help="serve quantized folders over the OpenAI API")
    serve.add_arguments(command)
    command.set_defaults(run=serve.run, json=False)
    return parser, commands


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if [*arguments[:1]] != ["serve"] and importlib.util.find_spec("graph_quant"):
        return int(importlib.import_module("graph_quant.cli").main(arguments))
    parser, _ = parser_with_serve("Serves models. The other commands need all of graph-quant.")
    try:
        serve.run(parser.parse_args(arguments))
    except GraphQuantError as error:
        print(f"graph-quant: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
