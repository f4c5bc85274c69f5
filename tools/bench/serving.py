"""`graph-quant serve` through the OpenAI client, which runs on the same cores."""

import contextlib
import functools
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import graph_quant_runtime
from tools.bench.jobs import sentences_of
from tools.bench.runtime import make_folders
from tools.bench.turns import in_turns, seconds_of
from tools.common import markdown_table

COMMAND = [Path(sys.executable).with_name("graph-quant")]
_PEER_COMMAND = [sys.executable, "-m", "tools.bench.onnx_server"]
_TOKENS, _CHAT_CLIENTS, _EMBEDDING_CLIENTS = 64, 4, 16
HOST = "127.0.0.1"


class Server(NamedTuple):
    client: Any
    process: int
    starting_seconds: float

    def private_mb(self) -> float:
        """Returns its anonymous memory. The mapped weights are the page cache's."""
        lines = Path(f"/proc/{self.process}/status").read_text().splitlines()
        return next(int(x.split()[1]) for x in lines if x.startswith("RssAnon")) * 1024 / 1e6


def free_port() -> int:
    with socket.create_server((HOST, 0)) as free:
        return int(free.getsockname()[1])


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@contextlib.contextmanager
def served(command: list[Any], *folders: Path) -> Iterator[Server]:
    import openai

    port = free_port()
    start = time.perf_counter()
    with subprocess.Popen([*command, "serve", *folders, "--port", str(port)]) as process:
        try:
            while not _is_listening(port):
                if process.poll() is not None:
                    raise SystemExit("the server stopped")
                time.sleep(0.01)
            seconds = time.perf_counter() - start
            address = f"http://{HOST}:{port}/v1"
            yield Server(
                openai.OpenAI(base_url=address, api_key="none", max_retries=0), process.pid, seconds
            )
        finally:
            process.terminate()


def chat_of(number: int) -> list[dict[str, str]]:
    """Returns a chat that no earlier one has begun, so that no prompt is reused."""
    return [{"role": "user", "content": f"Write long story {number}, about a lighthouse keeper."}]


def _median_seconds(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    timed = {name: functools.partial(seconds_of, call) for name, call in calls.items()}
    return {name: statistics.median(x[1:]) for name, x in in_turns(timed, rounds + 1).items()}


def _chatting(folder: Path, rounds: int) -> dict[str, float]:
    starts = []
    for _ in range(rounds):
        with served(COMMAND, folder) as server:
            starts.append((server.starting_seconds, server.private_mb()))
    model, numbers = graph_quant_runtime.load(folder), iter(range(10**6))
    with served(COMMAND, folder) as server, ThreadPoolExecutor(_CHAT_CLIENTS) as pool:

        def ask(*_: object) -> None:
            lengths = {"max_tokens": _TOKENS, "extra_body": {"min_tokens": _TOKENS}}
            messages = chat_of(next(numbers))
            server.client.chat.completions.create(model=str(folder), messages=messages, **lengths)

        def chat() -> None:
            [*model.chat(chat_of(next(numbers)), min_new_tokens=_TOKENS, max_new_tokens=_TOKENS)]

        calls = {"runtime": chat, "one": ask, "all": lambda: [*pool.map(ask, range(_CHAT_CLIENTS))]}
        seconds = _median_seconds(calls, rounds)
    return {
        "SmolLM2-135M: seconds from the start until it listens": statistics.median(
            x for x, _ in starts
        ),
        "its private memory then, MB": statistics.median(x for _, x in starts),
        "tokens a second, the runtime's own `chat`": _TOKENS / seconds["runtime"],
        "tokens a second, one client": _TOKENS / seconds["one"],
        f"tokens a second in all, {_CHAT_CLIENTS} clients": _CHAT_CLIENTS
        * _TOKENS
        / seconds["all"],
    }


def _embedding(folder: Path, sentences: list[str], rounds: int) -> dict[str, float]:
    def embed_all(server: Server) -> None:
        create = functools.partial(server.client.embeddings.create, model=str(folder))
        [*pool.map(lambda text: create(input=text), sentences)]

    with (
        served(COMMAND, folder) as ours,
        served(_PEER_COMMAND, folder) as peer,
        ThreadPoolExecutor(_EMBEDDING_CLIENTS) as pool,
    ):
        seconds = _median_seconds(
            {"ours": lambda: embed_all(ours), "peer": lambda: embed_all(peer)}, rounds
        )
    label = f"MiniLM: single texts a second, from {_EMBEDDING_CLIENTS} clients"
    peers_label = "the same over ONNX Runtime's int8, one request at a time"
    return {label: len(sentences) / seconds["ours"], peers_label: len(sentences) / seconds["peer"]}


def measure(folder: Path, sentences: list[str], rounds: int) -> dict[str, float]:
    return _chatting(folder / "chat", rounds) | _embedding(folder / "embedder", sentences, rounds)


def run(rounds: int, data: Path | None) -> dict[str, float]:
    if data is None:
        raise SystemExit("this section needs --data")
    with tempfile.TemporaryDirectory() as scratch:
        make_folders(Path(scratch))
        return measure(Path(scratch), sentences_of(data), rounds)


def table(results: dict[str, float]) -> str:
    return markdown_table(["", "measured"], [[name, f"{x:.4g}"] for name, x in results.items()])
