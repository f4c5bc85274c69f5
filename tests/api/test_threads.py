"""Converting, saving and loading beside other threads and before a fork."""

import logging
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import graph_quant as gq
from graph_quant.ops import native
from helpers import Net, assert_close, assert_same_bits, mlp, run_python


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
