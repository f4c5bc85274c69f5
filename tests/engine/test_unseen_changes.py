"""A recorded op gives what it would have given at once, whatever changes before it runs."""

import ctypes
import json
import random
import reprlib
import textwrap
import types
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from compiled_models import net_pair, pair, tiny_pair
from torch import nn

from graph_quant.engine.replay.model_guard import is_other_code
from helpers import assert_close, eager_notes


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def from_a_thread(x):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(x.fill_, 3).result()


# Each takes hold of a tensor's memory, and returns what writes to it.
WRITERS = {
    "thread": lambda x: partial(from_a_thread, x),
    "apply_": lambda x: partial(x.apply_, lambda _: 3.0),
    "DLPack": lambda x: partial(np.from_dlpack(x).fill, 3),
    "NumPy": lambda x: partial(x.numpy().fill, 3),
    "address": lambda x: partial(ctypes.memset, x.data_ptr(), 64, x.nbytes),
}


@pytest.mark.parametrize("target", ["input", "bias", "parameter"])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_after_a_read_is_seen_only_by_later_reads(writer, target):
    def forward(m, x):
        write = WRITERS[writer]({"input": x, "bias": m.a.bias, "parameter": m.gain}[target].data)
        before = m.a(x) * m.gain
        write()
        return before, m.a(x) * m.gain

    plain, fast = net_pair(forward, gain=torch.randn(32))
    x = torch.randn(3, 32)
    assert_close(fast(x.clone()), plain(x.clone()), 1e-3)


def test_the_default_dtype_changes_inside_a_call():
    def forward(m, x):
        counts = (m.a(x) > 0).long()
        before = counts / 3
        torch.set_default_dtype(torch.float64)
        try:
            return before, counts / 3, counts * 0.5, counts.exp()
        finally:
            torch.set_default_dtype(torch.float32)

    plain, fast = net_pair(forward)
    x = torch.randn(3, 32)
    assert_close(fast(x), plain(x), 1e-6)


def test_a_result_becomes_a_subclass():
    class Tagged(torch.Tensor):
        pass

    plain, fast = net_pair(lambda m, x: m.a(x).as_subclass(Tagged) + 1)
    x = torch.randn(3, 32)
    assert type(fast(x)) is Tagged
    assert torch.allclose(fast(x), plain(x), atol=1e-4)


def test_a_tensor_names_the_logits_to_keep():
    plain, fast, inputs = tiny_pair("llama")
    given = inputs(1, 7)
    for places in [[0, 2]] * 6 + [[5, 1]]:
        kept = {"logits_to_keep": torch.tensor(places)}
        assert_close(fast(**given, **kept).logits, plain(**given, **kept).logits)


@pytest.mark.parametrize("name", ["kernels", "peft.layers", "copy", "logging"])
def test_the_users_file_runs_at_each_call_whatever_its_name(name, tmp_path):
    module = types.ModuleType(name)
    module.__file__ = str(tmp_path / f"{name}.py")
    module.draw = random.Random(0).random
    source = "def forward(self, x): return x + draw()"
    exec(compile(source, module.__file__, "exec"), vars(module))
    noisy = type("Noisy", (nn.Module,), {"forward": module.forward})
    _, fast = pair(nn.Sequential(nn.Linear(32, 32), noisy(), nn.Linear(32, 32)))
    x = torch.randn(3, 32)
    assert len({float(fast(x).sum()) for _ in range(10)}) == 10
    assert "the model's Python at each call" in eager_notes(fast)


def test_all_of_the_standard_library_counts_as_pythons_own():
    assert not any(map(is_other_code, [reprlib.Repr.repr, textwrap.dedent, json.dumps]))
    # But for what gives another result at each call.
    assert is_other_code(random.Random.randint)
    assert is_other_code(pytest.approx)
