"""Chats through the runtime on 2 threads: what drafts gain, and how ik_llama.cpp compares."""

import functools
import itertools
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import graph_quant_runtime
from graph_quant_runtime.language_model import LanguageModel
from tools.bench import llama_cpp
from tools.bench.serving import COMMAND
from tools.bench.turns import in_turns, seconds_of
from tools.common import SMOLLM, SMOLLM_LARGE, markdown_table

_THREADS, _MOST_TOKENS, _CALLERS = 2, 128, 4
_QUESTIONS = (
    "My sourdough keeps coming out flat. What am I doing wrong?",
    "In two paragraphs, tell the history of the Suez Canal.",
    "A train covers 210 km in 2.5 hours. Work out its average speed.",
    "Draft an email that asks my landlord to mend the heating.",
    "I need a SQL query that counts orders for each customer.",
    "Are bats really blind?",
    "Plan three days in Lisbon for a family with a toddler.",
    "Compose a poem about frost on a window.",
    "Should a small shop rent or buy its premises?",
    "Teach me the difference between 'affect' and 'effect'.",
    "My laptop's fan is loud even when idle. Any ideas?",
    "Invent a bedtime story about a hedgehog who collects buttons.",
    "Show how to reverse a linked list in C.",
    "When did people first domesticate horses, and where?",
    "Help! I have a job interview tomorrow and feel sick with nerves.",
    "Name five houseplants that survive in a dark room.",
    "Does compound interest matter much over only five years?",
    "Pretend that you are a ship's cook, and greet a new sailor.",
    "Where do the colours of a rainbow come from?",
    "Outline a lesson on fractions for nine-year-olds.",
)
_GREEDY: dict[str, object] = {"do_sample": False}
_SAMPLED: dict[str, object] = {"do_sample": True, "temperature": 0.7, "top_k": 50, "seed": 0}
_JOBS = {
    "greedy": (_GREEDY, 1),
    "temperature 0.7": (_SAMPLED, 1),
    f"greedy, {_CALLERS} callers": (_GREEDY, _CALLERS),
}
_SCHEMES = {"int8": "Q8_0", "uint4": "Q4_0"}
_PEER_OPTIONS = (
    "",
    "-rtr",
    "-rtr --spec-type ngram-mod:n_max=3,n_min=1,ngram_size_n=3",
    "-rtr --spec-type suffix:n_max=3,n_min=1,suffix_min_match_len=2",
)
# A contender gives its tokens a second.
Contenders = dict[str, Callable[[], float]]
# For each job and each contender.
Speeds = dict[str, dict[str, float]]


def _ours(
    model: LanguageModel, prompts: list[list[int]], options: dict[str, object], callers: int
) -> Contenders:
    answers: dict[tuple[int, ...], list[int]] = {}

    def answer(prompt: list[int]) -> None:
        tokens = [*model.generate(prompt, {"max_new_tokens": _MOST_TOKENS, **options})]
        if answers.setdefault((*prompt,), tokens) != tokens:
            raise SystemExit("drafts have changed a token")

    def speed(switch: str) -> float:
        os.environ["GRAPH_QUANT_DRAFTS"] = switch
        with ThreadPoolExecutor(callers) as pool:
            seconds = seconds_of(lambda: [*pool.map(answer, prompts)])
        del os.environ["GRAPH_QUANT_DRAFTS"]
        return sum(map(len, answers.values())) / seconds

    return {"off": functools.partial(speed, "0"), "on": functools.partial(speed, "1")}


def _peers(file: Path, prompts: list[list[int]], options: dict[str, object]) -> Contenders:
    picking = {"temperature": 0, "top_k": 1, "top_p": 1, "min_p": 0, "repeat_penalty": 1}
    requests = [{"prompt": x, "n_predict": _MOST_TOKENS, **picking, **options} for x in prompts]
    speed = functools.partial(llama_cpp.tokens_a_second, file, _THREADS)
    return {f"peer {x}": functools.partial(speed, x, requests) for x in _PEER_OPTIONS}


def _best_peer(speeds: dict[str, float]) -> str | None:
    return max((x for x in speeds if x.startswith("peer")), key=speeds.__getitem__, default=None)


def _continues(name: str, first_round: dict[str, float]) -> bool:
    return name in ("off", "on", _best_peer(first_round))


def measure(folder: Path, peer_file: Path | None, rounds: int) -> Speeds:
    model = graph_quant_runtime.load(folder, threads=_THREADS).part(LanguageModel)
    prompts = [model.chat_prompt([{"role": "user", "content": x}], {}) for x in _QUESTIONS]
    speeds = {}
    for job, (options, callers) in _JOBS.items():
        contenders = _ours(model, prompts, options, callers)
        if peer_file and callers == 1:
            contenders |= _peers(peer_file, prompts, options)
        turns = in_turns(contenders, rounds, continues=_continues)
        speeds[job] = {x: statistics.median(y) for x, y in turns.items() if len(y) == rounds}
        print(folder.name, job, turns, flush=True)
    return speeds


def run(rounds: int) -> dict[str, Speeds]:
    has_peer = llama_cpp.FORK in llama_cpp.available()
    results = {}
    for name, weights in itertools.product((SMOLLM, SMOLLM_LARGE), _SCHEMES):
        with tempfile.TemporaryDirectory() as scratch:
            folder, scheme = Path(scratch) / weights, _SCHEMES[weights]
            arguments = ["quantize", name, "--weights", weights, "-o", f"{folder}/"]
            subprocess.run([*COMMAND, *arguments], check=True)
            file = llama_cpp.quantized_file(name, scheme, Path(scratch)) if has_peer else None
            results[f"{name.partition('/')[2]}, `{weights}`"] = measure(folder, file, rounds)
    return results


def _cell(speeds: dict[str, float]) -> str:
    ours = f"{speeds['off']:.0f}; {speeds['on']:.0f}"
    peer = _best_peer(speeds)
    return f"{ours}; {speeds[peer]:.0f} ({speeds['on'] / speeds[peer]:.2f}x)" if peer else ours


def table(results: dict[str, Speeds]) -> str:
    rows = [[name, *map(_cell, speeds.values())] for name, speeds in results.items()]
    heading = "tokens a second: without drafts; with them; ik_llama.cpp (our speed-up)"
    return markdown_table([heading, *_JOBS], rows)
