"""Times contenders in turns, so that a machine's drift falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping


def median_seconds(
    contenders: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 5,
    seconds_each: float = 0.1,
    pause: float = 0.0,
) -> dict[str, float]:
    """Returns the median over the rounds of each median call. `pause` lets idle threads stop."""
    medians: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            time.sleep(pause)
            times: list[float] = []
            end = time.perf_counter() + seconds_each
            while len(times) < 2 or time.perf_counter() < end:
                start = time.perf_counter()
                run()
                times.append(time.perf_counter() - start)
            # The first call of a turn wakes the threads and fills the caches.
            medians[name].append(statistics.median(times[1:]))
    return {name: statistics.median(values) for name, values in medians.items()}
