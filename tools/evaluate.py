"""Measures accuracy on SST-2, STS-B and WikiText-2.

The --data folder holds sst2-dev.tsv, stsb-dev.csv and wikitext2-valid.txt.
"""

import argparse
import csv
import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from scipy.stats import spearmanr

import graph_quant as gq
from graph_quant._support.timing import median_seconds
from graph_quant.accuracy.metrics import Error
from tools.common import (
    BERT,
    DISTILBERT,
    GPT2,
    MINILM,
    MOBILENET,
    MODERNBERT,
    RESNET,
    SMOLLM,
    SMOLLM_BASE,
    image_classifier,
    markdown_table,
    pretrained,
    publish,
    sample_pictures,
    sqnr_db,
    sst2,
    torch_ao,
)

# (measure, float, graph-quant, torch.ao)
Rows = Iterator[list[str]]
_PREDICT = """
import json, sys, torch, graph_quant
model = graph_quant.load(sys.argv[1])
rows = (torch.tensor([ids]) for ids in json.load(sys.stdin))
print(json.dumps([int(model(ids, torch.ones_like(ids))["logits"].argmax()) for ids in rows]))
assert "transformers" not in sys.modules
"""


def _encode(tokenizer: Any, text: Any) -> dict[str, torch.Tensor]:
    encoded = tokenizer(text, padding=True, return_tensors="pt")
    return {name: encoded[name] for name in ("input_ids", "attention_mask")}


def _hidden_db(model: Any, q: Any, batch: dict[str, torch.Tensor]) -> float:
    tokens = batch["attention_mask"].bool()
    return sqnr_db(*(m(**batch)["last_hidden_state"][tokens] for m in (model, q)))


def _states(model: Any, batches: list[dict[str, torch.Tensor]]) -> list[torch.Tensor]:
    return [model(**x)["last_hidden_state"][x["attention_mask"].bool()] for x in batches]


def _ratios(batches: list[dict[str, torch.Tensor]], expected: list[torch.Tensor], q: Any) -> str:
    """On the first batch, and on all."""
    found = _states(q, batches)
    on_all = sqnr_db(torch.cat(expected), torch.cat(found))
    return f"{sqnr_db(expected[0], found[0]):.1f}; {on_all:.1f}"


def _logits(model: Any, pixels: torch.Tensor) -> torch.Tensor:
    output = model(pixels)
    return output if isinstance(output, torch.Tensor) else output["logits"]


def _slices(tokenizer: Any, data: Path, first: int, count: int) -> torch.Tensor:
    return _cut(
        tokenizer, (data / "wikitext2-valid.txt").read_text(encoding="utf-8-sig"), first, count
    )


def _cut(tokenizer: Any, text: str, first: int, count: int) -> torch.Tensor:
    text = text[:60_000]
    return torch.tensor(tokenizer(text).input_ids[256 * first : 256 * (first + count)]).view(
        -1, 256
    )


def _language_model(name: str) -> tuple[Any, Any]:
    model, tokenizer = pretrained(name, "AutoModelForCausalLM")
    model.config.use_cache = False
    return model, tokenizer


def _perplexity(model: Any, ids: torch.Tensor) -> float:
    logits = model(ids)["logits"][:, :-1]
    return (
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).exp().item()
    )


def _kl(expected: torch.Tensor, q: Any, ids: torch.Tensor) -> str:
    error = Error()
    error.add_logits(expected, q(ids)["logits"])
    return f"{error.kl:.3g}"


def classification(data: Path) -> Rows:
    model, tokenizer = pretrained(DISTILBERT, "AutoModelForSequenceClassification")
    sentences = sst2(data)
    rows = tokenizer(sentences).input_ids
    expected, theirs = (
        [int(m(torch.tensor([ids])).logits.argmax()) for ids in rows]
        for m in (model, torch_ao(model))
    )
    with tempfile.NamedTemporaryFile() as file:
        gq.save(gq.quantize(model, (), _encode(tokenizer, sentences[0])), file.name)
        command = [sys.executable, "-c", _PREDICT, file.name]
        ours = json.loads(subprocess.check_output(command, input=json.dumps(rows), text=True))
        share = Path(file.name).stat().st_size / sum(x.nbytes for x in model.parameters())
    changed = (sum(a != b for a, b in zip(expected, x, strict=True)) for x in (ours, theirs))
    yield [f"DistilBERT, SST-2 predictions changed of {len(rows)}", "-", *map(str, changed)]
    yield ["DistilBERT, file size", "100%", f"{share:.1%}", "-"]


def hidden_states(data: Path) -> Rows:
    sentences = sst2(data)
    for label, name in (("MiniLM", MINILM), ("BERT-base", BERT), ("ModernBERT-base", MODERNBERT)):
        model, tokenizer = pretrained(name)
        scored = [_encode(tokenizer, sentences[i : i + 24]) for i in range(0, 192, 24)]
        others = [_encode(tokenizer, sentences[i : i + 16]) for i in range(200, 264, 16)]
        score = functools.partial(_ratios, scored, _states(model, scored))
        start = time.perf_counter()
        plain = gq.quantize_dynamic(model, gq.Config(probe=False))
        middle = time.perf_counter()
        q = gq.quantize_dynamic(model, gq.Config())
        added = time.perf_counter() - middle - (middle - start)
        yield [f"{label}, last hidden state, dB", "-", score(q), score(torch_ao(model))]
        yield [f"without the probe, which adds {added:.1f} s", "-", score(plain), "-"]
        yield ["with `data`", "-", score(gq.quantize_dynamic(model, gq.Config(), data=others)), "-"]


def pictures(_: Path) -> Rows:
    pixels = sample_pictures()
    for name in (RESNET, MOBILENET):
        model = image_classifier(name)
        expected = _logits(model, pixels)
        best, second = expected.topk(2).values.T
        for label, config in ((name, gq.Config()), ("without the probe", gq.Config(probe=False))):
            error, found = Error(), _logits(gq.quantize_dynamic(model, config), pixels)
            error.add_logits(expected, found)
            lost = (best - second)[found.argmax(1) != expected.argmax(1)]
            kept = f"{error.agreeing_rows} of {error.rows}, {max(lost, default=0):.2f}"
            heading = ", KL (same top label, largest lead lost)" if config.probe else ""
            yield [label + heading, "-", f"{error.kl:.2g} ({kept})", "-"]


def similarity(data: Path) -> Rows:
    with (data / "stsb-dev.csv").open(encoding="utf-8-sig", newline="") as file:
        first, second, scores = zip(*filter(None, csv.reader(file)), strict=True)
    model, tokenizer = pretrained(MINILM)

    def embed(m: Any, sentences: Any) -> torch.Tensor:
        batches = (
            _encode(tokenizer, list(sentences[i : i + 32])) for i in range(0, len(sentences), 32)
        )
        return torch.cat(
            [(m(**b)["last_hidden_state"] * b["attention_mask"][..., None]).sum(1) for b in batches]
        )

    forms = (model, gq.quantize(model, (), _encode(tokenizer, first[0])), torch_ao(model))
    cosines = (torch.cosine_similarity(embed(m, first), embed(m, second)) for m in forms)
    found = (spearmanr(x, [*map(float, scores)]).statistic for x in cosines)
    yield ["MiniLM, STS-B Spearman", *(f"{value:.4f}" for value in found)]


# For each model, a label, a config and its data: "self", or "text" for 16 later slices.
_SCHEMES = {
    GPT2: [
        ("without the probe", gq.Config(probe=False), None),
        ("with `data`", gq.Config(), "text"),
    ],
    SMOLLM: [
        ("without the probe", gq.Config(probe=False), None),
        ("with `data`", gq.Config(), "text"),
        ("in `uint4`", gq.Config("uint4"), None),
        ('`uint4` with `data="self"`', gq.Config("uint4"), "self"),
        ("the same with `int8_share=0.32`", gq.Config("uint4", int8_share=0.32), "self"),
        ("`uint4` with `data`", gq.Config("uint4"), "text"),
    ],
    SMOLLM_BASE: [("in `uint4`", gq.Config("uint4"), None), ("in `int4`", gq.Config("int4"), None)],
}


def language(data: Path) -> Rows:
    for name, schemes in _SCHEMES.items():
        model, tokenizer = _language_model(name)
        ids, text = _slices(tokenizer, data, 0, 3), _slices(tokenizer, data, 10, 16).split(1)
        expected, plain = model(ids)["logits"], f"({_perplexity(model, ids):.2f})"

        def score(q: Any, ids: Any = ids, expected: Any = expected) -> str:
            return f"{_kl(expected, q, ids)} ({_perplexity(q, ids):.2f})"

        forms = gq.quantize_dynamic(model, gq.Config()), torch_ao(model)
        yield [f"{name.partition('/')[2]}, KL (perplexity)", plain, *map(score, forms)]
        for label, config, source in schemes:
            start = time.perf_counter()
            q = gq.quantize_dynamic(model, config, data=text if source == "text" else source)
            spent = time.perf_counter() - start
            size = sum(x.nbytes for x in q.state_dict().values()) / 1e6
            yield [label, plain, f"{score(q)}; {size:.1f} MB, made in {spent:.0f} s", "-"]


def _tuned(model: Any, batches: list[Any], target: float, timed: dict[str, Any]) -> tuple[Any, str]:
    start = time.perf_counter()
    config = gq.tune(model, batches, min_sqnr_db=target)
    spent = time.perf_counter() - start
    q = gq.to_torchscript(gq.quantize(model, (), batches[0], config=config))
    seconds = median_seconds(
        {n: functools.partial(m, **timed) for n, m in (("float", model), ("q", q))}
    )
    return q, f"({seconds['float'] / seconds['q']:.1f}x as fast as float; tuned in {spent:.0f} s)"


def tuning(data: Path) -> Rows:
    """Tunes on other text than it scores."""
    model, tokenizer = _language_model(GPT2)
    ids, other = _slices(tokenizer, data, 0, 3), _slices(tokenizer, data, 10, 3)
    q, cost = _tuned(
        model, [{"input_ids": row[None]} for row in other], 47, {"input_ids": ids[:1, :128]}
    )
    found = [f"{_perplexity(m, ids):.2f}" for m in (model, q)]
    yield ["GPT-2 tuned to 47 dB, perplexity", found[0], f"{found[1]} {cost}", "-"]
    model, tokenizer = pretrained(BERT)
    sentences, ids = sst2(data), torch.randint(1000, 20000, (1, 128))
    batches = [_encode(tokenizer, sentence) for sentence in sentences[100:148]]
    q, cost = _tuned(model, batches, 28, {"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    found_db = _hidden_db(model, q, _encode(tokenizer, sentences[:24]))
    yield ["BERT-base tuned to 28 dB, last hidden state, dB", "-", f"{found_db:.1f} {cost}", "-"]


def main() -> None:
    sections = {
        f.__name__: f
        for f in (hidden_states, pictures, language, classification, similarity, tuning)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    choice.add_argument("--write-docs", action="store_true", help="update the figures in docs/")
    options = parser.parse_args()
    rows = []
    with torch.no_grad():
        for row in (row for name in options.only for row in sections[name](options.data)):
            print(*row, sep=" | ", file=sys.stderr, flush=True)
            rows.append(row)
    table = markdown_table(["", "float", "graph-quant", "torch.ao"], rows)
    publish("accuracy.md", "evaluation", table, options.write_docs)


if __name__ == "__main__":
    main()
