"""A compiled call changes nothing beyond its own thread, and leaves that as it was."""

import gc

import pytest

from graph_quant._support.tensors import collector_paused
from helpers import needs_posix, run_python

MODELS = """
import os, signal, sys, threading, time, torch, graph_quant as gq
sys.path.insert(0, "tests")
from compiled_models import pair, tiny_pair
_, own = pair()
_, bert, inputs = tiny_pair("bert")
x, given = torch.randn(3, 32), inputs(2, 5)
calls = [lambda: own(x), lambda: bert(**given).logits]
expected = [call() for call in calls]
"""
FORK = """
def serve():
    while True:
        for call in calls:
            call()

threading.Thread(target=serve, daemon=True).start()
for turn in range(12):
    time.sleep(0.013)
    if (child := os.fork()) == 0:
        signal.alarm(30)
        own(torch.randn(turn + 1, 32))
        os._exit(not all(call().equal(y) for call, y in zip(calls, expected)))
    assert os.waitpid(child, 0)[1] == 0
os._exit(0)
"""
INTERRUPTS = """
signal.signal(signal.SIGALRM, signal.default_int_handler)
state = lambda: (
    torch.is_grad_enabled(),
    torch._C._is_multithreading_enabled(),
    torch._C._len_torch_dispatch_stack(),
    torch._C._len_torch_function_stack(),
    sys.gettrace(),
)
for has_gradients in (True, False):
    torch.set_grad_enabled(has_gradients)
    before = state()
    for turn in range(400):
        call, deadline = calls[turn % 2], time.monotonic() + 5
        try:
            signal.setitimer(signal.ITIMER_REAL, 1e-4 + turn % 97 * 5e-5)
            while time.monotonic() < deadline:
                call()
            sys.exit(f"interrupt {turn} was lost")
        except KeyboardInterrupt:
            pass
        assert state() == before, (turn, state(), before)
        assert call().equal(expected[turn % 2])
"""
FORK_WHILE_BUILDING = """
import gc
from graph_quant.hf.loop import decoders
_, llama, _ = tiny_pair("llama")
generate = lambda: llama.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=2, min_new_tokens=2)
attempt, has_begun, may_end = decoders._attempt, threading.Event(), threading.Event()

def wait_for_the_fork(*args):
    has_begun.set()
    may_end.wait()
    return attempt(*args)

decoders._attempt = wait_for_the_fork
threading.Thread(target=generate, daemon=True).start()
has_begun.wait()
if (child := os.fork()) == 0:
    signal.alarm(30)
    decoders._attempt = attempt
    os._exit(not (gc.isenabled() and generate().shape == (1, 5)))
os._exit(os.waitpid(child, 0)[1] != 0)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [FORK, FORK_WHILE_BUILDING, INTERRUPTS],
    ids=["fork", "early fork", "interrupts"],
)
@needs_posix("fork or timer signal")
def test_in_a_process_of_its_own(code):
    run_python(MODELS + code)


def test_the_collector_is_off_until_the_last_of_two_overlapping_pauses_ends():
    first, second = collector_paused(), collector_paused()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    was_enabled = gc.isenabled()
    second.__exit__(None, None, None)
    assert (was_enabled, gc.isenabled()) == (False, True)
