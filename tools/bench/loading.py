"""Peak anonymous memory and time of loading a language model, each way in a process of its own."""

import functools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers

import graph_quant as gq
from graph_quant.files.storage.ownership import MANIFEST, tensor_metadata
from graph_quant.hf import QuantizationConfig
from graph_quant.record import RECORD_KEY
from tools.bench.turns import in_turns
from tools.common import SMOLLM_LARGE, markdown_table, pretrained

_Model = transformers.LlamaForCausalLM
_VERIFIED, _UNVERIFIED = "`from_pretrained`, quantized folder", "the same without its checksums"


def _skeleton(folder: Path) -> Any:
    with torch.device("meta"):
        return _Model(transformers.AutoConfig.from_pretrained(folder / "float32"))


def _quantizing(source: str) -> Callable[[Path], Any]:
    return lambda folder: _Model.from_pretrained(
        folder / source, quantization_config=QuantizationConfig()
    )


WAYS: dict[str, Callable[[Path], Any]] = {
    "`from_pretrained`, float32 model": lambda folder: _Model.from_pretrained(folder / "float32"),
    _VERIFIED: lambda folder: _Model.from_pretrained(folder / "int8"),
    _UNVERIFIED: lambda folder: _Model.from_pretrained(folder / "unverified"),
    "`gq.load`, .safetensors": lambda folder: gq.load(
        folder / "int8.safetensors", model=_skeleton(folder)
    ),
    "quantizing while loading float32": _quantizing("float32"),
    "quantizing while loading bfloat16": _quantizing("bfloat16"),
}


def status_bytes(name: str) -> int:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[name].split()[0]) * 1024


def peak_while(work: Callable[[], Any]) -> tuple[Any, int]:
    """The result, and the most anonymous memory above that at the start, sampled each ms."""
    samples, done = [status_bytes("RssAnon")], threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(status_bytes("RssAnon"))

    watcher = threading.Thread(target=sample)
    watcher.start()
    try:
        result = work()
        samples.append(status_bytes("RssAnon"))
    finally:
        done.set()
        watcher.join()
    return result, max(samples) - samples[0]


def _measure_here(way: str, folder: Path) -> dict[str, float]:
    start = time.perf_counter()
    model, peak = peak_while(lambda: WAYS[way](folder))
    loaded = time.perf_counter()
    with torch.no_grad():
        model(torch.arange(8)[None])
    return {"peak": peak, "load_s": loaded - start, "first_output_s": time.perf_counter() - start}


def _measure_in_new_process(way: str, folder: str) -> dict[str, float]:
    return json.loads(subprocess.check_output([sys.executable, "-m", __name__, way, folder]))


def _copy_without_checksums(source: Path, target: Path) -> None:
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(MANIFEST, "*.safetensors"))
    weights = source / "model.safetensors"
    record = {RECORD_KEY: (tensor_metadata(weights) or {})[RECORD_KEY], "format": "pt"}
    safetensors.torch.save_file(safetensors.torch.load_file(weights), target / weights.name, record)


def run(rounds: int) -> dict[str, Any]:
    model, _ = pretrained(SMOLLM_LARGE, "AutoModelForCausalLM")
    with tempfile.TemporaryDirectory() as scratch:
        folder, q = Path(scratch), gq.quantize_dynamic(model)
        q.save_pretrained(folder / "int8")
        _copy_without_checksums(folder / "int8", folder / "unverified")
        gq.save(q, folder / "int8.safetensors")
        model.save_pretrained(folder / "float32")
        model.bfloat16().save_pretrained(folder / "bfloat16")
        del model, q
        sizes = {x: (folder / x / "model.safetensors").stat().st_size for x in ("int8", "float32")}
        calls = {way: functools.partial(_measure_in_new_process, way, scratch) for way in WAYS}
        turns = in_turns(calls, min(rounds, 5), pause=0)
    medians = {
        way: {key: statistics.median(turn[key] for turn in found) for key in found[0]}
        for way, found in turns.items()
    }
    return {"bytes": sizes, "ways": medians}


def table(results: dict[str, Any]) -> str:
    sizes = results["bytes"]
    rows = [
        [
            way,
            f"{r['peak'] / 1e6:.0f}",
            f"{r['peak'] / sizes['int8']:.2f}x",
            f"{r['peak'] / sizes['float32']:.0%}",
            f"{r['load_s']:.2f}",
            f"{r['first_output_s']:.2f}",
        ]
        for way, r in results["ways"].items()
    ]
    shares = (f"of the {name} file ({size / 1e6:.0f} MB)" for name, size in sizes.items())
    text = markdown_table(["", "peak MB", *shares, "load, s", "first output, s"], rows)
    verified, unverified = (results["ways"][way]["load_s"] for way in (_VERIFIED, _UNVERIFIED))
    return f"{text}\n\nVerifying the checksums adds {verified / unverified - 1:.0%} to the load."


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    print(json.dumps(_measure_here(sys.argv[1], Path(sys.argv[2]))))
