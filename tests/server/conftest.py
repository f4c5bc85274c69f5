"""Servers of the stored folders, on threads of this process."""

import argparse
import contextlib
import shutil
import socket
import threading

import openai
import pytest
import uvicorn
from saved_programs import PROGRAM, STORED

from graph_quant_runtime.server.app import create_app
from graph_quant_runtime.server.backends import open_backend

OPTIONS = argparse.Namespace(threads=None, kept_tokens=1024, trust_code=False)


@contextlib.contextmanager
def _serving(models, key=None, most_requests=64):
    """Yields a client. `models` has a folder or a backend for each name."""
    backends = {
        name: x if hasattr(x, "kind") else open_backend(str(x), OPTIONS)
        for name, x in models.items()
    }
    app = create_app(backends, key, most_requests, most_bytes=10**6)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with openai.OpenAI(base_url=address, api_key=key or "none", max_retries=0) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda models, **options: stack.enter_context(_serving(models, **options))


@pytest.fixture(scope="module", params=["programs", "libraries"])
def client(request, tmp_path_factory):
    root = STORED
    if request.param == "libraries":
        root = tmp_path_factory.mktemp("served") / "folders"
        shutil.copytree(STORED, root, ignore=shutil.ignore_patterns(PROGRAM))
    with _serving({name: root / name for name in ("chat", "embedder", "reranker")}) as client:
        yield client
