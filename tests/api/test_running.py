"""Copies, threads, processes and warnings, through both entry points."""

import copy
import io
import multiprocessing
import pickle
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import nn

import graph_quant as gq
from graph_quant.ops import native
from helpers import assert_same_bits, mlp, reloaded, run_python


class Shouting(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(30, 32), nn.LayerNorm(32)
        self.rnn, self.attention = nn.LSTM(32, 32), nn.MultiheadAttention(32, 2)
        self.fc, self.head = Shouting(32, 32), nn.Linear(32, 30, bias=False)
        self.head.weight = self.table.weight

    def forward(self, ids):
        x = self.norm(self.rnn(self.table(ids))[0])
        return self.head(self.fc(self.attention(x, x, x)[0]))


IDS = torch.arange(12).view(4, 3)


def through_torch_save(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer, **options)


def test_state_dict(quantize):
    source, target = quantize(Mixed(), IDS), quantize(Mixed(), IDS)
    state = source.state_dict()
    assert {type(x) for x in state.values()} == {torch.Tensor}
    for carried in (
        dict(state),
        safetensors.torch.load(safetensors.torch.save(state)),
        through_torch_save(state, weights_only=True),
    ):
        fresh = copy.deepcopy(target)
        assert not torch.equal(fresh(IDS), source(IDS))
        fresh.load_state_dict(carried)
        assert_same_bits(fresh(IDS), source(IDS))


@pytest.mark.parametrize("called", [False, True])
def test_copies(quantize, called):
    model = Mixed()
    # Calling `super()` does not script, in the float model either.
    model.fc = model.fc if called else nn.Linear(32, 32)
    q = quantize(model, IDS)
    if called:
        q(IDS)
    copies = [
        copy.deepcopy(q),
        pickle.loads(pickle.dumps(q)),
        through_torch_save(q, weights_only=False),
    ]
    for duplicate in copies:
        assert_same_bits(duplicate(IDS[:2]), q(IDS[:2]))
        assert gq.summary(duplicate) == gq.summary(q)
        if quantize.is_graph or not called:
            assert_same_bits(reloaded(duplicate)(IDS), q(IDS))


def test_eight_threads_make_the_first_call_at_once(quantize):
    q, inputs = quantize(mlp(256, 512), torch.randn(2, 256)), torch.randn(8, 70, 256)
    barrier = threading.Barrier(8)
    for form in (copy.deepcopy(q), reloaded(q)):

        def call(x, form=form):
            barrier.wait()
            return [form(x) for _ in range(5)][-1]

        with ThreadPoolExecutor(8) as pool:
            assert_same_bits(list(pool.map(call, inputs)), [q(x) for x in inputs])


@pytest.mark.skipif(native.library_file is None, reason="needs the native kernels")
def test_the_gil_is_released():
    q, x = gq.quantize_dynamic(nn.Linear(2048, 2048)), torch.randn(512, 2048)
    steps, go = [], threading.Event()
    other = threading.Thread(target=lambda: (go.wait(), steps.append("other")))
    interval = sys.getswitchinterval()
    # Python itself will not switch threads now; only a call that lets go of the GIL will.
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        for _ in range(200):
            if not steps:
                q(x)
        assert steps == ["other"]
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.slow
def test_a_process_pool(quantize):
    q, inputs = quantize(mlp(), torch.randn(2, 32)), list(torch.randn(3, 5, 32))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert_same_bits(list(pool.map(q, inputs)), [q(x) for x in inputs])


@pytest.mark.skipif(native.library_file is None, reason="needs the native kernels")
@pytest.mark.slow
def test_a_forked_child_does_not_wait_for_its_parents_threads():
    code = """if True:
        import os, signal, torch, graph_quant as gq
        torch.set_num_threads(2)
        q, x = gq.quantize_dynamic(torch.nn.Linear(512, 512)), torch.randn(32, 512)
        expected = q(x).tolist()
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(q(x).tolist() != expected)
        print(os.wait()[1])"""
    assert run_python(code).stdout == "0\n"


def test_stored_size(quantize):
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(8)))
    saved = reloaded(quantize(model, torch.randn(1, 2048)))
    sizes = [
        sum(x.untyped_storage().nbytes() for x in m.state_dict().values()) for m in (saved, model)
    ]
    assert sizes[0] < 0.27 * sizes[1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_no_leak_over_many_shapes(tmp_path):
    gq.save(gq.quantize(mlp(256, 256), (torch.randn(1, 256),)), tmp_path / "model.pt")
    code = """if True:
        import sys, torch, graph_quant as gq
        model, x = gq.load(sys.argv[1]), torch.randn(1000, 256)
        resident = lambda: int(open("/proc/self/statm").read().split()[1]) * 4096
        model(x)
        before = resident()
        for rows in range(1, 1001):
            model(x[:rows])
        print(resident() - before)"""
    # One leaked output for each call would be 500 MB.
    assert int(run_python(code, tmp_path / "model.pt").stdout) < 50e6


@pytest.mark.slow
def test_no_warning_and_no_change_to_torchs_settings(tmp_path):
    code = """if True:
        import sys, warnings, torch
        warnings.simplefilter("error")
        def settings():
            profiling = torch._C._jit_set_profiling_mode(True)
            return (profiling, torch._C._get_graph_executor_optimize(), torch.get_num_threads(),
                    torch.is_grad_enabled(), torch.get_rng_state().tolist())
        model, x = torch.nn.Sequential(torch.nn.Linear(8, 8)), torch.randn(1, 8)
        before = settings()
        import graph_quant as gq
        for q in (gq.quantize(model, x), gq.calibrate(model, [x]), gq.quantize_dynamic(model)):
            for portable in (False, True):
                gq.save(q, sys.argv[1], portable=portable)
                gq.load(sys.argv[1])(x)
            gq.compare(model, q, [(x,)])
        gq.save(gq.quantize(model, (x,)), sys.argv[1] + "2")
        gq.load(sys.argv[1] + "2")(x)
        assert settings() == before
        assert "transformers" not in sys.modules"""
    run_python(code, tmp_path / "model.pt")


def test_a_loaded_model_does_not_profile_its_first_calls():
    loaded = reloaded(gq.quantize(mlp(), (torch.randn(1, 32),)))
    loaded(torch.randn(2, 32))
    graph = str(torch.jit.last_executed_optimized_graph())
    assert "graph_quant::run" in graph
    assert "prim::profile" not in graph


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        ("torch.__version__ = '2.9.1'", "needs torch 2.10 or newer"),
        (
            "vars(torch.jit).pop('load', 0); del torch.jit._serialization.load",
            "lacks torch.jit.load",
        ),
    ],
)
def test_a_torch_that_lacks_something(tmp_path, sabotage, cause):
    gq.save(gq.quantize_dynamic(mlp()), tmp_path / "model.pt")
    code = f"import sys, torch; {sabotage}; import graph_quant; graph_quant.load(sys.argv[1])"
    assert cause in run_python(code, tmp_path / "model.pt", check=False).stderr.splitlines()[-1]
