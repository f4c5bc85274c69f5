"""Extra memory and time of saving a model of 500 million weights, each in a new process."""

import ctypes
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import nn

import graph_quant as gq
from tools.bench.loading import status_bytes
from tools.bench.worker import Worker
from tools.common import markdown_table

_WIDTH, _DEPTH = 4096, 30


class _Saver:
    def __init__(self) -> None:
        model = nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH) for _ in range(_DEPTH)))
        self._q = gq.quantize(model, torch.randn(2, _WIDTH))

    def save(self, path: Path) -> dict[str, float]:
        # Freed memory would hide new use. Writing 5 resets the kernel's record of the peak.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        before, start = status_bytes("VmRSS"), time.perf_counter()
        gq.save(self._q, path)
        return {
            "seconds": time.perf_counter() - start,
            "extra": status_bytes("VmHWM") - before,
            "file": path.stat().st_size,
        }


def run() -> dict[str, Any]:
    results = {}
    for ending in (".pt", ".pt2", ".safetensors"):
        with tempfile.TemporaryDirectory() as folder:
            worker = Worker(_Saver)
            results[ending] = worker.ask("save", Path(folder, f"model{ending}"))
            worker.close()
    return results


def table(results: dict[str, Any]) -> str:
    rows = [
        [
            f"`{ending}`",
            f"{r['file'] / 1e6:.0f}",
            f"{r['extra'] / r['file']:.2f}x",
            f"{r['seconds']:.1f}",
        ]
        for ending, r in results.items()
    ]
    return markdown_table(["`gq.save`", "file, MB", "peak extra memory, of the file", "s"], rows)
