"""`graph-quant serve` through the OpenAI client, against `generate` in this process."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import graph_quant as gq
from graph_quant._support.timing import median_seconds
from tools.common import SMOLLM, markdown_table, pretrained

_TOKENS, _CLIENTS = 64, 4
_CHAT = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]
_HOST = "127.0.0.1"


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0


@contextlib.contextmanager
def _served(folder: str) -> Iterator[str]:
    """Gives the address. The server listens only once its model is loaded."""
    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "graph_quant", "serve", folder, "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            while not _is_listening(port):
                if server.poll() is not None:
                    raise SystemExit("the server stopped")
                time.sleep(0.05)
            yield f"http://{_HOST}:{port}/v1"
        finally:
            server.terminate()


def run(rounds: int) -> dict[str, float]:
    import openai

    model, tokenizer = pretrained(SMOLLM, "AutoModelForCausalLM")
    q = gq.quantize_dynamic(model, gq.Config())
    prompt = tokenizer.apply_chat_template(_CHAT, add_generation_prompt=True, return_tensors="pt")
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        q.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        gq.compile(q)
        started = time.perf_counter()
        client = openai.OpenAI(base_url=stack.enter_context(_served(folder)), api_key="none")
        loaded = time.perf_counter()

        def ask(_: int = 0) -> None:
            request = {"model": folder, "max_tokens": _TOKENS, "temperature": 0}
            answer = client.chat.completions.create(messages=_CHAT, **request)
            assert answer.usage.completion_tokens == _TOKENS

        def generate() -> None:
            q.generate(**prompt, min_new_tokens=_TOKENS, max_new_tokens=_TOKENS, do_sample=False)

        ask()
        first = time.perf_counter() - loaded
        pool = stack.enter_context(ThreadPoolExecutor(_CLIENTS))
        runs = {"generate": generate, "one": ask, "all": lambda: [*pool.map(ask, range(_CLIENTS))]}
        seconds = median_seconds(runs, rounds=rounds, pause=0.25)
    return {
        "seconds from the start until it listens": loaded - started,
        "seconds from then to the first whole answer": first,
        "tokens a second, `generate`": _TOKENS / seconds["generate"],
        "tokens a second, one client": _TOKENS / seconds["one"],
        f"tokens a second in all, {_CLIENTS} clients": _CLIENTS * _TOKENS / seconds["all"],
    }


def table(results: dict[str, float]) -> str:
    return markdown_table(["", "measured"], [[name, f"{x:.1f}"] for name, x in results.items()])
