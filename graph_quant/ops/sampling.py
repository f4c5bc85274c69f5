"""The ops that take logits to a token."""

import math

import torch
from torch import Tensor

from graph_quant._support.errors import require
from graph_quant.ops.spec import OpSpec

_64_BITS = 2**64 - 1


def _check_scores(scores: Tensor) -> None:
    require(
        scores.dtype == torch.float32 and scores.dim() == 2 and scores.shape[1] > 0,
        "scores must be float32 of shape [rows, vocabulary]",
    )


def _is_int64_matrix(x: Tensor) -> bool:
    return x.dtype == torch.int64 and x.dim() == 2


class AdjustScores(OpSpec, op="adjust_scores"):
    """Applies the sampling options to each row of scores.

    `settings` is the repetition penalty, the temperature, top-k, top-p and min-p. A row of `hidden`
    is a token, and the lengths of the sequence from which and until which it is hidden.
    """

    scores: Tensor
    texts: Tensor
    settings: Tensor
    hidden: Tensor

    def describe(self) -> Tensor:
        scores, sequences, settings, hidden = self.scores, self.texts, self.settings, self.hidden
        _check_scores(scores)
        require(
            _is_int64_matrix(sequences) and sequences.shape[0] == scores.shape[0],
            "texts must be int64 with a row for each of the scores'",
        )
        require(
            settings.dtype == torch.float64 and settings.shape == (5,),
            "settings must be 5 float64 values",
        )
        require(
            _is_int64_matrix(hidden) and hidden.shape[1] == 3,
            "hidden must be int64 of shape [count, 3]",
        )
        return scores.new_empty(scores.shape)

    def reference(self) -> Tensor:
        penalty, temperature, top_k, top_p, min_p = self.settings.tolist()
        length, vocabulary = self.texts.shape[1], self.scores.shape[1]
        applies = (self.hidden[:, 1] <= length) & (length < self.hidden[:, 2])

        def in_vocabulary(tokens: Tensor) -> Tensor:
            return tokens[(tokens >= 0) & (tokens < vocabulary)]

        result = self.scores.clone(memory_format=torch.contiguous_format)
        for row, sequence in zip(result, self.texts, strict=True):
            seen = in_vocabulary(sequence)
            row[seen] = torch.where(row[seen] < 0, row[seen] * penalty, row[seen] / penalty)
            row[in_vocabulary(self.hidden[applies, 0])] = -math.inf
            row /= temperature
            _keep_likeliest(row, top_k, top_p, min_p)
        return result


def _keep_likeliest(row: Tensor, top_k: float, top_p: float, min_p: float) -> None:
    """Hides all but the likeliest tokens. A score that ties with one that stays, stays too."""
    ranked = row.sort(descending=True).values
    if not ranked[0].isfinite():
        return
    if 1 <= top_k < len(row):
        ranked = ranked[ranked >= ranked[int(top_k) - 1]]
    floor = float(ranked[-1])
    if top_p < 1:
        count = int((ranked.double().softmax(0).cumsum(0) < top_p).sum())
        floor = float(ranked[min(count, len(ranked) - 1)])
    if min_p > 0:
        floor = max(floor, float(ranked[0]) + math.log(min_p))
    row[row < floor] = -math.inf


class DrawTokens(OpSpec, op="draw_tokens"):
    """Samples a token from each row of scores, by its seed and position."""

    scores: Tensor
    seeds: Tensor
    positions: Tensor

    def describe(self) -> Tensor:
        _check_scores(self.scores)
        for x in (self.seeds, self.positions):
            require(
                x.dtype == torch.int64 and x.shape == self.scores.shape[:1],
                "seeds and positions must be int64 with a value for each row",
            )
        return self.seeds.new_empty(self.seeds.shape)

    def reference(self) -> Tensor:
        return self.seeds.new_tensor(
            [*map(draw_token, self.scores, self.seeds.tolist(), self.positions.tolist())]
        )


def _uniform_at(seed: int, position: int) -> float:
    """Returns SplitMix64's output at that position, in [0, 1)."""
    bits = (seed + position * 0x9E3779B97F4A7C15) & _64_BITS
    bits = ((bits ^ bits >> 30) * 0xBF58476D1CE4E5B9) & _64_BITS
    bits = ((bits ^ bits >> 27) * 0x94D049BB133111EB) & _64_BITS
    return ((bits ^ bits >> 31) >> 11) / 2**53


def draw_token(scores: Tensor, seed: int, position: int) -> int:
    """Samples a token. Returns -1 if the scores give no distribution."""
    if not scores.max().isfinite():
        return -1
    totals = scores.double().softmax(0).cumsum(0)
    return int((totals <= _uniform_at(seed, position) * totals[-1]).sum())
