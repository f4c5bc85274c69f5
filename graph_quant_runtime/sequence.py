"""The sequences that the decoding loop advances, under torch and without it."""

import copy
import enum
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graph_quant_runtime.program import Array

Tokens = np.ndarray[tuple[int], np.dtype[np.int64]]
# How many positions a page of the KV cache holds.
PAGE = 32
NO_DISTRIBUTION = (
    "cannot sample, since the scores hold `nan` or `inf`, or hide every token; check the "
    "model's weights and the logits processors"
)
_CACHE_LINE = 64
_MOST_DRAFTED = 15
GREEDY = -1


class Field(enum.IntEnum):
    """The indices of the values in a sequence's state."""

    # How many positions have their keys and values in the pages.
    CACHED = 0
    # How many tokens are known.
    LENGTH = 1
    # The sequence wants no more steps once it is this long. Drafts may take it further.
    PAUSE = 2
    # The length that its tokens, its pages and the tables have room for.
    END = 3
    STATUS = 4
    # The seed for sampling, or GREEDY.
    SEED = 5
    MOST_DRAFTED = 6
    SOURCE_LENGTH = 7


class Status(enum.IntEnum):
    RUNNING = 0
    STOPPED = 1
    NO_DISTRIBUTION = 2


def wants_a_step(state: Sequence[int], gives_logits: bool) -> bool:
    if gives_logits:
        return state[Field.CACHED] < state[Field.LENGTH]
    return state[Field.STATUS] == Status.RUNNING and state[Field.LENGTH] < state[Field.PAUSE]


def page_count(positions: int) -> int:
    return -(-positions // PAGE)


def _new_page(size: int) -> Array:
    """Returns zeros that begin at a cache line, as the kernels read them."""
    room = np.zeros(size + _CACHE_LINE, np.uint8)
    return room[-room.ctypes.data % _CACHE_LINE :][:size]


def drafts_by_default() -> int:
    """Returns how many tokens the loop may draft for a request that does not say."""
    return 0 if os.environ.get("GRAPH_QUANT_DRAFTS") == "0" else _MOST_DRAFTED


class Picking(NamedTuple):
    """The rules for picking a sequence's tokens. `adjust_scores` takes the first two."""

    settings: Array
    hidden: Array
    # The tokens that end it.
    stops: Array
    seed: int = GREEDY
    most_drafted: int = 0


_NO_LOGITS = np.empty(0, np.float32)
_NO_SOURCE = np.empty((0, 0), np.uint8)
_NO_PICKING = Picking(np.ones(5), np.empty((0, 3), np.int64), np.empty(0, np.int64))


class TokenSequence:
    """A sequence's tokens, with the pages of its KV cache.

    Full pages never change, so sequences share them. Each owns its last, unfinished one.
    """

    def __init__(self, page_bytes: int, memory_size: int = 0) -> None:
        self._page_bytes = page_bytes
        self._state = np.zeros(len(Field), np.int64)
        self._tokens: Tokens = np.zeros(0, np.int64)
        self.pages: list[Array] = []
        # What recurrent layers carry from token to token. With any, a step takes one token.
        self.memory: Array = np.zeros(memory_size, np.float32)
        # Once it is kept, a prompt may reuse it only if it shares at least so many tokens.
        self.private_length = 0
        # If no layer looks back further than this, earlier pages are freed.
        self.window: int | None = None
        self._freed_pages = 0
        self._picking = _NO_PICKING
        # If not empty, this gets the last token's logits, and the loop picks no token.
        self._logits: Array = _NO_LOGITS
        # The pages of what an encoder gave.
        self._source: Array = _NO_SOURCE

    @property
    def cached(self) -> int:
        return int(self._state[Field.CACHED])

    @property
    def length(self) -> int:
        return int(self._state[Field.LENGTH])

    @property
    def tokens(self) -> Tokens:
        return self._tokens[: self.length]

    @property
    def status(self) -> Status:
        return Status(self._state[Field.STATUS])

    def set_source(self, pages: Array, length: int) -> None:
        self._source, self._state[Field.SOURCE_LENGTH] = pages, length

    def set_past(self, pages: Sequence[Array], cached: int) -> None:
        self.pages, self._state[Field.CACHED] = list(pages), cached

    def set_tokens(self, tokens: Tokens) -> None:
        """Replaces the tokens. The new ones must begin with those that are cached."""
        self._tokens, self._state[Field.LENGTH] = tokens.copy(), len(tokens)

    def beginning(self, cached: int) -> "TokenSequence":
        """Returns a sequence of its first tokens that shares its pages, and may only be forked."""
        twin = copy.copy(self)
        twin._state = self._state.copy()
        twin._state[Field.STATUS] = Status.RUNNING
        twin._picking, twin._logits = _NO_PICKING, _NO_LOGITS
        twin.set_past(self.pages[: page_count(cached)], cached)
        twin.set_tokens(self._tokens[:cached])
        return twin

    def fork(self, cached: int) -> "TokenSequence":
        """Returns a sequence that can go on from its first tokens in another way."""
        twin = self.beginning(cached)
        if self.memory.size:
            assert cached == self.cached, "a memory cannot go back"
            twin.memory = self.memory.copy()
        if cached % PAGE:
            shared, twin.pages[-1] = twin.pages[-1], _new_page(self._page_bytes)
            twin.pages[-1][:] = shared
        return twin

    def _free_old_pages(self, window: int) -> None:
        # A caller may still go back by the page of tokens that it has just got.
        first_read = self.cached - 2 * PAGE - window
        while (self._freed_pages + 1) * PAGE <= first_read:
            # The loop wants a page in each place, so the first stands in for them all.
            self.pages[self._freed_pages] = self.pages[0]
            self._freed_pages += 1
            self.private_length = max(self.private_length, self._freed_pages * PAGE + window)

    def _make_room(self, pause: int, end: int) -> None:
        if self.window:
            self._free_old_pages(self.window)
        self._state[Field.PAUSE], self._state[Field.END] = pause, end
        if end > len(self._tokens):
            self._tokens = np.pad(self._tokens, (0, end - len(self._tokens)))
        # The last token that is picked gets no keys.
        while len(self.pages) < page_count(max(self.length, end - 1)):
            self.pages.append(_new_page(self._page_bytes))

    def ask_for_logits(self, logits: Array) -> None:
        """Makes the next steps write the last token's logits to that array."""
        self._logits = logits
        self._make_room(self.length, self.length)

    def ask_for_tokens(self, picking: Picking, pause: int, end: int) -> None:
        """Makes the next steps extend it to `pause` tokens, or with drafts up to `end`."""
        self._picking, self._logits = picking, _NO_LOGITS
        self._state[Field.SEED] = picking.seed
        self._state[Field.MOST_DRAFTED] = picking.most_drafted
        self._make_room(pause, end)

    def wants_a_step(self) -> bool:
        return wants_a_step(self._state.tolist(), self._logits is not _NO_LOGITS)

    def arrays(self) -> list[Array]:
        """Returns what the loop takes of it, in order."""
        settings, hidden, stops = self._picking[:3]
        fixed = [self._state, self._tokens, settings, hidden, stops]
        return [*fixed, self._logits, self._source, self.memory, *self.pages]
