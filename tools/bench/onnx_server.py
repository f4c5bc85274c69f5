"""The `serve` command over ONNX Runtime, which embeds one text at a time."""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from graph_quant_runtime.command import main
from graph_quant_runtime.encoder import Texts
from graph_quant_runtime.server import backends, scoring
from tools.bench.runtime_jobs import peer_session


class _Embedder:
    kind, max_length = backends.EMBEDDER, None

    def __init__(self, folder: Path) -> None:
        self._session = peer_session(folder.with_suffix(".onnx"))
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()

    def run(self, samples: Sequence[Texts]) -> list[backends.Encoded]:
        ((text,),) = samples
        ids = np.array([self._tokenizer.encode(text).ids])
        states = self._session.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0]
        total = states[0].sum(0)
        return [backends.Encoded(total / np.linalg.norm(total), ids.size, is_cut=False)]


if __name__ == "__main__":
    scoring.TEXTS_OF_A_TURN = 1
    backends.open_backend = lambda folder, _: _Embedder(Path(folder))
    main(sys.argv[1:])
