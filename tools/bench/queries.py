"""Single short calls of MiniLM: queries of lengths that it has not seen, and inside a wrapper."""

import copy
import functools
import random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import graph_quant as gq
from graph_quant._support.timing import median_seconds
from tools.bench.turns import seconds_of
from tools.common import MINILM, markdown_table, torch_ao

_QUERY_COUNT, _MOST_WORDS = 300, 60
_WORDS = "how do many birds find their way back home over a wide sea in the dark".split()
_WARM_UP = "a short query"


class _Classifier(nn.Module):
    """A class of the user's own around a library's model."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.config.hidden_size, 3)

    def forward(self, ids: Tensor, mask: Tensor) -> Any:
        states = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return self.head((states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def mixed_queries() -> list[str]:
    draw = random.Random(0)
    lengths = (draw.randint(4, _MOST_WORDS) for _ in range(_QUERY_COUNT))
    return [" ".join(draw.choices(_WORDS, k=length)) for length in lengths]


def _query_ms(embedder: Any) -> dict[str, dict[str, float]]:
    """Gives each query to each contender in turn, after three calls at one other length."""
    contenders = {
        "torch.ao": torch_ao(embedder),
        "drop-in": gq.quantize_dynamic(embedder, gq.Config()),
        "compiled": gq.compile(gq.quantize_dynamic(embedder, gq.Config())),
    }
    for model in [*contenders.values()] * 3:
        model.encode(_WARM_UP)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for query in mixed_queries():
        for name, model in contenders.items():
            times[name].append(1e3 * seconds_of(functools.partial(model.encode, query)))
    return {
        "mean": {name: float(np.mean(ms)) for name, ms in times.items()},
        "99th percentile": {name: float(np.percentile(ms, 99)) for name, ms in times.items()},
    }


@torch.no_grad()
def _wrapped_ms(encoder: Any, rounds: int) -> dict[str, float]:
    model = _Classifier(encoder).eval()
    drop_in = gq.quantize_dynamic(model, gq.Config())
    contenders = {
        "torch.ao": torch_ao(model),
        "drop-in": drop_in,
        "compiled": gq.compile(copy.deepcopy(drop_in)),
    }
    ids = torch.randint(1000, 2000, (1, 16))
    calls = {
        name: functools.partial(x, ids, torch.ones_like(ids)) for name, x in contenders.items()
    }
    seconds = median_seconds(calls, rounds=rounds, seconds_each=0.2)
    return {name: 1e3 * x for name, x in seconds.items()}


def run(rounds: int) -> dict[str, dict[str, float]]:
    """Returns results[job][contender] in milliseconds."""
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(2)
    embedder = SentenceTransformer(MINILM, device="cpu")
    results = {f"{_QUERY_COUNT} queries, {name}": ms for name, ms in _query_ms(embedder).items()}
    return results | {"1x16 inside a wrapper": _wrapped_ms(embedder[0].auto_model, rounds)}


def table(results: dict[str, dict[str, float]]) -> str:
    rows = [
        [
            job,
            *(f"{x:.2f}" for x in ms.values()),
            *(f"{ms[peer] / ms['compiled']:.2f}x" for peer in ("torch.ao", "drop-in")),
        ]
        for job, ms in results.items()
    ]
    speed_ups = ["compiled, over torch.ao", "compiled, over drop-in"]
    return markdown_table(["ms", "torch.ao", "drop-in", "compiled", *speed_ups], rows)
