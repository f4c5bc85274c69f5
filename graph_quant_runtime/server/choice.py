"""One answer as it is written: picking its tokens, and turning them into text up to a stop."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from graph_quant_runtime.errors import require
from graph_quant_runtime.program import Array, pick_token
from graph_quant_runtime.sequence import NO_DISTRIBUTION, Picking, Tokens
from graph_quant_runtime.tokenizer import TextStream

if TYPE_CHECKING:
    from llguidance import LLMatcher

# OpenAI's value for a token that cannot occur. JSON has no infinity.
_IMPOSSIBLE = -9999.0


class Logprobs(NamedTuple):
    """A token's log-probability, and those of the likeliest ones, before any option applies."""

    token: int
    value: float
    best: list[tuple[int, float]]
    # Where its text begins in the answer.
    offset: int = 0


@dataclass
class Piece:
    """A part of an answer. The last has a `finish_reason`."""

    text: str = ""
    logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: str | None = None


@dataclass(frozen=True)
class Steering:
    """The options that the decoding loop lacks, so that Python must see each token's logits."""

    bias: Mapping[int, float]
    frequency_penalty: float
    presence_penalty: float
    # How many of the likeliest tokens get their log-probabilities, if any are asked for.
    alternatives: int | None
    matcher: "LLMatcher | None"

    def __bool__(self) -> bool:
        has_penalty = self.frequency_penalty or self.presence_penalty
        return bool(self.bias or has_penalty or self.matcher or self.alternatives is not None)


def _logprobs(logits: Array, token: int, count: int) -> Logprobs:
    shifted = logits - logits.max()
    values = np.fmax(shifted - np.log(np.exp(shifted).sum()), _IMPOSSIBLE)
    count = min(count, len(values))
    best = np.argpartition(values, -count)[-count:].tolist() if count else []
    ranked = sorted(((x, float(values[x])) for x in best), key=lambda x: (-x[1], x[0]))
    return Logprobs(token, float(values[token]), ranked)


def open_end(text: str, marks: Sequence[str]) -> int:
    """Returns the length of the longest end of the text that may turn out to begin a mark."""
    sizes = (n for mark in marks for n in range(1, len(mark)) if text.endswith(mark[:n]))
    return max(sizes, default=0)


class Choice:
    """A `Reader` that sends its answer on in pieces."""

    def __init__(
        self,
        prompt: Tokens,
        picking: Picking,
        final_length: int,
        steering: Steering,
        stops: Sequence[str],
        stream: TextStream,
        is_over: threading.Event,
    ) -> None:
        self.picking, self.final_length, self.needs_logits = picking, final_length, bool(steering)
        self._steering, self._stops, self._stream = steering, stops, stream
        self._matcher = steering.matcher and steering.matcher.deep_copy()
        self._is_over = is_over
        self._tokens, self._prompt_length = prompt.tolist(), len(prompt)
        self._text, self._sent = "", 0
        self._unsent_logprobs: list[Logprobs] = []
        self.send: Callable[[Piece], object] = lambda _: None

    @property
    def token_count(self) -> int:
        return len(self._tokens) - self._prompt_length

    def choose(self, logits: Array) -> int:
        steering, scores, tokens = self._steering, logits.copy(), np.array(self._tokens)
        scores[[*steering.bias]] += np.array([*steering.bias.values()], np.float32)
        written, counts = np.unique(tokens[self._prompt_length :], return_counts=True)
        scores[written] -= steering.frequency_penalty * counts + steering.presence_penalty
        if self._matcher:
            is_allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(scores)]
            scores[is_allowed == 0] = -np.inf
        picking = self.picking
        token = pick_token(scores, tokens, picking.settings, picking.hidden, picking.seed)
        require(token >= 0 and np.isfinite(scores[token]), NO_DISTRIBUTION)
        if self._matcher and not self._matcher.consume_token(token):
            require(False, f"the schema cannot be followed: {self._matcher.get_error()}")
        if steering.alternatives is not None and token not in picking.stops:
            found = _logprobs(logits, token, steering.alternatives)
            self._unsent_logprobs.append(found._replace(offset=len(self._text)))
        return token

    def _take(self, token: int) -> str | None:
        """Adds a token's text, and returns the finish reason if the answer ends with it."""
        self._tokens.append(token)
        is_end = token in self.picking.stops
        if not is_end:
            self._text += self._stream.add(token)
        is_whole = is_end or bool(self._matcher and self._matcher.is_stopped())
        is_last = is_whole or len(self._tokens) >= self.final_length
        if is_last:
            self._text += self._stream.rest()
        starts = [x for stop in self._stops if (x := self._text.find(stop, self._sent)) >= 0]
        if starts:
            self._text = self._text[: min(starts)]
            self._unsent_logprobs = [x for x in self._unsent_logprobs if x.offset < min(starts)]
        return "stop" if starts or is_whole else "length" if is_last else None

    def add(self, tokens: list[int]) -> bool:
        reason = next(filter(None, map(self._take, tokens)), None)
        unsent = self._text[self._sent :]
        end = len(self._text) - (0 if reason else open_end(unsent, self._stops))
        if reason or end > self._sent:
            count = sum(bool(reason) or x.offset < end for x in self._unsent_logprobs)
            self.send(Piece(self._text[self._sent : end], self._unsent_logprobs[:count], reason))
            del self._unsent_logprobs[:count]
            self._sent = end
        return not (reason or self._is_over.is_set())
