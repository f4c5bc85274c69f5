"""Converting, saving and loading beside other threads and before a fork."""

import copy
import logging
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import pytest
import tiny_models
import torch
from torch import nn
from torch._dynamo import convert_frame

import graph_quant as gq
from graph_quant.ops import native
from helpers import Net, assert_close, assert_same_bits, eager_notes, mlp, ops_run_by, run_python


def process_state():
    return (
        sys.stderr,
        logging.root.manager.disable,
        torch.backends.mkldnn.enabled,
        nn.Module.__call__,
    )


def test_conversions_and_loads_take_turns(tmp_path):
    before, x, models = process_state(), torch.randn(4, 32), [mlp() for _ in range(3)]

    def convert(index):
        gq.save(gq.quantize(models[index], x), tmp_path / f"{index}.pt2")
        return [gq.load(tmp_path / f"{index}.pt2")(x) for _ in range(2)][-1]

    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(convert, range(3))), [model(x) for model in models])
    assert process_state() == before


def under_autocast(m, x):
    with torch.autocast("cpu"):
        return m.fc(x)


def test_a_conversion_reaches_for_the_processs_tracer_only_in_its_turn(tmp_path, monkeypatch):
    """Export keeps its tracer in a global, where work on fake tensors finds another thread's."""
    find, in_turn = torch._ops.mode_stack_state_for_pre_dispatch, []

    def noting():
        in_turn.append(convert_frame.compile_lock._is_owned())
        return find()

    x = torch.randn(4, 32)
    exported = torch.export.export(mlp(), (x,)).module()
    monkeypatch.setattr(torch._ops, "mode_stack_state_for_pre_dispatch", noting)
    gq.passes.insert_choose_qparams(gq.passes.normalize(exported))
    gq.quantize(Net(under_autocast, fc=nn.Linear(32, 8)), x)
    gq.save(gq.quantize(mlp(), x), tmp_path / "model.pt2")
    gq.load(tmp_path / "model.pt2")
    assert set(in_turn) == {True}


def while_exporting(work):
    """Starts `work` on another thread in the middle of an export, and gives it time there."""
    x, started, pool = torch.randn(4, 32), [], ThreadPoolExecutor(1)

    def forward(m, x):
        if torch.compiler.is_exporting() and not started:
            started.append(pool.submit(work))
            wait(started, timeout=1)
        return m.fc(x)

    q = gq.quantize(model := Net(forward, fc=nn.Linear(32, 8)), x)
    assert_close(q(x), model.fc(x))
    return started[0].result()


def test_a_compiled_model_does_not_wait_for_another_threads_export():
    model, inputs = tiny_models.tiny("bert")
    plain, given, x = gq.quantize_dynamic(model), inputs(2, 5), torch.randn(4, 32)
    fast, found = gq.compile(copy.deepcopy(plain)), []

    def forward(m, x):
        if torch.compiler.is_exporting() and not found:
            first_call = ThreadPoolExecutor(1).submit(lambda: fast(**given).logits)
            found.append(first_call.result(timeout=60))
        return m.fc(x)

    gq.quantize(Net(forward, fc=nn.Linear(32, 8)), x)
    assert_close(found[0], plain(**given).logits, 0.01)
    assert "a fault" not in eager_notes(fast)
    assert "graph_quant::run" in ops_run_by(lambda: fast(**given))


def test_a_compiled_graph_that_an_export_overtakes_leaves_its_metadata_alone():
    # Dynamo wraps each compiled graph so.
    @torch.compiler.disable
    def a_compiled_graph():
        return str(torch.fx.traceback.get_current_meta())

    assert "a_compiled_graph" not in while_exporting(a_compiled_graph)


def test_a_graph_does_not_take_another_threads_export_for_its_own():
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda x: m.a(x), lambda x: m.a(x).tanh(), (x,))

    x = torch.randn(4, 32)
    q = gq.quantize(Net(forward, a=nn.Linear(32, 32)), x)
    with mock.patch("torch.cond", side_effect=AssertionError):
        found = while_exporting(lambda: q(x))
    assert_same_bits(found, q(x))


def test_another_thread_is_not_disturbed_in_the_middle_of_a_capture(caplog, capsys):
    x, served = torch.randn(4, 32), []
    reader = Net(lambda m, x: m.fc(x) + x @ m.fc.weight.T, fc=nn.Linear(32, 32))
    others = [mlp(), gq.quantize_dynamic(reader), gq.quantize(mlp(), x)]
    expected = [other(x) for other in others]

    def serve():
        logging.getLogger("server").warning("a request")
        print("a request", file=sys.stderr)
        warnings.warn("a request", stacklevel=1)
        served.append([other(x) for other in others])

    def forward(m, x):
        thread = threading.Thread(target=serve)
        thread.start()
        thread.join()
        return m.fc(x)

    with pytest.warns(UserWarning, match="a request") as heard:
        q = gq.quantize(model := Net(forward, fc=nn.Linear(32, 8)), x)
    counts = caplog.text.count("a request"), capsys.readouterr().err.count("a request"), len(heard)
    assert counts == (len(served),) * 3
    assert_same_bits(served, [expected] * len(served))
    assert_close(q(x), model.fc(x))


@pytest.mark.skipif(native.library_file is None, reason="needs the native kernels")
@pytest.mark.slow
def test_a_child_of_a_process_that_only_converted():
    code = """if True:
        import os, signal, torch, graph_quant as gq
        torch.set_num_threads(2)
        model = torch.nn.Sequential(torch.nn.LayerNorm(512), torch.nn.Linear(512, 2048))
        q = gq.quantize_dynamic(model)
        if os.fork() == 0:
            signal.alarm(20)
            os._exit(int(q(torch.randn(256, 512)).isnan().any()))
        print(os.wait()[1])"""
    assert run_python(code).stdout == "0\n"
