"""Whole jobs on 2 threads, through the libraries' own calls."""

import csv
import functools
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tools.bench.turns import in_turns, median_ms
from tools.bench.worker import Worker
from tools.common import MINILM, SMOLLM, markdown_table, pretrained, speech, torch_ao

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WHISPER = "openai/whisper-base"
FLOAT, AO, DROP_IN, COMPILED = "fp32", "torch.ao", "drop-in", "compiled"
IN_FLOATS, FOUR_BIT = "compiled, float32 attention", "compiled, uint4"
ONNX, CT2 = "ONNX Runtime", "CTranslate2"
_GENERATING = ("`generate`, SmolLM2-135M, 64 tokens after 32", "a prompt of 512 tokens")
Runs = dict[str, Callable[[], Any]]
_THREADS, _NEW_TOKENS = 2, 64


def converted(model: Any, contender: str, **settings: Any) -> Any:
    import torch

    import graph_quant as gq

    torch.set_num_threads(_THREADS)
    if contender in (FLOAT, AO):
        return model if contender == FLOAT else torch_ao(model)
    settings |= {IN_FLOATS: {"attention": "float32"}, FOUR_BIT: {"weights": "uint4"}}.get(
        contender, {}
    )
    q = gq.quantize_dynamic(model, gq.Config(**settings))
    return q if contender == DROP_IN else gq.compile(q)


def _in_onnx_runtime(model: Any, example: dict[str, Any], folder: Path, name: str) -> Any:
    from tools.bench.contenders import CONTENDERS, Source

    peer = next(one for one in CONTENDERS if one.name == f"{ONNX}, optimizer")
    peer.build(Source(model.eval(), example, [], folder, name), folder / "int8")
    return peer.read(folder / "int8", _THREADS)


def _onnx_encoder(sentences: list[str], folder: Path) -> Callable[[], Any]:
    """On the batches that `encode` makes, with tokenizing and pooling."""
    import torch

    from tools.bench.encoder import LastHiddenState

    model, tokenizer = pretrained(MINILM)

    def tokens(batch: list[str]) -> dict[str, Any]:
        encoded = tokenizer(batch, padding=True, truncation=True, return_tensors="np")
        return {name: encoded[name].astype(np.int64) for name in ("input_ids", "attention_mask")}

    example = {name: torch.from_numpy(x) for name, x in tokens(sentences[:2]).items()}
    bind = _in_onnx_runtime(LastHiddenState(model), example, folder, MINILM)

    def encode() -> Any:
        ordered = sorted(sentences, key=len, reverse=True)
        batches = (tokens(ordered[i : i + 32]) for i in range(0, len(ordered), 32))
        sums = np.concatenate(
            [(x["attention_mask"][:, None].astype(np.float32) @ bind(x)())[:, 0] for x in batches]
        )
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return encode


def _pairs_of(data: Path) -> list[list[str]]:
    with (data / "stsb-dev.csv").open(encoding="utf-8-sig", newline="") as file:
        return [*filter(None, csv.reader(file))]


def sentences_of(data: Path) -> list[str]:
    return [row[0] for row in _pairs_of(data)[:500]]


def encode(contender: str, data: Path, folder: Path) -> Runs:
    sentences = sentences_of(data)
    label = "`encode`, MiniLM, 500 sentences"
    if contender == ONNX:
        return {label: _onnx_encoder(sentences, folder)}
    from sentence_transformers import SentenceTransformer

    model = converted(SentenceTransformer(MINILM, device="cpu"), contender, skip_padding=True)
    return {label: functools.partial(model.encode, sentences)}


def rerank(contender: str, data: Path, folder: Path) -> Runs:
    import torch

    from tools.bench.encoder import Logits

    model, tokenizer = pretrained(RERANKER, "AutoModelForSequenceClassification")
    firsts, seconds = zip(*(row[:2] for row in _pairs_of(data)[:64]), strict=True)
    batch = dict(tokenizer([*firsts], [*seconds], padding=True, return_tensors="pt"))
    batch = {name: batch[name] for name in ("input_ids", "attention_mask", "token_type_ids")}
    label = "the ms-marco MiniLM reranker, one padded batch of 64 pairs"
    if contender == ONNX:
        bind = _in_onnx_runtime(Logits(model), batch, folder, RERANKER)
        return {label: bind({name: x.numpy() for name, x in batch.items()})}
    model = converted(model, contender, skip_padding=True)
    return {label: torch.no_grad()(functools.partial(model, **batch))}


def generate(contender: str, data: Path, folder: Path) -> Runs:
    # Its greedy text repeats itself, which would flatter drafts.
    os.environ["GRAPH_QUANT_DRAFTS"] = "0"
    model, tokenizer = pretrained(SMOLLM, "AutoModelForCausalLM")
    text = (data / "wikitext2-valid.txt").read_text(encoding="utf-8-sig")[:8000]
    model, encoded = converted(model, contender), tokenizer(text, return_tensors="pt")

    def run(prompt: int, new: int) -> None:
        given = {name: x[:, :prompt] for name, x in encoded.items()}
        model.generate(**given, min_new_tokens=new, max_new_tokens=new, do_sample=False)

    runs = (functools.partial(run, 32, _NEW_TOKENS), functools.partial(run, 512, 1))
    return dict(zip(_GENERATING, runs, strict=True))


def transcribe(contender: str, data: Path, folder: Path) -> Runs:
    import transformers

    model, tokenizer = pretrained(WHISPER, "WhisperForConditionalGeneration")
    extract = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    features = extract(speech(), sampling_rate=16000, return_tensors="pt").input_features
    if contender == CT2:
        import ctranslate2

        ctranslate2.converters.TransformersConverter(WHISPER).convert(
            str(folder), quantization="int8", force=True
        )
        peer = ctranslate2.models.Whisper(str(folder), compute_type="int8", intra_threads=_THREADS)
        start = [["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]]
        given = ctranslate2.StorageView.from_array(features.contiguous().numpy())

        def ids() -> Any:
            return peer.generate(given, start, beam_size=1)[0].sequences_ids[0]
    else:
        model = converted(model, contender)

        def ids() -> Any:
            return model.generate(features, language="en", task="transcribe")[0]

    return {
        "`generate`, Whisper-base, 25 s of speech": lambda: tokenizer.decode(
            ids(), skip_special_tokens=True
        ).strip()
    }


JOBS = {
    encode: [FLOAT, AO, DROP_IN, COMPILED, ONNX],
    rerank: [FLOAT, AO, DROP_IN, COMPILED, ONNX],
    generate: [FLOAT, AO, DROP_IN, COMPILED, FOUR_BIT],
    transcribe: [FLOAT, AO, DROP_IN, COMPILED, IN_FLOATS, CT2],
}


class _Served:
    def __init__(self, job: Callable[..., Runs], *arguments: Any) -> None:
        self._runs = job(*arguments)

    def labels(self) -> list[str]:
        return list(self._runs)

    def run(self, label: str) -> tuple[float, str | None]:
        """A run may give a text."""
        start = time.perf_counter()
        result = self._runs[label]()
        seconds = time.perf_counter() - start
        return seconds, result if isinstance(result, str) else None


def _measure(workers: dict[str, Worker], label: str, rounds: int) -> dict[str, Any]:
    first = {name: worker.ask("run", label) for name, worker in workers.items()}
    for name in (x for x in workers if x.startswith(COMPILED)):
        # Its second call writes the journals.
        workers[name].ask("run", label)

    def seconds(name: str) -> float:
        return workers[name].ask("run", label)[0]

    calls = {name: functools.partial(seconds, name) for name in workers}
    # Float is far behind, and would only make the run long.
    ms = median_ms(in_turns(calls, rounds, continues=lambda name, _: name != FLOAT))
    return {
        name: {"ms": ms[name]}
        | ({} if text is None else {"has_floats_text": text == first[FLOAT][1]})
        for name, (_, text) in first.items()
    }


def run(rounds: int, data: Path | None) -> dict[str, Any]:
    """results[job][contender][figure]"""
    if data is None:
        raise SystemExit("the jobs need real text: give --data")
    results = {}
    for job, names in JOBS.items():
        with tempfile.TemporaryDirectory() as folder:
            workers = {name: Worker(_Served, job, name, data, Path(folder)) for name in names}
            for label in workers[FLOAT].ask("labels"):
                able = {name: x for name, x in workers.items() if label in x.ask("labels")}
                results[label] = _measure(able, label, rounds)
                print(label, results[label], flush=True)
            for worker in workers.values():
                worker.close()
    return results


def table(results: dict[str, Any]) -> str:
    def cell(job: dict[str, Any], name: str) -> str:
        ratio = f" ({job[AO]['ms'] / job[name]['ms']:.2f}x)" * (name not in (FLOAT, AO))
        return (
            f"{job[name]['ms']:.0f}{ratio}{'' if job[name].get('has_floats_text', True) else '*'}"
        )

    main = (FLOAT, AO, DROP_IN, COMPILED)
    rows = [
        [
            label,
            *(cell(job, name) for name in main),
            "; ".join(f"{name}: {cell(job, name)}" for name in job if name not in main),
        ]
        for label, job in results.items()
    ]
    return markdown_table(["ms (speed-up over torch.ao)", *main, "others"], rows)
