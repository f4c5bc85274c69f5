"""Decoding with random weights in the shapes of current models, against a plain read of them."""

import functools
import os
import tempfile
from pathlib import Path

import torch
import transformers

import graph_quant as gq
from graph_quant.hf import QuantizationConfig
from tools.bench.loading import peak_while
from tools.bench.plain_read import seconds_to_read
from tools.bench.turns import in_turns, median_ms, seconds_of
from tools.bench.worker import Worker
from tools.common import markdown_table

_THREADS, _PROMPT, _TOKENS = 2, 8, 32
_STACK = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size")
_HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")
MIXTURE = "a mixture of 64 experts, 8 to a token"
# Each with its type, its sizes as above, and its other settings.
_MODELS: dict[str, tuple[str, tuple[int, ...], dict[str, object]]] = {
    "Qwen3-0.6B": ("qwen3", (1024, 3072, 28, 151936, 16, 8, 128), {"tie_word_embeddings": True}),
    "Gemma 3 270M": ("gemma3_text", (640, 2048, 18, 262144, 4, 1, 256), {"sliding_window": 512}),
    "LFM2-350M": (
        "lfm2",
        (1024, 6656, 16, 65536, 16, 8, 64),
        {"full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    ),
    MIXTURE: (
        "qwen3_moe",
        (1024, 3072, 12, 32000, 16, 4, 64),
        {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 512},
    ),
}


def _write_random_model(label: str, folder: Path) -> None:
    kind, sizes, settings = _MODELS[label]
    named = dict(zip((*_STACK, *_HEADS), sizes, strict=True))
    config = transformers.AutoConfig.for_model(kind, **named, **settings)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def _folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


class _Model:
    def __init__(self, folder: Path, is_float: bool) -> None:
        torch.set_num_threads(_THREADS)
        options = {"quantization_config": QuantizationConfig()} if is_float else {}
        load = transformers.AutoModelForCausalLM.from_pretrained
        self._model, self._peak = peak_while(functools.partial(load, folder, **options))

    def peak(self) -> int:
        return self._peak

    def save(self, folder: Path) -> None:
        self._model.save_pretrained(folder)

    def _read_weights(self) -> int:
        """How many a token reads. It reads one row of an embedding that no linear shares."""
        config, count = self._model.config, 0
        for layer in gq.summary(self._model).quantized:
            if layer.kind == "experts":
                count += layer.parameters * config.num_experts_per_tok // config.num_experts
            elif layer.kind != "embedding":
                count += layer.parameters
        return count

    def time(self, rounds: int) -> dict[str, float]:
        """Milliseconds for each token."""
        model = gq.compile(self._model)
        # Random weights repeat one token, so drafts would hide the time of a step.
        os.environ["GRAPH_QUANT_DRAFTS"] = "0"
        prompt = torch.arange(100, 100 + _PROMPT)[None]

        def generate(count: int) -> None:
            model.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False)

        generate(1 + _TOKENS)
        calls = {
            "prompt": lambda: seconds_of(lambda: generate(1)),
            "whole": lambda: seconds_of(lambda: generate(1 + _TOKENS)),
            "read": functools.partial(seconds_to_read, self._read_weights()),
        }
        ms = median_ms(in_turns(calls, rounds))
        return {"token": (ms["whole"] - ms["prompt"]) / _TOKENS, "read": ms["read"]}


def _measure(label: str, rounds: int, folder: Path) -> dict[str, float]:
    floats, codes = folder / "float32", folder / "int8"
    _write_random_model(label, floats)
    worker = Worker(_Model, floats, True)
    found = {"float32": _folder_bytes(floats), "quantizing": worker.ask("peak")}
    worker.ask("save", codes)
    worker.close()
    worker = Worker(_Model, codes, False)
    found |= {"int8": _folder_bytes(codes), "loading": worker.ask("peak")}
    found |= worker.ask("time", rounds)
    worker.close()
    return found


def run(rounds: int) -> dict[str, dict[str, float]]:
    results = {}
    for label in _MODELS:
        with tempfile.TemporaryDirectory() as folder:
            results[label] = _measure(label, rounds, Path(folder))
    return results


def table(results: dict[str, dict[str, float]]) -> str:
    rows = [
        [
            label,
            f"{x['int8'] / 1e6:.0f} ({x['int8'] / x['float32']:.1%})",
            f"{x['loading'] / x['int8']:.2f}x; {x['quantizing'] / x['int8']:.2f}x",
            f"{x['token']:.1f}",
            f"{x['read']:.1f} ({x['read'] / x['token']:.0%})",
        ]
        for label, x in results.items()
    ]
    headings = [
        "",
        "folder, MB (of float32)",
        "peak memory / folder size: loading; quantizing while loading",
        "ms per token",
        "ms to read the weights (share of a token)",
    ]
    return markdown_table(headings, rows)
