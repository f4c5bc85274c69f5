"""How far the work of a call divides, counted on one core. It needs Linux and a compiler."""

import ctypes
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tools.common import BERT, MINILM, SMOLLM, markdown_table, pretrained
from tools.native_build import LIBRARY_NAME, SOURCES, Toolchain

_THREADS, _TOKENS = (16, 64), 32
# The mangled names of host_thread_count, host_parallel_for and Team::share.
_WRAPPED = (
    "_ZN2gq17host_thread_countEv",
    "_ZN2gq17host_parallel_forElPFvllPvES0_",
    "_ZN2gq4Team5shareEiPFvllPvES1_",
)
Figures = dict[str, float]


def _count(library: ctypes.CDLL, call: Callable[[], object], threads: int) -> Figures:
    library.start_counting(threads)
    start = time.perf_counter()
    call()
    total = time.perf_counter() - start
    values = ctypes.POINTER(ctypes.c_double)()
    count = library.counted(ctypes.byref(values))
    numbers = values[:count]
    workers, seconds = numbers[::2], numbers[1::2]
    serial = total - sum(seconds)
    divided = sum(own / count for own, count in zip(seconds, workers, strict=True))
    return {
        "jobs": len(workers),
        "threads": statistics.median(workers),
        "serial": serial / total,
        "speed-up": total / (serial + divided),
    }


def _measure() -> dict[str, Figures]:
    """In a process that has the counting library."""
    import torch

    import graph_quant as gq
    from graph_quant.ops import native

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    library, config = ctypes.CDLL(str(native.library_file)), gq.Config(probe=False)
    minilm, bert, smollm = (
        gq.compile(gq.quantize_dynamic(pretrained(*name)[0], config))
        for name in ([MINILM], [BERT], [SMOLLM, "AutoModelForCausalLM"])
    )
    ids = torch.randint(1000, 2000, (8, 128))
    query, tokens = ids[:1, :16], {"min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS}
    calls: dict[str, Callable[[], object]] = {
        "one query, MiniLM 1x16": lambda: minilm(query),
        "a batch, BERT-base 8x128": lambda: bert(ids),
        f"{_TOKENS} tokens, SmolLM2-135M": lambda: smollm.generate(ids[:1, :1], **tokens),
    }
    results = {}
    for label, call in calls.items():
        for threads in _THREADS:
            # The first calls write a journal.
            runs = [_count(library, call, threads) for _ in range(6)][3:]
            results[f"{label}, {threads} threads"] = min(runs, key=lambda run: run["serial"])
    return results


def run() -> dict[str, Figures]:
    with tempfile.TemporaryDirectory() as folder:
        root = SOURCES.parents[1]
        for name in ("graph_quant", "tools"):
            shutil.copytree(root / name, Path(folder, name))
        hosts = [*sorted(SOURCES.glob("binding/*.cpp")), Path(__file__).with_name("count_jobs.cpp")]
        flags = ["-shared", "-ldl", "-pthread", *(f"-Wl,--wrap={name}" for name in _WRAPPED)]
        Toolchain().build(Path(folder, "graph_quant", LIBRARY_NAME), hosts, *flags)
        command = [sys.executable, "-m", __name__]
        output = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout
    return dict(json.loads(output))


def table(results: dict[str, Figures]) -> str:
    rows = [
        [label, x["jobs"], f"{x['threads']:.0f}", f"{x['serial']:.1%}", f"{x['speed-up']:.1f}x"]
        for label, x in results.items()
    ]
    heading = ["", "parallel jobs", "threads with work, median", "serial share", "speed-up at most"]
    return markdown_table(heading, rows)


if __name__ == "__main__":
    print(json.dumps(_measure()))
