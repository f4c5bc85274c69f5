"""Beam search, by transformers' rules."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig
from transformers.generation import GenerateBeamDecoderOnlyOutput, GenerateBeamEncoderDecoderOutput
from transformers.utils import ModelOutput

from graph_quant.hf.loop.batch import Batch
from graph_quant.hf.loop.request import Request
from graph_quant.hf.loop.scoring import Scoring

# The library's score for a beam that must lose.
_LOST = -1e9


class _Beam(NamedTuple):
    score: float
    tokens: tuple[int, ...] = ()
    # The row that each token came from.
    parents: tuple[int, ...] = ()


def _best(beams: list[_Beam], count: int) -> list[_Beam]:
    return sorted(beams, key=lambda beam: -beam.score)[:count]


@dataclass
class _Search:
    """The beams of one prompt."""

    config: GenerationConfig
    most_new_tokens: int
    running: list[_Beam]
    # The best first. Their scores include the length penalty.
    finished: list[_Beam] = field(default_factory=list)
    can_improve: bool = True

    @property
    def is_full(self) -> bool:
        return len(self.finished) == len(self.running)

    def advance(self, candidates: list[_Beam], have_ended: list[bool]) -> None:
        """Chooses the next beams from the candidates, which come best first."""
        config, width, length = self.config, len(self.running), len(candidates[0].tokens)
        pairs = list(zip(candidates, have_ended, strict=True))
        if self.can_improve and not (self.is_full and config.early_stopping is True):
            penalty = length**config.length_penalty
            ended = [x._replace(score=x.score / penalty) for x, ends in pairs[:width] if ends]
            self.finished = _best(self.finished + [x for x in ended if x.score > _LOST], width)
        going_on = [x._replace(score=x.score + _LOST) if ends else x for x, ends in pairs]
        self.running = _best(going_on, width)

        may_grow = config.early_stopping == "never" and config.length_penalty > 0
        best_length = self.most_new_tokens if may_grow else length
        best_possible = self.running[0].score / best_length**config.length_penalty
        self.can_improve &= best_possible > (self.finished[-1].score if self.is_full else _LOST)


class BeamSearch:
    def __init__(self, request: Request, batch: Batch) -> None:
        self._request, self._batch = request, batch
        config = request.config
        self._input_ids = request.prompts.long()
        self._width: int = config.num_beams
        # So many that enough go on, even if each beam's best tokens all end it.
        self._candidate_count = max(2, 1 + len(request.end_tokens)) * self._width
        most_new_tokens = config.max_length - request.prompts.shape[1]
        first_beams = [_Beam(0.0)] + [_Beam(_LOST)] * (self._width - 1)
        prompt_count = len(request.prompts) // self._width
        self._searches = [
            _Search(config, most_new_tokens, first_beams) for _ in range(prompt_count)
        ]
        self._scoring = Scoring(request.processors, batch.paddings)
        self._scores: tuple[Tensor, ...] | None = () if request.returns("scores") else None
        self._logits: tuple[Tensor, ...] | None = () if request.returns("logits") else None

    def run(self) -> Tensor | ModelOutput:
        searches, stops_early = self._searches, self._request.config.early_stopping is True
        while self._step():
            are_full = stops_early and all(x.is_full for x in searches)
            if are_full or not any(x.can_improve for x in searches):
                break
        self._batch.finish(self._input_ids)
        return self._output()

    def _log_probabilities(self) -> Tensor:
        if self._request.has_callbacks:
            self._scoring = Scoring(self._request.processors, self._batch.paddings)
        logits = self._batch.logits(self._input_ids)
        scores = self._scoring(self._input_ids, logits.log_softmax(-1))
        if self._logits is not None:
            self._logits += (logits,)
        if self._scores is not None:
            self._scores += (scores,)
        return scores

    def _candidates(self, scores: Tensor, beams: list[_Beam]) -> list[_Beam]:
        """Returns the best continuations of each prompt in turn, with its best first."""
        of_each_beam = min(self._candidate_count, scores.shape[1])
        own_scores, tokens = scores.topk(of_each_beam)
        totals = own_scores + own_scores.new_tensor([beam.score for beam in beams])[:, None]
        best, indices = totals.view(len(self._searches), -1).topk(self._candidate_count)
        indices += torch.arange(len(indices))[:, None] * self._width * of_each_beam
        indices = indices.flatten()
        found = zip(
            best.flatten().tolist(),
            tokens.flatten()[indices].tolist(),
            (indices // of_each_beam).tolist(),
            strict=True,
        )
        return [
            _Beam(score, (*beams[row].tokens, token), (*beams[row].parents, row))
            for score, token, row in found
        ]

    def _extended(self, beams: list[_Beam]) -> Tensor:
        tokens = torch.tensor([beam.tokens[-1:] for beam in beams])
        return torch.cat([self._input_ids[[beam.parents[-1] for beam in beams]], tokens], 1)

    def _step(self) -> bool:
        """Adds a token to each beam. Returns whether any candidate has not ended."""
        beams = [beam for search in self._searches for beam in search.running]
        candidates = self._candidates(self._log_probabilities(), beams)
        have_ended = self._request.criteria(self._extended(candidates), self._scores).tolist()
        for index, search in enumerate(self._searches):
            own = slice(index * self._candidate_count, (index + 1) * self._candidate_count)
            search.advance(candidates[own], have_ended[own])
        beams = [beam for search in self._searches for beam in search.running]
        self._input_ids = self._extended(beams)
        self._batch.reorder([beam.parents[-1] for beam in beams])
        return not all(have_ended)

    def _output(self) -> Tensor | ModelOutput:
        request, count = self._request, self._request.config.num_return_sequences or 1
        missing = [_Beam(_LOST)] * count
        beams = [beam for x in self._searches for beam in (x.finished + missing)[:count]]
        longest = max(len(beam.tokens) for beam in beams)

        def padded(rows: list[tuple[int, ...]], fill: int, dtype: torch.dtype) -> Tensor:
            return torch.tensor([row + (fill,) * (longest - len(row)) for row in rows], dtype=dtype)

        fill = (request.pad_token or request.end_tokens[0]) if request.end_tokens else -1
        prompts = request.prompts[:: self._width].repeat_interleave(count, 0)
        sequences = torch.cat([prompts, padded([x.tokens for x in beams], fill, torch.int64)], 1)
        if not request.config.return_dict_in_generate:
            return sequences
        scores = torch.tensor([beam.score for beam in beams], dtype=torch.float32)
        has_encoder = request.has_encoder
        kind = GenerateBeamEncoderDecoderOutput if has_encoder else GenerateBeamDecoderOnlyOutput
        return kind(
            sequences=sequences,
            sequences_scores=scores if request.returns("scores") else None,
            scores=self._scores,
            logits=self._logits,
            beam_indices=padded([beam.parents for beam in beams], -1, torch.int32),
            **{request.cache_name: request.cache},
        )
