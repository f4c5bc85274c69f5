"""The `serve` command."""

import argparse
from pathlib import Path

from graph_quant._support.errors import GraphQuantError, first_line, required
from graph_quant._support.version import transformers_release
from graph_quant.cli.repository import Repository

# Before this release of transformers, its server loads its model in another way.
OLDEST_SERVER = (5, 27)
_LAST_PORT = 65535


def port(text: str) -> int:
    if not 0 <= int(text) <= _LAST_PORT:
        raise argparse.ArgumentTypeError(f"a port is a number from 0 to {_LAST_PORT}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="FOLDER", help="a quantized folder; requests give this as their model")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=port, default=8000, help="the port to listen on (default: %(default)s)")
    add("--trust-code", action="store_true", help="run the model's own code")


def _check_packages() -> None:
    for name in ("transformers", "accelerate", "fastapi", "openai", "uvicorn"):
        required(name, "serving", "serve")
    if transformers_release() < OLDEST_SERVER:
        raise GraphQuantError(
            f"serving needs transformers {'.'.join(map(str, OLDEST_SERVER))} or newer; install "
            "graph-quant with its extra [serve]"
        )


def _check_folder(folder: str) -> None:
    from graph_quant.hf.config import is_ours

    way_out = "write one with `graph-quant quantize MODEL -o FOLDER/`"
    if not Path(folder).is_dir():
        raise GraphQuantError(f"{folder} is not a folder; {way_out}")
    if not is_ours(Repository(folder).json("config.json")):
        raise GraphQuantError(f"{folder} holds no model that graph-quant quantized; {way_out}")


def run(options: argparse.Namespace) -> None:
    _check_packages()
    _check_folder(options.folder)
    from graph_quant.hf.serving import Server

    try:
        Server(
            options.folder,
            device="cpu",
            host=options.host,
            port=options.port,
            trust_remote_code=options.trust_code,
        )
    except (RuntimeError, ValueError) as error:
        raise GraphQuantError(f"cannot serve {options.folder}: {first_line(error)}") from error
