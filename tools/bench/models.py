"""Encoder workloads against every peer."""

import functools
import itertools
import math
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tools.bench.contenders import CALIBRATED, CONTENDERS, FLOAT, OURS, Source
from tools.bench.encoder import LastHiddenState
from tools.bench.served_encoder import ServedEncoder
from tools.bench.turns import in_turns, median_ms
from tools.bench.worker import Worker
from tools.common import BERT, MINILM, markdown_table, pretrained, sqnr_db, sst2

WORKLOADS = {
    "MiniLM": (MINILM, [(1, 16), (1, 128), (16, 64), (4, 512)]),
    "BERT-base": (BERT, [(1, 16), (1, 128), (8, 128)]),
}
_FALLBACK_TEXT = Path(__file__).parents[2] / "LICENSE"


def _encode(tokenizer: Any, sentences: list[str]) -> dict[str, Any]:
    encoded = tokenizer(sentences, padding=True, return_tensors="np")
    return {name: encoded[name].astype(np.int64) for name in ("input_ids", "attention_mask")}


def _random_tokens(shape: tuple[int, int]) -> dict[str, Any]:
    ids = np.random.default_rng(0).integers(1000, 20000, shape)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def _key(shape: tuple[int, int], in_thread: bool) -> str:
    return "{}x{} ms".format(*shape) + " in a thread" * in_thread


def _is_near_the_fastest(name: str, seconds: dict[str, float]) -> bool:
    """More turns of a contender that is far behind would only make the run long."""
    return seconds[name] < 3 * min(seconds.values())


def _measure(
    workers: dict[str, Worker], shapes: list[Any], text: Any, rounds: int, places: list[bool]
) -> Any:
    results = {name: worker.ask("start_up") for name, worker in workers.items()}
    tokens = text["attention_mask"] > 0
    expected = workers[FLOAT].ask("output", text)[tokens]
    for name, worker in workers.items():
        results[name]["sqnr_db"] = sqnr_db(expected, worker.ask("output", text)[tokens])
    for shape, in_thread in itertools.product(shapes, places):
        calls = {
            name: functools.partial(worker.ask, "seconds", _random_tokens(shape), in_thread)
            for name, worker in workers.items()
        }
        for name, ms in median_ms(in_turns(calls, rounds, continues=_is_near_the_fastest)).items():
            results[name][_key(shape, in_thread)] = ms
    return results


def run(threads: list[int], rounds: int, data: Path | None) -> dict[str, Any]:
    """results[model][threads][contender][figure]"""
    sentences = sst2(data) if data else [*filter(None, _FALLBACK_TEXT.read_text().splitlines())]
    results: dict[str, Any] = {}
    for label, (name, shapes) in WORKLOADS.items():
        model, tokenizer = pretrained(name)
        example = {k: torch.from_numpy(x) for k, x in _encode(tokenizer, sentences[-2:]).items()}
        calibration = [_encode(tokenizer, [sentence]) for sentence in sentences[-64:]]
        with tempfile.TemporaryDirectory() as scratch:
            source = Source(
                LastHiddenState(model).eval(), example, calibration, Path(scratch), name
            )
            folders = {one.name: Path(scratch, str(i)) for i, one in enumerate(CONTENDERS)}
            for contender in CONTENDERS:
                print(f"{label}: building {contender.name}", flush=True)
                contender.build(source, folders[contender.name])
            for count in threads:
                print(f"{label}: timing on {count} thread(s)", flush=True)
                first = _random_tokens((1, 128))
                workers = {
                    c.name: Worker(ServedEncoder, c.name, folders[c.name], count, first)
                    for c in CONTENDERS
                }
                text, places = _encode(tokenizer, sentences[:24]), [False, True][:count]
                measured = _measure(workers, shapes, text, rounds, places)
                for contender, worker in workers.items():
                    worker.close()
                    size = sum(file.stat().st_size for file in folders[contender].iterdir())
                    measured[contender]["file_mb"] = size / 1e6
                results.setdefault(label, {})[str(count)] = measured
    return results


def _speed_table(results: dict[str, Any], threads: str, in_thread: bool) -> str:
    # Calibration gives static quantization, so it has a column of its own.
    columns = {c.name: c.name if c.variant == CALIBRATED else c.family for c in CONTENDERS}
    static = {c.name for c in CONTENDERS if c.variant == CALIBRATED}
    rows, leads = [], []
    for label, (_, shapes) in WORKLOADS.items():
        for shape in shapes:
            key, measured = _key(shape, in_thread), results[label][threads]
            best: dict[str, float] = {}
            for name, column in columns.items():
                best[column] = min(measured[name][key], best.get(column, math.inf))
            rivals = (best.keys() - {OURS} - static, best.keys() - {OURS})
            leads.append([min(best[name] for name in names) / best[OURS] for names in rivals])
            times = (f"{ms:.3g}" if ms < 1000 else f"{ms:.0f}" for ms in best.values())
            rows.append([f"{label} {key.split()[0]}", *times, *(f"{x:.2f}x" for x in leads[-1])])
    means = (f"**{statistics.geometric_mean(x):.2f}x**" for x in zip(*leads, strict=True))
    rows.append(["geometric mean", *[""] * len(best), *means])
    header = [
        f"ms, {threads} thread(s)" + ", called from a worker thread" * in_thread,
        *best,
        "speed-up over the best uncalibrated peer",
        "speed-up over the best peer",
    ]
    return markdown_table(header, rows)


def speed_table(results: dict[str, Any]) -> str:
    return _speed_table(results, max(results["MiniLM"]), in_thread=False)


def tables(results: dict[str, Any]) -> str:
    counts = sorted(results["MiniLM"], reverse=True)
    minilm, bert = (results[label][counts[0]] for label in WORKLOADS)
    rows = [
        [
            name,
            *(f"{one[name]['sqnr_db']:.1f}" if name != FLOAT else "-" for one in (minilm, bert)),
            *(
                f"{bert[name][key]:.0f}"
                for key in ("file_mb", "resident_mb", "first_call_ms", "warm_ms")
            ),
        ]
        for name in bert
    ]
    header = ["", "MiniLM dB", "BERT dB", "BERT file MB", "resident MB", "first call ms", "warm ms"]
    speeds = [_speed_table(results, n, x) for n in counts for x in [False, True][: int(n)]]
    return "\n\n".join([*speeds, markdown_table(header, rows)])
