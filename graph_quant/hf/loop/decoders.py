"""The decoders of one compiled model: when one is made, and when it is still right."""

import logging
from dataclasses import dataclass

from transformers import PreTrainedModel

from graph_quant._support.compat import torch_modules
from graph_quant._support.errors import first_line, is_out_of_memory
from graph_quant._support.forks import Lock
from graph_quant._support.memory import collector_paused
from graph_quant.decoding.decoder import Decoder
from graph_quant.decoding.lowering import Lowered
from graph_quant.decoding.refusal import Refusal, refuse_unless
from graph_quant.eager.libraries import has_users_hooks
from graph_quant.engine.compiled import CompiledForward
from graph_quant.engine.replay.replays import is_training
from graph_quant.engine.replay.surroundings import Surroundings, Unwatchable
from graph_quant.hf.loop.building import Builder, Kind

# A model that was refused so often in a row is not tried again when it changes.
_MOST_REFUSALS = 3
_log = logging.getLogger("graph_quant")


class _Attributes:
    """What a model holds before a trial. Dynamic RoPE, for one, remembers the longest text so far,
    and a trial must not decide what the model's own Python does afterwards."""

    def __init__(self, model: PreTrainedModel) -> None:
        holders = torch_modules.all_tensor_holders(model)
        self._copies = [(holder, dict(holder)) for holder in holders]

    def restore(self) -> None:
        for holder, copy in self._copies:
            holder.update(copy)


class WatchedDecoder:
    """A decoder, and what must stay as it is for that to be the model's step."""

    def __init__(self, model: PreTrainedModel, builder: Builder) -> None:
        self._model, self.builder = model, builder
        # A prompt may reset what an earlier text has left in the model, as dynamic RoPE does.
        expected = builder.run_prompts()
        self._surroundings = Surroundings(model, {})
        self.decoder: Decoder = builder.build(expected)
        self._watch_functions()

    def _watch_functions(self) -> None:
        copies = self.builder.copies
        is_unchanged = self._surroundings.are_unchanged() and copies.are_unchanged()
        refuse_unless(is_unchanged, "a step changes the model")
        copies.take()
        self._surroundings = Surroundings(self._model, self.builder.functions)

    def _lower_at(self, position: int) -> Lowered:
        attributes = _Attributes(self._model)
        try:
            lowered: Lowered = self.builder.lower_at(position)
            self._watch_functions()
        except Refusal:
            attributes.restore()
            raise
        return lowered

    def reach(self, positions: int) -> int:
        return self.decoder.reach(positions, self._lower_at)

    def is_current(self) -> bool:
        return self._surroundings.are_unchanged() and self.builder.copies.are_unchanged()

    def seems_current(self) -> bool:
        """It is quicker, and misses only a tensor whose shape or strides were changed in place."""
        return self._surroundings.has_same_members() and self.builder.copies.are_unchanged()


@dataclass(frozen=True)
class _Refused:
    reason: str
    count: int
    # None if a change would make no difference.
    surroundings: Surroundings | None

    def is_current(self) -> bool:
        return self.surroundings is None or self.surroundings.are_unchanged()


class Decoders:
    def __init__(self) -> None:
        self._known: dict[Kind, WatchedDecoder | _Refused] = {}
        self._building = Lock()

    def has_any(self) -> bool:
        return any(isinstance(known, WatchedDecoder) for known in self._known.values())

    def get(
        self, model: PreTrainedModel, forward: CompiledForward, kind: Kind, prompt_length: int
    ) -> WatchedDecoder:
        known = self._known.get(kind)
        if known is None or not known.is_current():
            # A decoder that is still current shows that neither has changed.
            refuse_unless(not has_users_hooks(model), "it has hooks")
            refuse_unless(not is_training(model), "it is in training mode")
            # Threads that come together must get one decoder, or they would share no steps.
            with self._building, collector_paused():
                if self._known.get(kind) is known:
                    attributes = _Attributes(model)
                    made = self._known[kind] = _attempt(model, Builder(model, forward, kind), known)
                    if isinstance(made, _Refused) or made.reach(prompt_length) < prompt_length:
                        attributes.restore()
                known = self._known[kind]
        if isinstance(known, _Refused):
            raise Refusal(known.reason)
        return known


def _attempt(
    model: PreTrainedModel, builder: Builder, earlier: WatchedDecoder | _Refused | None
) -> WatchedDecoder | _Refused:
    try:
        return WatchedDecoder(model, builder)
    except Unwatchable as error:
        return _Refused(str(error), _MOST_REFUSALS, None)
    except Refusal as refusal:
        reason = str(refusal)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        _log.debug("A trial step failed here:", exc_info=True)
        reason = f"a trial step failed: {first_line(error)}"
    count = earlier.count + 1 if isinstance(earlier, _Refused) else 1
    try:
        is_final = count >= _MOST_REFUSALS
        return _Refused(reason, count, None if is_final else Surroundings(model, builder.functions))
    except Unwatchable:
        return _Refused(reason, count, None)
