"""One ratio for each other speed target. Each case gives (baseline, ours) as functions."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

import graph_quant as gq
from graph_quant._support.timing import median_seconds
from tools.common import BERT, DISTILBERT, markdown_table, pretrained, torch_ao

# (what is timed, what the baseline is, the baseline, ours)
Case = tuple[str, str, Callable[[], Any], Callable[[], Any]]
_call = functools.partial


def _tokens(*shape: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(1000, 20000, shape)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _saved(q: nn.Module, portable: bool = False) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        gq.save(q, Path(folder, "model.pt"), portable=portable)
        return gq.load(Path(folder, "model.pt"))


def _qparams() -> Iterator[Case]:
    x = torch.randn(1_000_000)
    theirs, ours = torch._choose_qparams_per_tensor, torch.ops.graph_quant.choose_qparams_per_tensor
    yield (
        "`choose_qparams_per_tensor`, a million values",
        "torch's op",
        _call(theirs, x),
        _call(ours, x),
    )


def _encoders() -> Iterator[Case]:
    model, _ = pretrained(DISTILBERT, "AutoModelForSequenceClassification")
    short, long, batch = _tokens(1, 16), _tokens(1, 128), _tokens(8, 128)
    ours = _saved(gq.quantize(model, (), short))
    yield "saved DistilBERT, 1x128", "torch.ao", _call(torch_ao(model), **long), _call(ours, **long)
    ours = _saved(gq.quantize(model, (), short), portable=True)
    for label, inputs in (("1x16", short), ("1x128", long), ("8x128", batch)):
        yield f"portable DistilBERT, {label}", "fp32", _call(model, **inputs), _call(ours, **inputs)
    model, _ = pretrained(BERT)
    theirs, ours = torch_ao(model), gq.quantize_dynamic(model)
    yield (
        "`quantize_dynamic` BERT-base, 1x128",
        "torch.ao",
        _call(theirs, **long),
        _call(ours, **long),
    )


def _recurrent() -> Iterator[Case]:
    model = nn.Sequential(nn.LSTM(256, 256, 2, bidirectional=True)).eval()
    theirs, ours = torch_ao(model, nn.LSTM), gq.quantize_dynamic(model)
    for batch in (1, 16):
        x = torch.randn(100, batch, 256)
        label = f"`quantize_dynamic` 2-layer bidirectional LSTM(256, 256), 100 steps, batch {batch}"
        yield label, "torch.ao", _call(theirs, x), _call(ours, x)


def _four_bit() -> Iterator[Case]:
    model, x = nn.Sequential(*(nn.Linear(4096, 4096) for _ in range(14))), torch.randn(1, 4096)
    wide, narrow = (
        gq.to_torchscript(gq.quantize(model, (x,), config=gq.Config(weights=weights)))
        for weights in ("int8", "uint4")
    )
    for rows in (1, 64):
        x = torch.randn(rows, 4096)
        yield (
            f"`uint4`, {rows} row(s) through 235 million weights",
            "`int8`",
            _call(wide, x),
            _call(narrow, x),
        )


def run(rounds: int) -> dict[str, Any]:
    torch.set_num_threads(2)
    results = {}
    with torch.no_grad():
        for cases in (_qparams, _encoders, _recurrent, _four_bit):
            for label, baseline, theirs, ours in cases():
                seconds = median_seconds(
                    {"theirs": theirs, "ours": ours}, rounds=rounds, pause=0.05
                )
                times = {"baseline_ms": seconds["theirs"] * 1e3, "ms": seconds["ours"] * 1e3}
                results[label] = {"baseline": baseline, **times}
    return results


def table(results: dict[str, Any]) -> str:
    rows = [
        [
            label,
            f"{r['ms']:.4g}",
            r["baseline"],
            f"{r['baseline_ms']:.4g}",
            f"{r['baseline_ms'] / r['ms']:.2f}x",
        ]
        for label, r in results.items()
    ]
    return markdown_table(["2 threads", "ms", "against", "ms", "speed-up"], rows)
