"""What a fresh process pays before a compiled model is warm. Each job gets a process of its own."""

import copy
import functools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tools.bench.jobs import AO, COMPILED, DROP_IN, WHISPER, converted, sentences_of
from tools.bench.turns import in_turns, median_ms, seconds_of
from tools.bench.worker import Worker
from tools.common import MINILM, SMOLLM, markdown_table, pretrained, speech

Calls = dict[str, Callable[[], Any]]
_LATER_RUNS, _SHORT_CALLS = 5, 15
_TOKENS = {"min_new_tokens": 64, "max_new_tokens": 64, "do_sample": False}
_SHORT = "MiniLM, one call of 16 tokens"


def encode(contender: str, data: Path) -> Calls:
    from sentence_transformers import SentenceTransformer

    model = converted(SentenceTransformer(MINILM, device="cpu"), contender)
    sentences = sentences_of(data)
    return {
        "MiniLM `encode`, one query": functools.partial(model.encode, sentences[0]),
        "then a batch without padding": functools.partial(model.encode, sentences[:1] * 8),
        "then 100 sentences": functools.partial(model.encode, sentences[:100]),
    }


def generate(contender: str, data: Path) -> Calls:
    model, tokenizer = pretrained(SMOLLM, "AutoModelForCausalLM")
    text = (data / "wikitext2-valid.txt").read_text(encoding="utf-8-sig")[:2000]
    model, ids = converted(model, contender), tokenizer(text, return_tensors="pt").input_ids
    prompt, batch = ids[:, :32], ids[:, :128].view(4, 32)
    padded = batch.new_ones(4, 32).triu()
    run = functools.partial(model.generate, **_TOKENS)

    def second_turn() -> None:
        first = model.generate(prompt, max_new_tokens=2, return_dict_in_generate=True)
        longer = ids[:, :48].clone()
        longer[:, :34] = first.sequences
        run(longer, past_key_values=copy.deepcopy(first.past_key_values))

    return {
        "SmolLM2-135M `generate`, 64 tokens": lambda: run(prompt),
        "then a batch of 4": lambda: run(batch, attention_mask=batch.new_ones(4, 32)),
        "then a padded batch": lambda: run(batch, attention_mask=padded),
        "then 4 beams": lambda: run(prompt, num_beams=4),
        "then a reused cache": second_turn,
    }


def transcribe(contender: str, data: Path) -> Calls:
    import transformers

    model = converted(pretrained(WHISPER, "WhisperForConditionalGeneration")[0], contender)
    extract = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    given = extract(speech(), sampling_rate=16000, return_tensors="pt", return_attention_mask=True)
    run = functools.partial(model.generate, **given, language="en", task="transcribe")
    return {
        "Whisper-base, 25 s of speech": run,
        "then 5 beams": lambda: run(num_beams=5),
        "then word timestamps": lambda: run(return_token_timestamps=True),
    }


class _Served:
    def __init__(self, job: Callable[[str, Path], Calls], contender: str, data: Path) -> None:
        self._calls = job(contender, data)
        self._first = {label: seconds_of(call) for label, call in [*self._calls.items()][:1]}

    def excess(self) -> dict[str, float]:
        """For each call, the seconds that its first runs take in all above as many warm ones."""
        first = {
            label: seconds_of(x) for label, x in self._calls.items() if label not in self._first
        }
        found = {}
        for label, seconds in (self._first | first).items():
            later = [seconds_of(self._calls[label]) for _ in range(_LATER_RUNS)]
            warm = statistics.median(later[-3:])
            found[label] = seconds - warm + max(sum(later[:2]) - 2 * warm, 0)
        return found


def _measure(job: Callable[[str, Path], Calls], data: Path, rounds: int) -> dict[str, Any]:
    excesses = []

    def seconds_to_first_result(contender: str) -> float:
        start = time.perf_counter()
        worker = Worker(_Served, job, contender, data)
        seconds = time.perf_counter() - start
        if contender == COMPILED:
            excesses.append(worker.ask("excess"))
        worker.close()
        return seconds

    calls = {name: functools.partial(seconds_to_first_result, name) for name in (AO, COMPILED)}
    starts = in_turns(calls, rounds, pause=0)
    results: dict[str, Any] = {
        label: {"excess_s": statistics.median(one[label] for one in excesses)}
        for label in excesses[0]
    }
    results[next(iter(results))]["from_start_s"] = {
        contender: statistics.median(seconds) for contender, seconds in starts.items()
    }
    return results


def _short_call(rounds: int) -> dict[str, float]:
    import torch

    ids = torch.randint(1000, 2000, (1, 16))
    given = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    models = {name: converted(pretrained(MINILM)[0], name) for name in (DROP_IN, COMPILED)}

    def median_call(name: str) -> float:
        call = functools.partial(models[name], **given)
        return statistics.median(seconds_of(call) for _ in range(_SHORT_CALLS))

    calls = {name: functools.partial(median_call, name) for name in models}
    with torch.no_grad():
        return median_ms(in_turns(calls, 10 * rounds, pause=0))


def run(rounds: int, data: Path | None) -> dict[str, Any]:
    if data is None:
        raise SystemExit("the first calls need real text: give --data")
    results: dict[str, Any] = {}
    for job in (encode, generate, transcribe):
        results |= _measure(job, data, rounds)
        print(results, flush=True)
    return results | {_SHORT: {"ms": _short_call(rounds)}}


def table(results: dict[str, Any]) -> str:
    rows = [
        [
            label,
            *(
                f"{x['from_start_s'][one]:.1f}" if "from_start_s" in x else ""
                for one in (AO, COMPILED)
            ),
            f"{x['excess_s']:.1f}",
        ]
        for label, x in results.items()
        if label != _SHORT
    ]
    heading = [
        "seconds",
        "first result, torch.ao",
        "first result, compiled",
        "warm-up, compiled",
    ]
    short = results[_SHORT]["ms"]
    return (
        f"{markdown_table(heading, rows)}\n\n"
        f"Once warm, one MiniLM call of 16 tokens takes {short[COMPILED]:.1f} ms compiled and "
        f"{short[DROP_IN]:.1f} ms uncompiled ({short[DROP_IN] / short[COMPILED]:.2f}x)."
    )
