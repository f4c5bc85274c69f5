"""Greedy search and sampling."""

import numpy as np
import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput
from transformers.utils import ModelOutput

from graph_quant._support.errors import GraphQuantError
from graph_quant.engine.replay.model_guard import is_other_code
from graph_quant.hf.loop.batch import Batch
from graph_quant.hf.loop.request import Request
from graph_quant.hf.loop.scoring import Rules, Scoring
from graph_quant.ops import ops
from graph_quant_runtime.sequence import (
    GREEDY,
    NO_DISTRIBUTION,
    PAGE,
    Picking,
    Status,
    drafts_by_default,
)

_NATIVE_CRITERIA = (EosTokenCriteria, MaxLengthCriteria)


class Sampler:
    """The loop of one request. If nothing needs to see the scores, the decoder picks the tokens."""

    def __init__(self, request: Request, batch: Batch, lookup_tokens: int) -> None:
        """Takes the request's `prompt_lookup_num_tokens`, or zero."""
        self._request, self._batch, self._looks_up = request, batch, bool(lookup_tokens)
        self._most_drafted = lookup_tokens or drafts_by_default()
        self._scoring = Scoring(request.processors, batch.paddings)
        self._input_ids = request.prompts.long()
        rows = len(request.prompts)
        self._is_running = torch.ones(rows, dtype=torch.bool)
        # Drawn here, so that no other caller and no draft changes which tokens a seed gives.
        do_sample = request.config.do_sample
        self._seeds = torch.randint(2**62, (rows,)) if do_sample else torch.full((rows,), GREEDY)
        self._scores: tuple[Tensor, ...] | None = () if request.returns("scores") else None
        self._logits: tuple[Tensor, ...] | None = () if request.returns("logits") else None

        criteria = request.criteria
        ends = [x.eos_token_id.flatten() for x in criteria if type(x) is EosTokenCriteria]
        self._stops = torch.cat([torch.empty(0, dtype=torch.int64), *ends]).long()
        lengths = [x.max_length for x in criteria if type(x) is MaxLengthCriteria]
        self._max_length: int = min(lengths, default=0)
        is_patched = any(is_other_code(type(x).__call__) for x in criteria)
        self._other_criteria = [x for x in criteria if type(x) not in _NATIVE_CRITERIA]
        # The decoder cannot pad a row that Python has stopped, while others go on.
        can_stop = lengths and (rows == 1 or not self._other_criteria) and not is_patched
        self._may_pick = bool(can_stop) and self._scores is None and self._logits is None
        self._pad_token = request.pad_token or 0
        self._pads = any(hasattr(x, "eos_token_id") for x in criteria)

    def run(self) -> Tensor | ModelOutput:
        request, batch = self._request, self._batch
        while self._is_running.any():
            if request.has_callbacks:
                # One may have changed a processor.
                self._scoring = Scoring(request.processors, batch.paddings)
            rules = self._scoring.as_rules() if self._may_pick else None
            length = self._input_ids.shape[1]
            if not (rules and batch.can_step(length)):
                self._may_pick = False
                self._pick_one()
            elif batch.has_first_logits or length in self._scoring.forced_lengths:
                self._pick_one()
                batch.set_tokens(self._input_ids)
                self._may_pick = bool(self._is_running.all())
            else:
                self._let_decoder_pick(rules)
        # For the library's warning about a sequence that is longer than the model's limit.
        for criterion in request.criteria:
            if self._may_pick and type(criterion) is MaxLengthCriteria:
                criterion(self._input_ids[:, :-1], None)
        batch.finish(self._input_ids)
        if request.streamer is not None:
            request.streamer.end()
        return self._output() if request.config.return_dict_in_generate else self._input_ids

    def _may_run_ahead(self) -> bool:
        """Whether the decoder may pick more tokens before Python has seen the last one."""
        request = self._request
        is_first = self._input_ids.shape[1] == request.prompts.shape[1]
        if request.has_callbacks or is_first or len(request.prompts) > 1:
            return False
        return self._batch.can_go_back or not self._other_criteria

    def _let_decoder_pick(self, rules: Rules) -> None:
        batch, length = self._batch, self._input_ids.shape[1]
        forced_later = [x for x in self._scoring.forced_lengths if x > length]
        end = pause = max(min(length + PAGE, self._max_length, *forced_later), length + 1)
        is_watched = bool(self._other_criteria) or self._request.streamer is not None
        is_streaming = is_watched and self._may_run_ahead()
        if is_watched and not is_streaming:
            pause = length + 1
            # Only with a lookup does the library itself go past a token that nobody has seen.
            end = end if self._looks_up and not self._other_criteria else pause
        pickings = [
            Picking(*rules.without_padding(padding), self._stops.numpy(), seed, self._most_drafted)
            for padding, seed in zip(batch.paddings, self._seeds.tolist(), strict=True)
        ]
        batch.pick_tokens(pickings, pause, end, is_streaming=is_streaming)

        statuses = [sequence.status for sequence in batch.sequences]
        if Status.NO_DISTRIBUTION in statuses:
            raise GraphQuantError(NO_DISTRIBUTION)
        rows = zip(batch.sequences, batch.paddings, strict=True)
        picked = [sequence.tokens[length - padding :] for sequence, padding in rows]
        tokens = np.full((len(picked), max(map(len, picked))), self._pad_token, np.int64)
        for row, own in zip(tokens, picked, strict=True):
            row[: len(own)] = own
        self._input_ids = torch.cat([self._input_ids, torch.from_numpy(tokens)], 1)
        has_room = self._input_ids.shape[1] < self._max_length
        self._is_running = torch.tensor([has_room and x == Status.RUNNING for x in statuses])
        if self._other_criteria:
            self._stop_where_criteria_say(length)
        self._stream(self._input_ids[:, length:])

    def _stop_where_criteria_say(self, seen: int) -> None:
        for length in range(seen + 1, self._input_ids.shape[1] + 1):
            # Each is called, as in the library.
            verdicts = [x(self._input_ids[:, :length], None) for x in self._other_criteria]
            if any(verdicts):
                if length < self._input_ids.shape[1]:
                    self._batch.go_back(length)
                self._input_ids = self._input_ids[:, :length]
                self._is_running.fill_(False)
                return

    def _pick_one(self) -> None:
        logits = self._batch.logits(self._input_ids)
        if self._logits is not None:
            self._logits += (logits,)
        scores = self._scoring(self._input_ids, logits)
        if self._scores is not None:
            self._scores += (scores,)
        if self._request.config.do_sample:
            positions = self._input_ids.shape[1] - torch.tensor(self._batch.paddings)
            tokens = ops.draw_tokens.default(scores.float(), self._seeds, positions)
            if (tokens < 0).any():
                raise GraphQuantError(NO_DISTRIBUTION)
        else:
            tokens = scores.argmax(-1)
        if self._pads:
            tokens = tokens.where(self._is_running, self._pad_token)
        self._input_ids = torch.cat([self._input_ids, tokens[:, None]], 1)
        self._is_running &= ~self._request.criteria(self._input_ids, self._scores)
        self._stream(tokens[:, None])

    def _stream(self, tokens: Tensor) -> None:
        """Streams as the library does: a whole row with a lookup, or else a token for each row."""
        if self._request.streamer is not None:
            for part in [tokens] if self._looks_up else tokens.unbind(1):
                self._request.streamer.put(part)

    def _output(self) -> ModelOutput:
        request = self._request
        kind = GenerateEncoderDecoderOutput if request.has_encoder else GenerateDecoderOnlyOutput
        cache = {request.cache_name: request.cache}
        return kind(sequences=self._input_ids, scores=self._scores, logits=self._logits, **cache)
