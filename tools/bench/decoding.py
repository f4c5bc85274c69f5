"""The native decoding loop on 2 threads: against llama.cpp, against a plain read, and in use."""

import functools
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

import graph_quant as gq
from tools.bench import llama_cpp
from tools.bench.plain_read import seconds_to_read
from tools.bench.turns import in_turns, median_ms, seconds_of
from tools.bench.worker import Worker
from tools.common import SMOLLM, SMOLLM_LARGE, markdown_table, pretrained

_THREADS, _PROMPT, _NEW_TOKENS, _DEPTH = 2, 32, 64, 2048
_CALLERS, _CHAT_LENGTH, _TURN_LENGTH = 4, 700, 24
_STEP_ROWS = (1, 2, 4, 8)
# Each gives the seconds that it took.
Timed = Callable[[], float]


def _with_lora(model: torch.nn.Module) -> torch.nn.Module:
    """PEFT's default: rank 8, on the queries and the values."""
    import peft

    adapted: torch.nn.Module = peft.get_peft_model(model, peft.LoraConfig())
    return adapted.eval()


class _Jobs:
    def __init__(self, name: str, weights: str, data: Path, has_lora: bool = False) -> None:
        torch.set_num_threads(_THREADS)
        # These prompts lead to repetitive text, which would flatter drafts.
        os.environ["GRAPH_QUANT_DRAFTS"] = "0"
        model, self._tokenizer = pretrained(name, "AutoModelForCausalLM")
        self._weight_count = sum(x.numel() for x in model.parameters())
        model = gq.quantize_dynamic(model, gq.Config(weights), inplace=True)
        self._model = gq.compile(_with_lora(model) if has_lora else model)
        text = (data / "wikitext2-valid.txt").read_text(encoding="utf-8-sig")[:16000]
        self._ids: Tensor = self._tokenizer(text, return_tensors="pt").input_ids
        self._generate(self._ids[:, :_PROMPT], 3 * _NEW_TOKENS)

    def _generate(self, prompt: Tensor, tokens: int = _NEW_TOKENS, **settings: object) -> float:
        settings = {"min_new_tokens": tokens, "max_new_tokens": tokens} | settings
        return seconds_of(lambda: self._model.generate(prompt, **settings))

    def _keep_prompts(self, tokens: int) -> None:
        gq.compile(self._model, gq.Config(reuse_prompts=tokens))
        self._generate(self._ids[:, -1:], 1)

    def read(self) -> float:
        """As many bytes as the int8 weights have, once for each token."""
        return _NEW_TOKENS * seconds_to_read(self._weight_count)

    def short(self) -> float:
        return self._generate(self._ids[:, :_PROMPT])

    def step(self, rows: int) -> float:
        """One step for that many texts, whose prompts have one token."""
        return self._generate(self._ids[0, :rows, None]) / _NEW_TOKENS

    def sampled(self) -> float:
        return self._generate(self._ids[:, :_PROMPT], do_sample=True, top_p=0.9, top_k=0)

    def threads(self) -> float:
        """For one caller's share of the tokens."""
        prompts = self._ids[:, : _CALLERS * _PROMPT].split(_PROMPT, 1)
        with ThreadPoolExecutor(_CALLERS) as pool:
            return seconds_of(lambda: [*pool.map(self._generate, prompts)]) / _CALLERS

    def _quote(self, **settings: object) -> float:
        """The prompt has a passage and then its beginning, which the model goes on with."""
        passage = self._ids[:, 40:168]
        return self._generate(torch.cat([passage, passage[:, :16]], 1), 96, **settings)

    def quote(self) -> float:
        return self._quote()

    def quote_with_lookup(self) -> float:
        return self._quote(prompt_lookup_num_tokens=10)

    def start_reusing(self) -> None:
        self._keep_prompts(2 * _DEPTH)
        self._generate(self._ids[:, :_DEPTH], 2 * _NEW_TOKENS)

    def deep(self) -> float:
        """The prompt is reused, but for its last token."""
        return self._generate(self._ids[:, :_DEPTH])

    def _new_turn(self) -> Tensor:
        return torch.randint(100, 10_000, (1, _TURN_LENGTH))

    def turn_alone(self) -> float:
        return self._generate(self._new_turn(), 1)

    def turn_in_a_chat(self) -> float:
        return self._generate(torch.cat([self._ids[:, :_CHAT_LENGTH], self._new_turn()], 1), 1)


def _peers(file: Path, prefix: str, depth: int = 0) -> dict[str, Timed]:
    calls: dict[str, Timed] = {}
    for build in llama_cpp.available():
        deep = build.at_depth.format(depth=depth, tokens=_NEW_TOKENS)
        job = deep if depth else f"-p 0 -n 0 -pg {_PROMPT},{_NEW_TOKENS}"
        for variant in build.variants:
            run = functools.partial(llama_cpp.seconds, build, file, _THREADS, f"{job} {variant}")
            calls[f"{prefix}: {build.name} {variant}".strip()] = run
    return calls


def _measure(name: str, rounds: int, data: Path, folder: Path) -> dict[str, float]:
    eight, four = (Worker(_Jobs, name, weights, data) for weights in ("int8", "uint4"))
    adapted = Worker(_Jobs, name, "int8", data, True)
    files = {
        scheme: llama_cpp.quantized_file(name, scheme, folder) if llama_cpp.available() else folder
        for scheme in ("Q8_0", "Q4_0")
    }

    def jobs(*methods: str) -> dict[str, Timed]:
        return {method: functools.partial(eight.ask, method) for method in methods}

    short = jobs("read", "short", "sampled", "threads", "quote", "quote_with_lookup")
    short["uint4"] = functools.partial(four.ask, "short")
    short["lora"] = functools.partial(adapted.ask, "short")
    peers = _peers(files["Q8_0"], "short") | _peers(files["Q4_0"], "uint4")
    turns = in_turns(short | peers, rounds)
    steps: dict[str, Timed] = {
        f"{weights} step of {rows}": functools.partial(worker.ask, "step", rows)
        for weights, worker in (("int8", eight), ("uint4", four))
        for rows in _STEP_ROWS
    }
    turns |= in_turns(steps, 2 * rounds)
    eight.ask("start_reusing")
    turns |= in_turns(jobs("turn_alone", "turn_in_a_chat"), 3 * rounds)
    # The peers compute the whole prompt at each turn.
    turns |= in_turns(jobs("deep") | _peers(files["Q8_0"], "deep", _DEPTH), min(rounds, 3))
    for worker in (eight, four, adapted):
        worker.close()
    return median_ms(turns)


def run(rounds: int, data: Path | None) -> dict[str, dict[str, float]]:
    if data is None:
        raise SystemExit("decoding needs real text: give --data")
    results = {}
    for name in (SMOLLM, SMOLLM_LARGE):
        with tempfile.TemporaryDirectory() as folder:
            results[name] = _measure(name, rounds, data, Path(folder))
        print(name, results[name], flush=True)
    return results


def _against_peers(job: str, ms: dict[str, float]) -> str:
    cells = [f"{ms[job]:.0f}"]
    for build in (llama_cpp.UPSTREAM, llama_cpp.FORK):
        if times := [x for name, x in ms.items() if name.startswith(f"{job}: {build.name}")]:
            cells.append(f"{build.name} {min(times):.0f} ({min(times) / ms[job]:.2f}x)")
    return "; ".join(cells)


def _steps(weights: str, ms: dict[str, float]) -> str:
    times = {rows: ms[f"{weights} step of {rows}"] for rows in _STEP_ROWS}
    return f"{'; '.join(f'{x:.1f}' for x in times.values())} ({times[4] / times[1]:.2f})"


_ROWS: dict[str, Callable[[dict[str, float]], str]] = {
    "int8 against Q8_0, 64 tokens after 32": functools.partial(_against_peers, "short"),
    "reading the int8 weights 64 times (share of the int8 time)": lambda ms: (
        f"{ms['read']:.0f} ({ms['read'] / ms['short']:.0%})"
    ),
    "`uint4` against Q4_0": functools.partial(_against_peers, "uint4"),
    "int8 against Q8_0, 64 tokens at depth 2048": functools.partial(_against_peers, "deep"),
    "an int8 step of 1, 2, 4 and 8 rows (4 relative to 1)": functools.partial(_steps, "int8"),
    "the same in `uint4`": functools.partial(_steps, "uint4"),
    "an unmerged LoRA of rank 8 on queries and values (time relative to none)": lambda ms: (
        f"{ms['lora']:.0f} ({ms['lora'] / ms['short']:.2f})"
    ),
    "sampling with `top_p=0.9` and no `top_k` (time relative to greedy)": lambda ms: (
        f"{ms['sampled']:.0f} ({ms['sampled'] / ms['short']:.2f})"
    ),
    "four concurrent callers (throughput relative to one)": lambda ms: (
        f"{_CALLERS * ms['threads']:.0f} ({ms['short'] / ms['threads']:.2f}x)"
    ),
    "quoting 96 tokens of a 144-token prompt, without and with prompt lookup": lambda ms: (
        f"{ms['quote']:.0f}; {ms['quote_with_lookup']:.0f} "
        f"({ms['quote'] / ms['quote_with_lookup']:.2f}x)"
    ),
    "first token of a 24-token prompt, alone and after 700 reused tokens": lambda ms: (
        f"{ms['turn_alone']:.0f}; {ms['turn_in_a_chat']:.0f}"
    ),
}


def table(results: dict[str, dict[str, float]]) -> str:
    names = [name.partition("/")[2] for name in results]
    rows = [[label, *map(cell, results.values())] for label, cell in _ROWS.items()]
    return markdown_table(["ms (speed-up over the peer)", *names], rows)
