"""One contender's encoder, inside its worker."""

import importlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from graph_quant._support.timing import median_seconds
from tools.bench.contenders import CONTENDERS

# Imported before the memory is measured.
_RUNTIMES = {"ONNX Runtime": "onnxruntime", "OpenVINO": "openvino", "CTranslate2": "ctranslate2"}
_PICKLED_CLASSES = "transformers.models.bert.modeling_bert"


class ServedEncoder:
    def __init__(self, name: str, folder: Path, threads: int, first_inputs: Any) -> None:
        contender = next(one for one in CONTENDERS if one.name == name)
        is_pickle = (folder / "model.pkl").exists()
        importlib.import_module(
            _RUNTIMES.get(contender.family, _PICKLED_CLASSES if is_pickle else "torch")
        )
        before = psutil.Process().memory_info().rss
        self._bind = contender.read(folder, threads)
        run, start = self._bind(first_inputs), time.perf_counter()
        run()
        first = time.perf_counter() - start
        resident = psutil.Process().memory_info().rss - before
        warm = median_seconds({"": run}, rounds=1)[""]
        self._start_up = {
            "resident_mb": resident / 1e6,
            "first_call_ms": first * 1e3,
            "warm_ms": warm * 1e3,
        }

    def start_up(self) -> dict[str, float]:
        return self._start_up

    def output(self, inputs: Any) -> Any:
        return np.array(self._bind(inputs)(), np.float32)

    def seconds(self, inputs: Any, in_thread: bool) -> float:
        """A server calls from another thread than the one that loaded and warmed the model."""
        if in_thread:
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(self.seconds, inputs, False).result()
        with torch.no_grad():
            return median_seconds({"": self._bind(inputs)}, rounds=1, seconds_each=0.2)[""]
