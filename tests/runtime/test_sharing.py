"""The callers' turns, with texts that only count their steps."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from graph_quant_runtime.sharing import SharedSteps


class Countdown:
    def __init__(self, steps):
        self.left = steps

    def wants_a_step(self):
        return self.left > 0


def run(steps, text):
    with steps.joined() as caller:
        steps.run(caller, [text])
    return text.left


@pytest.mark.parametrize("error", [None, KeyboardInterrupt, MemoryError])
def test_a_caller_joins_the_leaders_steps_and_outlives_it(error):
    leaders, follower, batches = Countdown(3), Countdown(6), []
    is_leading = threading.Event()

    def take_step(texts, signal, seconds):
        if not batches:
            is_leading.set()
            deadline = time.monotonic() + 30
            while not signal and time.monotonic() < deadline:
                time.sleep(0.001)
        batches.append(list(texts))
        if error and len(batches) == 2:
            raise error
        for text in texts:
            text.left -= 1

    steps = SharedSteps(take_step)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(run, steps, leaders)
        is_leading.wait()
        assert pool.submit(run, steps, follower).result(30) == 0
    assert batches[:2] == [[leaders], [leaders, follower]]
    assert batches[-1] == [follower]
    assert isinstance(first.exception(), error) if error else first.result() == 0


def test_no_two_steps_run_at_once_and_every_caller_is_served():
    busy = threading.Lock()

    def take_step(texts, *_):
        assert busy.acquire(blocking=False)
        time.sleep(0.0002)
        for text in texts:
            text.left -= 1
        busy.release()

    steps = SharedSteps(take_step)
    with ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(lambda n: run(steps, Countdown(n % 7)), range(200)))
