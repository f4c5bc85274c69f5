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
    SMOLLM,
    SMOLLM_BASE,
    markdown_table,
    pretrained,
    publish,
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
    for label, name in (("MiniLM", MINILM), ("BERT-base", BERT)):
        model, tokenizer = pretrained(name)
        q, batch = (
            gq.quantize(model, (), _encode(tokenizer, "a sentence")),
            _encode(tokenizer, sst2(data)[:24]),
        )
        forms = (q, torch_ao(model), gq.to_torchscript(q, portable=True))
        ours, theirs, portable = (f"{_hidden_db(model, form, batch):.1f}" for form in forms)
        yield [f"{label}, last hidden state, dB", "-", f"{ours} (portable {portable})", theirs]
        others = sst2(data)[100:164]
        batches = [_encode(tokenizer, others[i : i + 16]) for i in range(0, len(others), 16)]
        q = gq.quantize(model, (), batches[0], data=batches)
        yield ["the same with `data`", "-", f"{_hidden_db(model, q, batch):.1f}", "-"]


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


def language(data: Path) -> Rows:
    """The data is 16 later slices of the scored corpus."""
    for label, name, schemes in (
        ("GPT-2", GPT2, ["int8"]),
        ("SmolLM2-135M-Instruct", SMOLLM, ["int8", "uint4"]),
        ("SmolLM2-135M", SMOLLM_BASE, ["int8", "uint4", "int4"]),
    ):
        model, tokenizer = _language_model(name)
        ids, batches = _slices(tokenizer, data, 0, 3), _slices(tokenizer, data, 10, 16).split(1)
        expected, theirs = model(ids)["logits"], torch_ao(model)

        def score(q: Any, ids: Any = ids, expected: Any = expected) -> str:
            return f"{_kl(expected, q, ids)} ({_perplexity(q, ids):.2f})"

        plain = f"({_perplexity(model, ids):.2f})"
        for weights in schemes:
            config = gq.Config(weights=weights)
            q = gq.quantize_dynamic(model, config)
            if weights == "int8":
                yield [f"{label}, KL (perplexity)", plain, score(q), score(theirs)]
            else:
                yield [f"the same in `{weights}`", plain, score(q), "-"]
            if name != SMOLLM_BASE:
                start = time.perf_counter()
                q = gq.quantize_dynamic(model, config, data=batches)
                spent = f"converted in {time.perf_counter() - start:.0f} s"
                yield [f"`{weights}` with `data`", plain, f"{score(q)}; {spent}", "-"]
        if name == SMOLLM:
            other = _cut(tokenizer, " ".join(sst2(data)), 0, 3)
            found = _kl(model(other)["logits"], q, other)
            yield ["that model on film reviews, KL", "-", found, "-"]
            q = gq.quantize_dynamic(model, gq.Config("uint4", "group"), data=batches)
            yield ['`uint4` with `data` and `activations="group"`', plain, score(q), "-"]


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
        f.__name__: f for f in (classification, hidden_states, similarity, language, tuning)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    choice.add_argument("--write-docs", action="store_true", help="update the figures in docs/")
    options = parser.parse_args()
    with torch.no_grad():
        rows = [row for name in options.only for row in sections[name](options.data)]
    table = markdown_table(["", "float", "graph-quant", "torch.ao"], rows)
    publish("accuracy.md", "evaluation", table, options.write_docs)


if __name__ == "__main__":
    main()
