"""The slim runtime against ONNX Runtime, from a wheel in a venv that has no torch."""

import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

import graph_quant as gq
import graph_quant.hf
from graph_quant.cli import main as command_line
from tools.bench import runtime_jobs
from tools.bench.contenders import CONTENDERS, Source
from tools.bench.encoder import LastHiddenState
from tools.bench.jobs import sentences_of
from tools.bench.queries import mixed_queries
from tools.bench.runtime_jobs import NEW_TOKENS, OURS, PEER, QUESTION
from tools.bench.turns import in_turns, seconds_of
from tools.common import DOCS, MINILM, SMOLLM, markdown_table, pretrained

_CONTENDERS = (OURS, PEER)
_QUERIES_OF_A_TURN = 50
_DECODING = f"SmolLM2-135M, a chat of {NEW_TOKENS} tokens, ms (peer: compiled, under torch)"
Row = dict[str, float]


class _LastLogits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor) -> Any:
        return self.model(input_ids, use_cache=False, logits_to_keep=1).logits


def _install(venv: Path, *requirements: object) -> float:
    """Returns the megabytes that the installed files add to the venv."""

    def size() -> int:
        return sum(x.stat().st_size for x in venv.rglob("*") if x.is_file() and not x.is_symlink())

    before = size()
    install = [venv / "bin" / "python", "-m", "pip", "install", "--quiet", *map(str, requirements)]
    subprocess.run(install, check=True, capture_output=True)
    return (size() - before) / 1e6


def _make_venvs(folder: Path) -> Row:
    import onnxruntime

    wheels = folder / "wheels"
    build = [sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", wheels, DOCS.parent / "slim"]
    subprocess.run(build, check=True, capture_output=True)
    peer = [f"onnxruntime=={onnxruntime.__version__}", "tokenizers>=1", "jinja2"]
    sizes = {}
    for name, requirements in {OURS: [*wheels.iterdir()], PEER: peer}.items():
        subprocess.run([sys.executable, "-m", "venv", folder / name], check=True)
        sizes[name] = _install(folder / name, *requirements)
    return sizes


def _optimize(source: Path, target: Path) -> None:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(target), 3
    onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def make_folders(folder: Path) -> None:
    """Writes the folders `embedder` and `chat`, and the peer's `embedder.onnx`."""
    for name, place in ((MINILM, "embedder"), (SMOLLM, "chat")):
        with contextlib.redirect_stdout(sys.stderr):
            assert not command_line(["quantize", name, "-o", f"{folder / place}/"])
    ids = torch.randint(1000, 2000, (2, 9))
    example = {"input_ids": ids, "attention_mask": torch.ones_like(ids).tril(6)}
    peer = next(one for one in CONTENDERS if one.name == f"{PEER}, optimizer")
    encoder = LastHiddenState(pretrained(MINILM)[0]).eval()
    peer.build(Source(encoder, example, [], folder, MINILM), folder / "int8")
    _optimize(folder / "int8" / "model.onnx", folder / "embedder.onnx")


def _make_peers_chat(folder: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    # For a first token the peer needs no cache, and its graph is smaller without one.
    decoder = _LastLogits(pretrained(SMOLLM, "AutoModelForCausalLM")[0]).eval()
    with warnings.catch_warnings(), contextlib.redirect_stdout(sys.stderr):
        warnings.simplefilter("ignore")
        exported = torch.onnx.export(
            decoder, (torch.arange(9)[None],), dynamic_shapes=[{1: "length"}]
        )
    # The quantizer refuses the exporter's notes on the shapes of the weights.
    model = exported.model_proto
    del model.graph.value_info[:]
    quantize_dynamic(model, folder / "chat_int8.onnx", per_channel=True)
    _optimize(folder / "chat_int8.onnx", folder / "chat.onnx")


class _Process:
    """One contender's process. `seconds` is the time from its start to its first result."""

    def __init__(self, job: str, contender: str, folder: Path) -> None:
        command = [folder / contender / "bin" / "python", "-I", runtime_jobs.__file__]
        quiet = {**os.environ, "ORT_DISABLE_TELEMETRY": "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        start = time.perf_counter()
        self.process = subprocess.Popen([*command, job, contender, folder], env=quiet, **pipes)
        json.loads(self.process.stdout.readline())
        self.seconds = time.perf_counter() - start

    def ask(self, request: str, texts: object = None) -> Any:
        self.process.stdin.write(f"{json.dumps([request, texts])}\n".encode())
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline())


@contextlib.contextmanager
def _started(job: str, contender: str, folder: Path) -> Iterator[_Process]:
    started = _Process(job, contender, folder)
    with started.process:
        yield started


def _medians(turns: dict[str, list[Row]], key: str) -> Row:
    return {name: statistics.median(x[key] for x in found) for name, found in turns.items()}


def _starts(job: str, folder: Path, rounds: int) -> dict[str, list[Row]]:
    def start(contender: str) -> Row:
        with _started(job, contender, folder) as first:
            peak = first.ask("memory")["peak"]
            with _started(job, contender, folder) as second:
                private = second.ask("memory")["private"]
        return {"seconds": first.seconds, "peak": peak, "private": private}

    return in_turns({name: functools.partial(start, name) for name in _CONTENDERS}, rounds)


def _warm_encoding(folder: Path, sentences: list[str], rounds: int) -> dict[str, Row]:
    with contextlib.ExitStack() as stack:
        started = {x: stack.enter_context(_started("embed", x, folder)) for x in _CONTENDERS}
        queries = mixed_queries()
        seconds: dict[str, list[float]] = {name: [] for name in started}
        for first in range(0, len(queries), _QUERIES_OF_A_TURN):
            part = queries[first : first + _QUERIES_OF_A_TURN]
            calls = {x: functools.partial(started[x].ask, "queries", part) for x in started}
            for name, (found,) in in_turns(calls, 1).items():
                seconds[name] += found
        calls = {x: functools.partial(started[x].ask, "corpus", sentences) for x in started}
        corpus = in_turns(calls, rounds)
    label = f"MiniLM, {len(queries)} single queries, ms"
    return {
        f"{label}: mean": {x: 1e3 * float(np.mean(y)) for x, y in seconds.items()},
        f"{label}: 99th percentile": {x: 1e3 * np.percentile(y, 99) for x, y in seconds.items()},
        "MiniLM, 500 sentences, ms": {x: 1e3 * statistics.median(y) for x, y in corpus.items()},
    }


def _decoding(folder: Path, rounds: int) -> Row:
    torch.set_num_threads(2)
    model = gq.compile(transformers.AutoModelForCausalLM.from_pretrained(folder / "chat"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "chat")
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    generate = functools.partial(
        model.generate, **prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS
    )
    generate()
    with _started("chat", OURS, folder) as ours:
        calls = {OURS: lambda: ours.ask("answer"), PEER: lambda: seconds_of(generate)}
        return {x: 1e3 * statistics.median(y) for x, y in in_turns(calls, rounds).items()}


def measure(folder: Path, sentences: list[str], rounds: int) -> dict[str, Row]:
    embedding, chat = (_starts(job, folder, rounds) for job in ("embed", "chat"))
    return {
        "MiniLM, from the process's start to one embedding, s": _medians(embedding, "seconds"),
        "its peak memory, MB": _medians(embedding, "peak"),
        "SmolLM2-135M, from the start to the first token of a chat, s": _medians(chat, "seconds"),
        "a second worker's private memory, MB": _medians(chat, "private"),
        **_warm_encoding(folder, sentences, rounds),
        _DECODING: _decoding(folder, rounds),
    }


def run(rounds: int, data: Path | None) -> dict[str, Row]:
    if data is None:
        raise SystemExit("this section needs --data")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        sizes = _make_venvs(folder)
        make_folders(folder)
        _make_peers_chat(folder)
        results = measure(folder, sentences_of(data), rounds)
    return results | {"the install, with its dependencies, MB": sizes}


def table(results: dict[str, Row]) -> str:
    rows = [
        [job, *(f"{row[name]:.3g}" for name in _CONTENDERS), f"{row[PEER] / row[OURS]:.2f}x"]
        for job, row in results.items()
    ]
    return markdown_table(["", "the runtime", PEER, "the peer's over ours"], rows)
