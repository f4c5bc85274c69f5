"""Keeps the KV cache of finished sequences, for later prompts that begin as they do."""

import bisect
from collections.abc import Sequence

import numpy as np

from graph_quant_runtime.locks import Lock
from graph_quant_runtime.sequence import Tokens, TokenSequence, page_count


def _shared_length(a: Tokens, b: Tokens) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


class KeptPrompts:
    """A prefix cache of the latest sequences that fit in the pages of `most_tokens`.

    No sequence in it is the beginning of another.
    """

    def __init__(self, most_tokens: int) -> None:
        self._most_tokens, self._lock = most_tokens, Lock()
        self._version: object = None
        self._clear()

    def _clear(self) -> None:
        # By their tokens' bytes, the least recently kept first.
        self._sequences: dict[bytes, TokenSequence] = {}
        # In sorted order, the key that shares most with a prompt lies next to the prompt's.
        self._sorted: list[bytes] = []
        self._page_count = 0

    def set_version(self, version: object) -> None:
        """Forgets all, if the weights' version is another than before."""
        with self._lock:
            if version != self._version:
                self._clear()
                self._version = version

    def _neighbours(self, key: bytes) -> list[bytes]:
        index = bisect.bisect_left(self._sorted, key)
        return self._sorted[max(index - 1, 0) : index + 1]

    def beginning_of(self, prompt: Tokens) -> TokenSequence | None:
        """Returns a fork of the prompt's longest known prefix, short of its last token."""
        with self._lock:
            sequences = [self._sequences[key] for key in self._neighbours(prompt[:-1].tobytes())]
        lengths = {x: _shared_length(x.tokens, prompt[:-1]) for x in sequences}
        lengths = {x: length for x, length in lengths.items() if length >= x.private_length}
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
        while self._page_count > page_count(self._most_tokens):
            self._remove(next(iter(self._sequences)))

    def keep(self, sequences: Sequence[TokenSequence], version: object = None) -> None:
        """Keeps the sequences, if the `version` of the weights that made them is current."""
        with self._lock:
            if self._most_tokens and version == self._version:
                for sequence in sequences:
                    self._keep_one(sequence.beginning(min(sequence.cached, self._most_tokens)))
