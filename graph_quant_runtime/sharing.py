"""Lets the threads that decode with one model share its steps.

There is no thread of our own. One of the waiting callers leads, and takes steps for all of them.
No caller's own code runs while it leads, so none can hold up the others.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from graph_quant_runtime.program import Array
from graph_quant_runtime.sequence import TokenSequence

# A step waits for the last one's callers: for this share of its time, and at most these seconds.
_PATIENCE, _LONGEST_WAIT = 0.5, 0.005
# Python handles an interrupt only between calls of the loop, and each costs about a millisecond.
_SECONDS_OF_A_CALL, _SECONDS_WHILE_STREAMING = 0.1, 0.04
# Each call of the loop reads all the waiting sequences, though only some of them get a step.
_MOST_SEQUENCES = 128


@dataclass(eq=False)
class Caller:
    """One call of `generate` that takes part in the steps."""

    # When its sequences last wanted no more steps.
    served_at: float = 0
    # Whether it then came back soon enough to be waited for.
    is_punctual: bool = True
    # Whether it wants its sequences back after each call of the loop, however far they have got.
    is_streaming: bool = False


class SharedSteps:
    def __init__(self, take_steps: Callable[[Sequence[TokenSequence], Array, float], None]) -> None:
        """Takes a function that returns soon after its array becomes 1, or after those seconds."""
        self._take_steps = take_steps
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._changed = threading.Condition()
        self._waiting: dict[Caller, Sequence[TokenSequence]] = {}
        self._leader: Caller | None = None
        self._has_newcomer = np.zeros(1, np.int64)
        # The callers that the next step waits for, until the deadline.
        self._expected: set[Caller] = set()
        self._deadline = self._patience = 0.0

    @contextlib.contextmanager
    def joined(self) -> Iterator[Caller]:
        if self._process != os.getpid():
            # A fork leaves the other callers behind.
            self._reset()
        caller = Caller()
        try:
            yield caller
        finally:
            with self._changed:
                self._expected.discard(caller)
                self._changed.notify_all()

    def run(self, caller: Caller, sequences: Sequence[TokenSequence]) -> None:
        """Takes steps until no sequence wants one, or only for a short time if the caller streams.

        After an error the sequences are of no more use.
        """
        for first in range(0, len(sequences), _MOST_SEQUENCES):
            self._run_group(caller, sequences[first : first + _MOST_SEQUENCES])

    def _run_group(self, caller: Caller, sequences: Sequence[TokenSequence]) -> None:
        try:
            self._arrive(caller, sequences)
            while waiting := self._lead(caller):
                start = time.monotonic()
                wanting = [x for own in waiting.values() for x in own if x.wants_a_step()]
                is_streaming = any(one.is_streaming for one in waiting)
                seconds = _SECONDS_WHILE_STREAMING if is_streaming else _SECONDS_OF_A_CALL
                self._take_steps(wanting, self._has_newcomer, seconds)
                self._release_served(waiting, time.monotonic() - start)
        finally:
            with self._changed:
                self._waiting.pop(caller, None)
                if self._leader is caller:
                    self._leader = None
                    self._changed.notify_all()

    def _arrive(self, caller: Caller, sequences: Sequence[TokenSequence]) -> None:
        with self._changed:
            if caller.served_at:
                caller.is_punctual = time.monotonic() - caller.served_at < self._patience
            self._expected.discard(caller)
            self._waiting[caller] = sequences
            self._has_newcomer[0] = 1
            self._changed.notify_all()

    def _lead(self, caller: Caller) -> dict[Caller, Sequence[TokenSequence]]:
        """Waits to lead, and returns the callers to step for: none once this one is served."""
        with self._changed:
            self._changed.wait_for(
                lambda: caller not in self._waiting or self._leader in (None, caller)
            )
            if caller not in self._waiting:
                return {}
            self._leader = caller
            self._changed.wait_for(lambda: not self._expected, self._deadline - time.monotonic())
            self._expected.clear()
            self._has_newcomer[0] = 0
            return dict(self._waiting)

    def _release_served(
        self, callers: dict[Caller, Sequence[TokenSequence]], seconds: float
    ) -> None:
        with self._changed:
            now = time.monotonic()
            self._patience = min(_PATIENCE * seconds, _LONGEST_WAIT)
            self._deadline = now + self._patience
            for caller, sequences in callers.items():
                is_served = caller.is_streaming or not any(x.wants_a_step() for x in sequences)
                if caller in self._waiting and is_served:
                    del self._waiting[caller]
                    caller.served_at = now
                    if caller.is_punctual:
                        self._expected.add(caller)
                    self._changed.notify_all()
