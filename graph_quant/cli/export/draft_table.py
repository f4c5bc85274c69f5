"""Makes the table that drafts come from, out of text that the model itself writes."""

import collections
import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError
from graph_quant_runtime.generation_options import UNSUPPORTED
from graph_quant_runtime.language_model import LanguageModel

# csrc/drivers/drafts.cpp reads entries of this form.
_LONGEST_CONTEXT, _LEVEL_BITS, _TOKEN_BITS = 4, 4, 20
_MULTIPLIER = 0x9E3779B97F4A7C15
_WRITERS, _TEXT_TOKENS, _QUESTION_TOKENS = 48, 160, 40
# A model with few tokens has few contexts worth knowing.
_TOKENS_FOR_EACH_OF_THE_VOCABULARY = 4
# How many occurrences of a context weigh as much as what its shorter context says.
_SMOOTHING = 2.0
_MARK = "graphquantmark"
_OPENINGS = (
    "What is|Why|How do I|How does|Explain|Describe|Write a|Write a Python function|List|Give me|"
    "Can you|Tell me about|Suggest|Compare|I am|Please|Which|If|Summarize|Help me"
).split("|")
Context = tuple[int, ...]


def _sampled(
    model: LanguageModel, prompt: list[int], count: int, **options: object
) -> Iterator[int]:
    count = min(count, model.limits.context - len(prompt))
    plain = {**dict.fromkeys(UNSUPPORTED), "do_sample": True, "max_new_tokens": count}
    return model.generate(prompt, plain | options)


def _prompt(model: LanguageModel, number: int) -> list[int]:
    """Returns a chat whose question the model has written, or else a token to go on from."""
    with contextlib.suppress(GraphQuantError):
        opening, tokenizer = _OPENINGS[number % len(_OPENINGS)], model.tokenizer
        before = model.template.render([{"role": "user", "content": _MARK}], {}).partition(_MARK)[0]
        ids = tokenizer.encode(before + opening, add_special_tokens=False).ids
        rest = _sampled(model, ids, _QUESTION_TOKENS, seed=number, temperature=1.0, top_k=200)
        question = tokenizer.decode([*tokenizer.encode(opening).ids, *rest]).partition("\n")[0]
        prompt = model.chat_prompt([{"role": "user", "content": question}], {})
        if len(prompt) < model.limits.context:
            return prompt
    # The first tokens of a vocabulary are its commonest.
    return [number * 7919 % min(model.limits.readable_tokens, 8000)]


def _own_texts(model: LanguageModel, seconds: float) -> list[list[int]]:
    """Returns texts, each after the last few tokens of its prompt, with -1 where those lack."""
    deadline = time.monotonic() + seconds
    count = model.interface["vocabulary"] * _TOKENS_FOR_EACH_OF_THE_VOCABULARY // _TEXT_TOKENS

    def write(number: int) -> list[int]:
        if time.monotonic() > deadline:
            return []
        prompt = _prompt(model, number)
        text = [*[-1] * _LONGEST_CONTEXT, *prompt][-_LONGEST_CONTEXT:]
        for token in _sampled(model, prompt, _TEXT_TOKENS, seed=number, temperature=0.6, top_k=50):
            text.append(token)
            if time.monotonic() > deadline:
                break
        return text

    with ThreadPoolExecutor(_WRITERS) as pool:
        return [*pool.map(write, range(max(count, 1)))]


def _entry(context: Context, token: int, level: int) -> int:
    hashed = 0
    for earlier in reversed(context):
        hashed = (hashed + earlier + 1) * _MULTIPLIER % 2**64
    low_bits = _LEVEL_BITS + _TOKEN_BITS
    return hashed >> low_bits << low_bits | level << _TOKEN_BITS | token


def table_of(texts: list[list[int]]) -> Tensor:
    """Returns an entry for each context that says more than its shorter ones do."""
    followers: dict[Context, collections.Counter[int]] = collections.defaultdict(
        collections.Counter
    )
    for text in texts:
        for end in range(_LONGEST_CONTEXT, len(text)):
            for length in range(1, _LONGEST_CONTEXT + 1):
                followers[(*text[end - length : end],)][text[end]] += 1
    totals = {context: counts.total() for context, counts in followers.items()}

    def chance(context: Context, token: int) -> float:
        if not context:
            return 0.0
        smoothed = followers[context][token] + _SMOOTHING * chance(context[1:], token)
        return smoothed / (totals[context] + _SMOOTHING)

    best: dict[Context, tuple[int, int]] = {(): (-1, 0)}
    entries = []
    for context in sorted(followers, key=len):
        shorter = best[context[1:]]
        if totals[context] == 1 and len(context) > 2:
            best[context] = shorter
            continue
        candidates = [followers[context].most_common(1)[0][0], shorter[0]]
        token = max(candidates, key=lambda x: chance(context, x))
        best[context] = token, int(chance(context, token) * 2**_LEVEL_BITS)
        if best[context] != shorter and token < 2**_TOKEN_BITS:
            entries.append(_entry(context, *best[context]))
    return torch.from_numpy(np.array(sorted(entries), np.uint64).view(np.int64))


def draft_table(model: LanguageModel, seconds: float) -> Tensor:
    """Lets the model write for at most about that long, and returns the table of its habits."""
    return table_of(_own_texts(model, seconds))
