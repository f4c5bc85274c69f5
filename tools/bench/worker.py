"""Runs one contender in a process of its own, so that no two share a thread pool or a heap."""

import importlib
import multiprocessing
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from graph_quant._support.timing import median_seconds
from tools.bench.contenders import CONTENDERS, Contender

# Imported before the memory is measured.
_RUNTIMES = {"ONNX Runtime": "onnxruntime", "OpenVINO": "openvino", "CTranslate2": "ctranslate2"}
_PICKLED_CLASSES = "transformers.models.bert.modeling_bert"


def _serve(name: str, folder: Path, threads: int, first_inputs: Any, pipe: Any) -> None:
    contender = next(one for one in CONTENDERS if one.name == name)
    is_pickle = (folder / "model.pkl").exists()
    importlib.import_module(
        _RUNTIMES.get(contender.family, _PICKLED_CLASSES if is_pickle else "torch")
    )
    before = psutil.Process().memory_info().rss
    bind = contender.read(folder, threads)
    run, start = bind(first_inputs), time.perf_counter()
    run()
    first = time.perf_counter() - start
    resident = psutil.Process().memory_info().rss - before
    warm = median_seconds({"": run}, rounds=1)[""]
    pipe.send({"resident_mb": resident / 1e6, "first_call_ms": first * 1e3, "warm_ms": warm * 1e3})
    for command, inputs in iter(pipe.recv, None):
        if command == "output":
            pipe.send(np.array(bind(inputs)(), np.float32))
        else:
            pipe.send(median_seconds({"": bind(inputs)}, rounds=1, seconds_each=0.2)[""])


class Worker:
    def __init__(self, contender: Contender, folder: Path, threads: int, first_inputs: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        arguments = (contender.name, folder, threads, first_inputs, theirs)
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()
        self.start_up: dict[str, float] = self._pipe.recv()

    def ask(self, command: str, inputs: Any) -> Any:
        """`command` is "output" or "seconds"."""
        self._pipe.send((command, inputs))
        return self._pipe.recv()

    def close(self) -> None:
        self._pipe.send(None)
        self._process.join()
