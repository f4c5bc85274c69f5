"""The journals of one compiled module: when one is made, and when it is replayed."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from graph_quant._support.calls import Args, Function, Kwargs
from graph_quant._support.compat import torch_dispatch
from graph_quant._support.tensors import collector_paused
from graph_quant._support.tracing import tracing
from graph_quant.eager.libraries import has_users_hooks
from graph_quant.engine.memo import Memo
from graph_quant.engine.plans import Plans
from graph_quant.engine.recorder import may_be_trained, record_watching_gradients
from graph_quant.engine.replay.call_state import (
    CACHED,
    CallState,
    Growth,
    Loop,
    TextGrowth,
    cache_addresses,
    cache_in,
    growth_of,
    kind_of_call,
)
from graph_quant.engine.replay.fixed_values import Seen, with_fixed_values
from graph_quant.engine.replay.journal import Diverged, Journal
from graph_quant.engine.replay.journal_recorder import JournaledCall, JournalRecorder
from graph_quant.engine.replay.model_guard import (
    Functions,
    ModelGuard,
    Unwatchable,
    function_tracer,
    is_other_code,
)
from graph_quant.engine.strategy import is_training

# What `call` gives if it has not made the call.
NOT_MADE = object()
_MOST_KINDS, _MOST_SIGHTINGS, _MOST_JOURNALS_OF_A_KIND = 128, 1024, 8
_FREE_FAILURES, _LASTING, _LONGEST_PAUSE = 4, 5, 1024


@dataclass
class _Backoff:
    """A pause that grows with each failure, since a journal costs as much as several calls."""

    failures: int = 0
    pause: int = 0

    def is_pausing(self) -> bool:
        self.pause -= 1
        return self.pause >= 0

    def fail(self, *, is_lasting: bool = False) -> None:
        self.failures += _LASTING if is_lasting else 1
        if self.failures > _FREE_FAILURES:
            self.pause = min(4 ** min(self.failures - 3, 8), _LONGEST_PAUSE)


@dataclass
class _Watched:
    """Journals, and the guard that must hold for them to be right."""

    guard: ModelGuard
    journals: Memo[Hashable, list[Journal]] = field(default_factory=lambda: Memo(_MOST_KINDS))


class ForwardCall(NamedTuple):
    forward: Function
    args: Args
    kwargs: Kwargs
    # The `generate` that makes the call, if the call is its model's.
    loop: Loop | None
    returns_to_caller: bool

    @property
    def grows_caches(self) -> bool:
        return self.loop is not None and self.loop.may_grow(self.kwargs)

    @property
    def owned_cache(self) -> set[int] | None:
        return cache_addresses(self.kwargs) if self.grows_caches else None


class Replays:
    """The journals of one module, by the kind of call.

    Threads share it without a lock. At worst one of them loses a journal.
    """

    def __init__(self, model: nn.Module, plans: Plans) -> None:
        self._model, self._plans = model, plans
        self._watched: _Watched | None = None
        self._functions: Functions = {}
        self._ran_other_code = False
        # For each kind of call that has been seen, and for the whole model.
        self._backoffs: Memo[Hashable, _Backoff] = Memo(_MOST_SIGHTINGS)
        self._backoff = _Backoff()
        # The kinds of call that need a journal for each length.
        self._fixed_kinds: Memo[Hashable, None] = Memo(_MOST_SIGHTINGS)

    def observe(self, record: Callable[[], object]) -> object:
        """Makes a call that is not journaled. The first one shows which functions to watch."""
        if self._functions or self._ran_other_code:
            return record()
        found: Functions = {}
        other_code: list[str] = []
        with collector_paused(), tracing(function_tracer(found, other_code.append)):
            result = record()
        self._functions, self._ran_other_code = self._functions | found, bool(other_code)
        return result

    def call(self, request: ForwardCall) -> object:
        """Replays or journals the call and returns its result, or else returns NOT_MADE."""
        if is_other_code(request.forward):
            return NOT_MADE
        state = CallState((request.args, request.kwargs))
        growth = growth_of(state, request.kwargs)
        kind = kind_of_call(state, growth)
        if kind is None:
            return NOT_MADE
        modes = (
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.get_default_dtype(),
            # A mode sets it, and asking costs more than counting those.
            torch_dispatch.function_mode_count() and torch.get_default_device(),
        )
        kind = kind, modes, request.returns_to_caller, request.grows_caches
        if kind in self._fixed_kinds:
            kind, growth = (kind, growth.position), Growth()
        backoff = self._backoffs.get(kind)
        if backoff is None:
            # Many kinds never come again.
            self._backoffs.keep(kind, _Backoff())
            return NOT_MADE
        result = self._replay(kind, state, growth, request.loop)
        if result is not NOT_MADE:
            backoff.failures = self._backoff.failures = 0
            return result
        if _takes_a_prompt(request, state) or backoff.is_pausing() or self._backoff.is_pausing():
            return NOT_MADE
        # A new journal counts as a failure until it has been replayed.
        backoff.fail()
        return self._journal(kind, request, state, growth, backoff)

    def _current(self, loop: Loop | None = None) -> _Watched | None:
        """Returns the journals if the model is unchanged, and otherwise drops them."""
        watched = self._watched
        if watched is None:
            return None
        if loop is None or loop.checked is not watched:
            is_unchanged = watched.guard.holds()
        else:
            is_unchanged = not loop.has_callbacks or watched.guard.has_same_members()
        if not is_unchanged:
            self._watched = None
            self._backoff.fail()
            return None
        if loop is not None:
            loop.checked = watched
        return watched

    def _replay(
        self, kind: Hashable, state: CallState, growth: Growth, loop: Loop | None
    ) -> object:
        watched = self._watched
        journals = watched.journals.get(kind) if watched else None
        if not journals or self._current(loop) is not watched:
            return NOT_MADE
        for journal in journals:
            try:
                return journal.replay(state, growth.position)
            except Diverged:
                continue
        return NOT_MADE

    def _explain(self, backoff: _Backoff, reason: str) -> None:
        if backoff.failures > _FREE_FAILURES:
            self._plans.note(f"the model's Python at each call, because {reason}")

    def _give_up(self, backoff: _Backoff, reason: str) -> None:
        """Backs off for long, since another try would end the same way."""
        backoff.fail(is_lasting=True)
        self._explain(backoff, reason)

    def _fail(self, kind: Hashable, growth: Growth, backoff: _Backoff, reason: str) -> None:
        """Gives up on a kind of call, unless journals of one length each may yet do."""
        has_journals = self._watched is not None and kind in self._watched.journals
        if isinstance(growth, TextGrowth) and not has_journals:
            self._fixed_kinds.keep(kind, None)
        else:
            self._give_up(backoff, reason)

    def _watch(self, earlier: _Watched | None) -> _Watched | None:
        try:
            watched = _Watched(ModelGuard(self._model, self._functions))
        except Unwatchable as error:
            self._give_up(self._backoff, str(error))
            watched = None
        if watched and earlier:
            watched.journals = earlier.journals
        self._watched = watched
        return watched

    def _journal(
        self,
        kind: Hashable,
        request: ForwardCall,
        state: CallState,
        growth: Growth,
        backoff: _Backoff,
    ) -> object:
        if has_users_hooks(self._model):
            self._give_up(self._backoff, "it has hooks")
            return NOT_MADE
        if is_training(self._model):
            # Some layers then draw random numbers in Python.
            self._give_up(self._backoff, "it is in training mode")
            return NOT_MADE
        if torch.is_grad_enabled() and may_be_trained(self._model, state.values):
            return NOT_MADE
        if self._ran_other_code and isinstance(growth, TextGrowth):
            # Such code may take no Length, and could not be run a second time.
            growth.is_fixed = True
        watched = self._current() or (self._watch(None) if self._functions else None)
        recorder = JournalRecorder(
            self._plans,
            growth.horizon(),
            has_cache=cache_in(request.kwargs) is not None,
            returns_to_caller=request.returns_to_caller,
            owned_cache=request.owned_cache,
        )
        call = JournaledCall(recorder, state, growth)
        forward = functools.partial(request.forward, *request.args, **request.kwargs)
        try:
            result = call.run(self._model, lambda: record_watching_gradients(recorder, forward))
        except Exception:
            if not call.undo():
                raise
            # Some code may take no Length. If the call itself is at fault, it will fail again.
            self._fail(kind, growth, backoff, "it needs the length as a plain number")
            return NOT_MADE
        journal = call.as_journal(result)
        ran_other_code_before = self._ran_other_code
        self._ran_other_code = call.ran_other_code
        if call.ran_other_code:
            # Once, it may have been an import or a finalizer.
            if ran_other_code_before:
                self._give_up(self._backoff, call.horizon.reason)
        elif journal is None:
            self._fail(kind, growth, backoff, call.horizon.reason)
        elif watched is not None and self._current() is not watched:
            self._explain(backoff, "it changes the model")
        elif watched is None or not call.functions.keys() <= watched.guard.functions.keys():
            # What these functions can reach was not watched while they ran.
            self._functions = self._functions | call.functions
            self._watch(watched)
        else:
            seen = Seen(recorder.tracker.tensors, recorder.writes)
            journal = with_fixed_values(
                journal, seen, repeats_lengths=isinstance(growth, TextGrowth)
            )
            earlier = watched.journals.get(kind, [])
            watched.journals.keep(kind, [journal, *earlier][:_MOST_JOURNALS_OF_A_KIND])
            # One may be narrow by chance, as when its length is the number of heads.
            are_narrow = [len(x.lengths) == 1 for x in (journal, *earlier)]
            are_too_many = sum(are_narrow) > 1 or len(are_narrow) > _MOST_JOURNALS_OF_A_KIND
            if isinstance(growth, TextGrowth) and are_too_many:
                self._fixed_kinds.keep(kind, None)
            self._explain(backoff, "it branches on values or lengths that keep changing")
        return result


def _takes_a_prompt(request: ForwardCall, state: CallState) -> bool:
    """Whether the call fills an empty cache. It gets no journal, since prompts differ in length."""
    cached = [x for x, key in zip(state.values, state.keys, strict=True) if key in CACHED]
    is_filled = any(x is not None for x in cached)
    return cache_in(request.kwargs) is not None and "keys" in state.keys and not is_filled
