"""The sequences that the decoding loop advances, and those whose KV cache is kept for reuse."""

import bisect
import copy
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from graph_quant._support.locks import Lock
from graph_quant._support.tensors import memory_of
from graph_quant.engine.inputs import has_plain_memory
from graph_quant.formats.base import ceil_div
from graph_quant.ops.pages import PAGE
from graph_quant.program.decode_op import GREEDY, Field, SequenceTensors, Status, wants_a_step

Tokens = np.ndarray[tuple[int], np.dtype[np.int64]]


class Picking(NamedTuple):
    """The rules for picking a sequence's tokens. `adjust_scores` takes the first two."""

    settings: Tensor
    hidden: Tensor
    stops: Tensor
    seed: int = GREEDY
    most_drafted: int = 0


_NO_LOGITS = _NO_MEMORY = torch.empty(0, dtype=torch.float32, device="cpu")
_NO_SOURCE = torch.empty(0, 0, dtype=torch.uint8, device="cpu")
_NO_PICKING = Picking(
    torch.ones(5, dtype=torch.float64, device="cpu"),
    torch.empty(0, 3, dtype=torch.int64, device="cpu"),
    torch.empty(0, dtype=torch.int64, device="cpu"),
)


class TokenSequence:
    """A sequence's tokens, with the pages of its KV cache.

    Full pages never change, so sequences share them. Each owns its last, unfinished one.
    """

    def __init__(self, page_bytes: int) -> None:
        self._page_bytes = page_bytes
        self._state = np.zeros(len(Field), np.int64)
        self._tokens: Tokens = np.zeros(0, np.int64)
        self.pages: list[Tensor] = []
        self.memory = _NO_MEMORY
        self._picking, self._logits, self._source = _NO_PICKING, _NO_LOGITS, _NO_SOURCE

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

    def set_source(self, pages: Tensor, length: int) -> None:
        self._source, self._state[Field.SOURCE_LENGTH] = pages, length

    def set_past(self, pages: Sequence[Tensor], cached: int) -> None:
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
        twin.set_past(self.pages[: ceil_div(cached, PAGE)], cached)
        twin.set_tokens(self._tokens[:cached])
        return twin

    def fork(self, cached: int) -> "TokenSequence":
        """Returns a sequence that can go on from its first tokens in another way."""
        twin = self.beginning(cached)
        if self.memory.numel():
            assert cached == self.cached, "a memory cannot go back"
            twin.memory = self.memory.clone()
        if cached % PAGE:
            twin.pages[-1] = twin.pages[-1].clone()
        return twin

    def _make_room(self, pause: int, end: int) -> None:
        self._state[Field.PAUSE], self._state[Field.END] = pause, end
        if end > len(self._tokens):
            self._tokens = np.pad(self._tokens, (0, end - len(self._tokens)))
        # The last token that is picked gets no keys.
        while len(self.pages) < ceil_div(max(self.length, end - 1), PAGE):
            self.pages.append(torch.zeros(self._page_bytes, dtype=torch.uint8, device="cpu"))

    def ask_for_logits(self, logits: Tensor) -> None:
        """Makes the next steps write the last token's logits to that tensor."""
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

    def tensors(self) -> list[Tensor]:
        """Returns its tensors, in the order that the `decode` op takes them."""
        state, tokens = torch.from_numpy(self._state), torch.from_numpy(self._tokens)
        settings, hidden, stops = self._picking[:3]
        fixed = SequenceTensors(
            state, tokens, settings, hidden, stops, self._logits, self._source, self.memory
        )
        return [*fixed, *self.pages]


def _shared_length(a: Tokens, b: Tokens) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


class KeptPrompts:
    """A prefix cache of the latest sequences that fit in the pages of `most_tokens`.

    No sequence in it is the beginning of another.
    """

    def __init__(self, most_tokens: int, weights: Sequence[Tensor]) -> None:
        self._most_tokens, self._lock = most_tokens, Lock()
        weights = [x for x in weights if x.numel() and has_plain_memory(x)] if most_tokens else []
        # Torch counts no write through `data`, which is how PEFT swaps an adapter. Quantized
        # codes are too many to read each time, and change only together with their scales.
        self._floats = [x for x in weights if x.is_floating_point()]
        self._codes = [x for x in weights if not (x.is_floating_point() or x.is_inference())]
        self._version: object = None
        self._clear()

    def _clear(self) -> None:
        # By their tokens' bytes, the least recently kept first.
        self._sequences: dict[bytes, TokenSequence] = {}
        # In sorted order, the key that shares most with a prompt lies next to the prompt's.
        self._sorted: list[bytes] = []
        self._page_count = 0

    def drop_if_outdated(self) -> object:
        """Forgets all if a weight has changed. Returns the weights' version, for `keep`."""
        checksum = 0
        for x in self._floats:
            checksum = zlib.crc32(memory_of(x), checksum)
        version = checksum, [x._version for x in self._codes]
        with self._lock:
            if version != self._version:
                self._clear()
                self._version = version
        return version

    def _neighbours(self, key: bytes) -> list[bytes]:
        index = bisect.bisect_left(self._sorted, key)
        return self._sorted[max(index - 1, 0) : index + 1]

    def beginning_of(self, prompt: Tokens) -> TokenSequence | None:
        """Returns a fork of the prompt's longest known prefix, short of its last token."""
        with self._lock:
            sequences = [self._sequences[key] for key in self._neighbours(prompt[:-1].tobytes())]
        lengths = {x: _shared_length(x.tokens, prompt[:-1]) for x in sequences}
        best = max(lengths, key=lengths.__getitem__, default=None)
        return best.fork(lengths[best]) if best and lengths[best] else None

    def _add(self, key: bytes, sequence: TokenSequence) -> None:
        self._sequences[key] = sequence
        self._page_count += len(sequence.pages)
        bisect.insort(self._sorted, key)

    def _remove(self, key: bytes) -> TokenSequence:
        del self._sorted[bisect.bisect_left(self._sorted, key)]
        sequence = self._sequences.pop(key)
        self._page_count -= len(sequence.pages)
        return sequence

    def _keep_one(self, sequence: TokenSequence) -> None:
        key = sequence.tokens.tobytes()
        for other in self._neighbours(key):
            if other.startswith(key):
                key, sequence = other, self._remove(other)
            elif key.startswith(other):
                self._remove(other)
        self._add(key, sequence)
        while self._page_count > ceil_div(self._most_tokens, PAGE):
            self._remove(next(iter(self._sequences)))

    def keep(self, sequences: Sequence[TokenSequence], version: object) -> None:
        """Keeps the sequences, if the `version` of the weights that made them is current."""
        with self._lock:
            if self._most_tokens and version == self._version:
                for sequence in sequences:
                    self._keep_one(sequence.beginning(min(sequence.cached, self._most_tokens)))
