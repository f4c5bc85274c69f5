"""The runtime in a process of its own: its imports, its threads and its memory."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from saved_programs import STORED

from helpers import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")

START = """if True:
    import os, sys, time, numpy as np, graph_quant_runtime as runtime
    def threads():
        return set(os.listdir("/proc/self/task"))
    rows = np.ones((64, 200, 32), np.float32)
    before, folder = threads(), sys.argv[1]
"""


def output_of(code):
    return run_python(START + code, STORED).stdout.split()


def test_it_needs_no_torch_which_may_still_come_later():
    code = """
    runtime.load(folder + "/embedder").encode("a film")
    next(runtime.load(folder + "/chat").chat([{"role": "user", "content": "a"}]))
    expected = runtime.load(folder + "/graph.gq")(rows)["tags"]
    print("torch" in sys.modules, "transformers" in sys.modules)
    print("model.safetensors" in open("/proc/self/maps").read())
    kept = runtime.load(folder + "/chat")
    print("model.safetensors" in open("/proc/self/maps").read())
    import torch, graph_quant as gq
    print(gq.ops.native.current_path() not in ("reference", "float"))
    print(np.array_equal(gq.load(folder + "/graph.gq")(torch.from_numpy(rows))["tags"], expected))
    """
    assert output_of(code) == ["False", "False", "False", "True", "True", "True"]


def test_its_threads_follow_the_affinity_sleep_and_end_with_the_model():
    code = """
    model = runtime.load(folder + "/graph.gq", 3)
    model(rows)
    own = threads() - before
    def states():
        return {open(f"/proc/self/task/{x}/stat").read().split()[2] for x in own}
    deadline = time.monotonic() + 30
    while states() != {"S"} and time.monotonic() < deadline:
        time.sleep(0.01)
    print(len(own), *states())
    del model
    while threads() != before and time.monotonic() < deadline:
        time.sleep(0.01)
    print(threads() == before)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    print(runtime.load(folder + "/graph.gq").threads)
    """
    assert output_of(code) == ["2", "S", "True", "1"]


def test_a_child_that_is_forked_during_a_call_has_threads_of_its_own():
    code = """
    import signal, threading
    model, chat = runtime.load(folder + "/graph.gq", 2), runtime.load(folder + "/chat", 2)
    def work():
        return model(rows)["last"].tobytes(), [*chat.generate([5, 6], max_new_tokens=40)]
    expected = work()
    def keep_working():
        while True:
            work()
    threading.Thread(target=keep_working, daemon=True).start()
    for _ in range(12):
        time.sleep(0.003)
        if not (child := os.fork()):
            signal.alarm(30)
            is_right = work() == expected and len(threads()) > 1
            del model, chat
            os._exit(not is_right)
        print(os.waitpid(child, 0)[1])
    """
    assert output_of(code) == ["0"] * 12


def test_threads_and_pickles_share_a_model(embedder):
    texts = [["good film " * count] * 40 for count in range(1, 9)]
    expected = [*map(embedder.encode, texts)]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal([*pool.map(embedder.encode, texts * 5)], expected * 5)
    assert np.array_equal(pickle.loads(pickle.dumps(embedder)).encode(texts[0]), expected[0])
