"""Runs contenders in turns, so that a machine's drift falls on all of them alike.

The package's `median_seconds` serves for plain calls in this process. It repeats each call and
holds the clock itself, so it cannot serve a contender that times itself in another process. This
module imports no torch, since some sections measure their imports.
"""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

Result = TypeVar("Result")
# The seconds that an idle thread pool needs to stop spinning.
PAUSE = 0.25


def in_turns(
    contenders: Mapping[str, Callable[[], Result]],
    rounds: int,
    *,
    pause: float = PAUSE,
    continues: Callable[[str, dict[str, Result]], bool] = lambda name, first_round: True,
) -> dict[str, list[Result]]:
    """Calls each contender once a round, after a pause, and returns what its calls returned.

    `continues` says from the first round's results whether a contender runs in the later ones.
    """

    def take_turn(name: str) -> Result:
        time.sleep(pause)
        return contenders[name]()

    first_round = {name: take_turn(name) for name in contenders}
    results = {name: [result] for name, result in first_round.items()}
    remaining = [name for name in contenders if continues(name, first_round)]
    for _ in range(rounds - 1):
        for name in remaining:
            results[name].append(take_turn(name))
    return results


def median_ms(turns: Mapping[str, list[float]]) -> dict[str, float]:
    """Returns each contender's median in milliseconds, from its turns in seconds."""
    return {name: 1e3 * statistics.median(seconds) for name, seconds in turns.items()}


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
