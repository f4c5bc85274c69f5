"""Earlier texts, whose keys and values a later prompt with the same beginning can use."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from graph_quant.decoding.text import Text, Tokens


def _shared_length(a: Tokens, b: Tokens) -> int:
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


class KeptPrompts:
    """Threads share it without a lock. At worst one of them loses a text."""

    def __init__(self, most_tokens: int, weights: Sequence[Tensor]) -> None:
        self._most_tokens = most_tokens
        self._weights = [x for x in weights if not x.is_inference()] if most_tokens else []
        self._versions = self._read_versions()
        # The latest first.
        self._texts: list[Text] = []

    def _read_versions(self) -> list[int]:
        return [x._version for x in self._weights]

    def drop_if_outdated(self) -> None:
        """By a write to a weight."""
        if (versions := self._read_versions()) != self._versions:
            self._versions, self._texts = versions, []

    def beginning_of(self, prompt: Tokens) -> Text | None:
        """It leaves out the prompt's last token, whose logits are needed."""
        lengths = {x: _shared_length(x.tokens, prompt[:-1]) for x in self._texts}
        best = max(lengths, key=lengths.__getitem__, default=None)
        return best.fork(lengths[best]) if best and lengths[best] else None

    def keep(self, text: Text) -> None:
        if not self._most_tokens or self._read_versions() != self._versions:
            return
        new = text.beginning(min(text.cached, self._most_tokens))
        kept, room = [new], self._most_tokens - new.cached
        for earlier in self._texts:
            adds_nothing = _shared_length(earlier.tokens, new.tokens) == earlier.cached
            if not adds_nothing and earlier.cached <= room:
                kept.append(earlier)
                room -= earlier.cached
        self._texts = kept
