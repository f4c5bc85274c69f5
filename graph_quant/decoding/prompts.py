"""Earlier texts, whose keys and values a later prompt with the same beginning can use."""

import bisect
import zlib
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from graph_quant._support.forks import Lock
from graph_quant._support.tensors import memory_of
from graph_quant.decoding.text import Text, Tokens
from graph_quant.engine.inputs import has_plain_memory
from graph_quant.ops.layout import ceil_div
from graph_quant.ops.pages import PAGE


def _shared_length(a: Tokens, b: Tokens) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


class KeptPrompts:
    """The latest texts that fit in the pages of `most_tokens`. None is another's beginning."""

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
        self._texts: dict[bytes, Text] = {}
        # In this order, the text that shares most with a prompt lies beside that prompt's place.
        self._sorted: list[bytes] = []
        self._page_count = 0

    def drop_if_outdated(self) -> object:
        """Forgets the texts if a weight has changed. Returns the weights' version, for `keep`."""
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
        place = bisect.bisect_left(self._sorted, key)
        return self._sorted[max(place - 1, 0) : place + 1]

    def beginning_of(self, prompt: Tokens) -> Text | None:
        """A text with the prompt's longest known beginning, short of the prompt's last token."""
        with self._lock:
            texts = [self._texts[key] for key in self._neighbours(prompt[:-1].tobytes())]
        lengths = {x: _shared_length(x.tokens, prompt[:-1]) for x in texts}
        best = max(lengths, key=lengths.__getitem__, default=None)
        return best.fork(lengths[best]) if best and lengths[best] else None

    def _add(self, key: bytes, text: Text) -> None:
        self._texts[key] = text
        self._page_count += len(text.pages)
        bisect.insort(self._sorted, key)

    def _remove(self, key: bytes) -> Text:
        del self._sorted[bisect.bisect_left(self._sorted, key)]
        text = self._texts.pop(key)
        self._page_count -= len(text.pages)
        return text

    def _keep_one(self, text: Text) -> None:
        key = text.tokens.tobytes()
        for other in self._neighbours(key):
            if other.startswith(key):
                key, text = other, self._remove(other)
            elif key.startswith(other):
                self._remove(other)
        self._add(key, text)
        while self._page_count > ceil_div(self._most_tokens, PAGE):
            self._remove(next(iter(self._texts)))

    def keep(self, texts: Sequence[Text], version: object) -> None:
        """`version` is that of the weights which the texts were computed with."""
        with self._lock:
            if self._most_tokens and version == self._version:
                for text in texts:
                    self._keep_one(text.beginning(min(text.cached, self._most_tokens)))
