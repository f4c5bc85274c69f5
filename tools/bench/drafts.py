"""What drafts gain on chats, through the runtime on 2 threads."""

import functools
import os
import statistics
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import graph_quant_runtime
from graph_quant_runtime.language_model import LanguageModel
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
# For each job, the tokens a second without drafts and with them.
Speeds = dict[str, list[float]]


def _speeds(
    model: LanguageModel, options: dict[str, object], callers: int, rounds: int
) -> list[float]:
    prompts = [model.chat_prompt([{"role": "user", "content": x}], {}) for x in _QUESTIONS]
    answers: dict[tuple[int, ...], list[int]] = {}

    def answer(prompt: list[int]) -> None:
        tokens = [*model.generate(prompt, {"max_new_tokens": _MOST_TOKENS, **options})]
        if answers.setdefault((*prompt,), tokens) != tokens:
            raise SystemExit("drafts have changed a token")

    def seconds(switch: str) -> float:
        os.environ["GRAPH_QUANT_DRAFTS"] = switch
        with ThreadPoolExecutor(callers) as pool:
            return seconds_of(lambda: [*pool.map(answer, prompts)])

    turns = in_turns({switch: functools.partial(seconds, switch) for switch in "01"}, rounds)
    del os.environ["GRAPH_QUANT_DRAFTS"]
    return [sum(map(len, answers.values())) / statistics.median(turns[x]) for x in "01"]


def measure(folder: Path, rounds: int) -> Speeds:
    model = graph_quant_runtime.load(folder, threads=_THREADS).part(LanguageModel)
    return {name: _speeds(model, *job, rounds) for name, job in _JOBS.items()}


def run(rounds: int) -> dict[str, Speeds]:
    results = {}
    for name, weights in ((SMOLLM, "int8"), (SMOLLM, "uint4"), (SMOLLM_LARGE, "int8")):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / "chat"
            arguments = ["quantize", name, "--weights", weights, "-o", f"{folder}/"]
            subprocess.run([*COMMAND, *arguments], check=True)
            results[f"{name.partition('/')[2]}, `{weights}`"] = measure(folder, rounds)
    return results


def table(results: dict[str, Speeds]) -> str:
    rows = [
        [name, *(f"{off:.0f}; {on:.0f} ({on / off:.2f}x)" for off, on in speeds.values())]
        for name, speeds in results.items()
    ]
    return markdown_table(["tokens a second: without drafts; with them", *_JOBS], rows)
