"""Runs the programs of llama.cpp and of its fork ik_llama.cpp."""

import json
import os
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from tools.bench.serving import HOST, free_port


class Build(NamedTuple):
    name: str
    # Names a checkout that is built in its folder `build`.
    variable: str
    # Options of which the fastest counts.
    variants: tuple[str, ...]
    # The options for some new tokens at some depth.
    at_depth: str

    @property
    def home(self) -> Path:
        return Path(os.environ[self.variable])


UPSTREAM = Build("llama.cpp", "LLAMA_CPP", ("",), "-p 0 -n {tokens} -d {depth}")
FORK = Build("ik_llama.cpp", "IK_LLAMA_CPP", ("-rtr 0", "-rtr 1"), "-p 0 -n 0 -gp {depth},{tokens}")


def available() -> list[Build]:
    """The upstream one converts the models, so the fork needs it too."""
    has_upstream = UPSTREAM.variable in os.environ
    return [x for x in (UPSTREAM, FORK) if has_upstream and x.variable in os.environ]


def _call(*command: object) -> str:
    return subprocess.run([*map(str, command)], check=True, capture_output=True, text=True).stdout


def quantized_file(model: str, scheme: str, folder: Path) -> Path:
    from huggingface_hub import snapshot_download

    floats, file = folder / "f32.gguf", folder / f"{scheme}.gguf"
    if not floats.exists():
        wanted = ["config.json", "token*.json", "model.safetensors"]
        source = snapshot_download(model, allow_patterns=wanted)
        converter = UPSTREAM.home / "convert_hf_to_gguf.py"
        _call(sys.executable, converter, source, "--outtype", "f32", "--outfile", floats)
    _call(UPSTREAM.home / "build" / "bin" / "llama-quantize", floats, file, scheme)
    return file


def seconds(build: Build, file: Path, threads: int, options: str) -> float:
    """It times itself, after a warm-up, on random tokens and without sampling."""
    given = f"-t {threads} -r 1 -o json {options}".split()
    output = _call(build.home / "build" / "bin" / "llama-bench", "-m", file, *given)
    return float(json.loads(output[output.index("[") :])[0]["avg_ns"]) / 1e9


def _completion(port: int, request: Mapping[str, object]) -> dict[str, float]:
    """Returns the server's own counts and times. It first waits for the server to be ready."""
    url, body = f"http://{HOST}:{port}/completion", json.dumps(request).encode()
    deadline = time.monotonic() + 60
    while True:
        try:
            with urllib.request.urlopen(url, body) as response:
                return dict(json.load(response)["timings"])
        except urllib.error.URLError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def tokens_a_second(
    file: Path, threads: int, options: str, requests: Iterable[Mapping[str, object]]
) -> float:
    """By the fork's server's own clock. It starts afresh, so that it has seen no answer before."""
    port = free_port()
    given = f"-t {threads} -c 1024 --host {HOST} --port {port} {options}".split()
    command = [str(FORK.home / "build" / "bin" / "llama-server"), "-m", str(file), *given]
    quiet = subprocess.DEVNULL
    # It writes a log into its working folder.
    with subprocess.Popen(command, stdout=quiet, stderr=quiet, cwd=file.parent) as server:
        try:
            _completion(port, {"prompt": "Hello", "n_predict": 16})
            timings = [_completion(port, {**x, "cache_prompt": False}) for x in requests]
        finally:
            server.kill()
    milliseconds = sum(x["prompt_ms"] + x["predicted_ms"] for x in timings)
    return 1e3 * sum(x["predicted_n"] for x in timings) / milliseconds
