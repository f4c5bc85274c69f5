"""The `serve` command. Its arguments need none of the server's packages."""

import argparse
import importlib.util
import ipaddress
import os
import signal
import socket
import sys

from graph_quant_runtime.errors import GraphQuantError, require

KEY_VARIABLE = "GRAPH_QUANT_API_KEY"
_PACKAGES = ("fastapi", "llguidance", "prometheus_client", "pydantic", "uvicorn")
_LAST_PORT = 65535
_DRAINING_SECONDS = 120


def port(text: str) -> int:
    if not 0 <= int(text) <= _LAST_PORT:
        raise argparse.ArgumentTypeError(f"a port is a number from 0 to {_LAST_PORT}")
    return int(text)


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", metavar="FOLDER", nargs="+", help="a quantized folder, and its name in requests")
    add("--host", default="127.0.0.1", help="the address to listen on (%(default)s)")
    add("--port", type=port, default=8000, help="the port to listen on (%(default)s)")
    add("--api-key", metavar="KEY", help=f"the key that clients must send; or set {KEY_VARIABLE}")
    add("--no-auth", action="store_true", help="let other hosts in without a key")
    add("--threads", metavar="N", type=count, help="for each model (one for each core)")
    for flag, default, what in (
        ("--max-requests", 256, "requests that run or wait at once"),
        ("--max-body-mb", 4, "megabytes of a request"),
        ("--kept-tokens", 4096, "tokens of earlier chats whose KV cache is kept"),
    ):
        add(flag, metavar="N", type=count, default=default, help=f"the most {what} ({default})")
    add("--trust-code", action="store_true", help="run the code of a folder that has no program")


def _cannot_listen(options: argparse.Namespace, error: Exception) -> GraphQuantError:
    return GraphQuantError(
        f"cannot listen on {options.host}:{options.port} ({error}); pass another --host or --port"
    )


def _address(options: argparse.Namespace, *, has_key: bool) -> tuple[socket.AddressFamily, tuple]:
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(options, error) from error
    # IPv4 first, which is what most clients mean by localhost.
    family, *_, address = min(found, key=lambda one: one[0] != socket.AF_INET)
    require(
        ipaddress.ip_address(address[0]).is_loopback or has_key or options.no_auth,
        f"on {options.host}, anyone who reaches this machine could use the server; pass --api-key, "
        f"set {KEY_VARIABLE}, or pass --no-auth if that is what you want",
    )
    return family, address


def run(options: argparse.Namespace) -> None:
    for name in _PACKAGES:
        is_there = importlib.util.find_spec(name)
        require(is_there, f"serving needs {name}; install graph-quant with its extra [serve]")
    key = os.environ.get(KEY_VARIABLE) if options.api_key is None else options.api_key
    require(key is None or key.strip(), "the API key is empty; give one, or leave it out")
    family, address = _address(options, has_key=key is not None)

    import uvicorn

    from graph_quant_runtime.server.app import create_app
    from graph_quant_runtime.server.backends import open_backend

    backends = {folder: open_backend(folder, options) for folder in options.folders}
    app = create_app(backends, key, options.max_requests, options.max_body_mb * 10**6)
    config = uvicorn.Config(
        app, log_level="warning", ws="none", timeout_graceful_shutdown=_DRAINING_SECONDS
    )
    try:
        listener = socket.create_server(address, family=family, backlog=config.backlog)
    except OSError as error:
        raise _cannot_listen(options, error) from error
    # Connections inherit it. Without it, a small answer waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    host, own_port = listener.getsockname()[:2]
    print(f"serving {', '.join(backends)} on {host}:{own_port}", file=sys.stderr, flush=True)
    # uvicorn raises the signal again once it has drained.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    uvicorn.Server(config).run([listener])
