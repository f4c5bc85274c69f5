"""Code that meets a tensor before it has been computed."""

import copy
import ctypes
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from compiled_models import net_pair, pair
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import graph_quant as gq
from graph_quant.engine import inputs, recording
from helpers import Net, assert_close, eager_notes, ops_run_by


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def scripted(source):
    return torch._C.CompilationUnit(f"def f(x):\n    return {source}\n").f


def through_its_address(y):
    return torch.tensor((ctypes.c_float * 96).from_address(y.data_ptr())[:]).view(3, 32)


def on_another_thread(function, y):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, y).result()


def under(context, function):
    def call(y):
        with context():
            return function(y)

    return call


# Compiled here, since from Python 3.13 on that keeps the calling frames and their tensors alive.
TRANSPOSE = scripted("x.t()")
READERS = {
    "item": lambda y: y * y.max().item(),
    "branch": lambda y: y if y.abs().sum() > 0 else -y,
    "tolist": lambda y: torch.tensor(y.tolist()),
    "numpy": lambda y: torch.from_numpy(np.tanh(y.numpy())),
    "array": lambda y: torch.from_numpy(np.asarray(y) * 2),
    "unbound": lambda y: torch.from_numpy(torch.Tensor.numpy(y)),
    "text": lambda y: y * len(str(y).split()),
    "pickle": lambda y: pickle.loads(pickle.dumps(y)),
    "copy": copy.deepcopy,
    "address": through_its_address,
    "dlpack": lambda y: torch.from_dlpack(torch.utils.dlpack.to_dlpack(y)) * 2,
    "parameter": nn.Parameter,
    "sizes from values": lambda y: y[y[:, 0] > y[:, 0].min()],
    "unknown op": lambda y: torch.fft.fft(y).real,
    "named results": lambda y: y - y.max(1, keepdim=True).values,
    "no layout": lambda y: y.to_sparse().to_dense(),
    "TorchScript": lambda y: scripted("x.tanh() + x")(y),
    "TorchScript's view": lambda y: TRANSPOSE(y).t(),
    "TorchScript's write": lambda y: scripted("x.mul_(2)")(y) + y,
    "thread": lambda y: on_another_thread(torch.sin, y),
    "TorchScript on a thread": lambda y: on_another_thread(scripted("x.tanh()"), y),
    "vmap": lambda y: torch.vmap(lambda row: row * y[0])(y),
    "autocast": under(lambda: torch.autocast("cpu"), lambda y: (y @ torch.eye(32)).float()),
    "inference block": under(torch.inference_mode, lambda y: y * y.max().item()),
    "plain block": under(lambda: torch.inference_mode(False), lambda y: y * y.max().item()),
}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_every_way_to_read_a_value_gives_it(reader, mode):
    def forward(m, x):
        y = m.a(x).relu()
        read = READERS[reader](y)
        return m.b(read) + m.a(read), y

    (plain, fast), x = net_pair(forward), torch.randn(3, 32)
    with mode():
        for _ in range(2):
            found = fast(x)
            assert_close(found, plain(x), 1e-3)
            assert {*map(type, found)} == {torch.Tensor}
    with torch.enable_grad():
        assert torch.ones(1, requires_grad=True).sin().requires_grad
    assert "a fault" not in eager_notes(fast)


def test_the_summary_says_where_a_plan_breaks():
    _, fast = net_pair(lambda m, x: m.b(m.a(x).sort().values))
    fast(torch.randn(3, 32))
    assert "the plan breaks at sort" in eager_notes(fast)


def write_through_numpy(m, x):
    x.numpy()[:] += 1


def set_data(m, x):
    m.gain.data = m.gain.data * 2
    x.data = x.data + 1


WRITERS = {
    "input": lambda m, x: x.add_(1),
    "view": lambda m, x: x[0].zero_(),
    "out": lambda m, x: torch.sin(x, out=x),
    "parameter": lambda m, x: m.gain.mul_(2),
    "bias": lambda m, x: m.a.bias.data.add_(1),
    "data": set_data,
    "numpy": write_through_numpy,
    "TorchScript": lambda m, x: scripted("x.mul_(2)")(x),
    "statistics": lambda m, x: nn.functional.batch_norm(x, m.gain, torch.ones(32), training=True),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_does_not_reach_an_op_that_was_called_before(writer):
    def forward(m, x):
        before = m.a(x) * m.gain + x
        WRITERS[writer](m, x)
        return before, m.a(x) * m.gain + x

    (plain, fast), x = net_pair(forward, gain=torch.ones(32)), torch.randn(3, 32)
    for _ in range(2):
        assert_close(fast(x.clone()), plain(x.clone()), 1e-3)


def test_an_array_that_shares_an_input_may_change():
    def forward(m, array):
        x = torch.from_numpy(array)
        before = m.a(x)
        array += 1
        return before, m.a(x)

    (plain, fast), array = net_pair(forward), np.ones((3, 32), np.float32)
    assert_close(fast(array.copy()), plain(array.copy()), 1e-3)


def test_a_write_is_seen_by_the_reads_after_it_alone():
    def forward(m, x):
        y = m.norm(x)
        first = m.a(y)
        y[:, :8].mul_(-3)
        x.add_(1)
        return first, m.b(y), y

    plain, fast = pair(
        Net(forward, norm=nn.LayerNorm(32), a=nn.Linear(32, 32), b=nn.Linear(32, 32))
    )
    x, other = torch.randn(3, 32).expand(2, 3, 32).clone()
    assert_close((*fast(x), x), (*plain(other), other), 1e-3)
    assert "breaks" not in eager_notes(fast)


def test_a_write_to_a_tensor_without_other_views_is_fused():
    def forward(m, x):
        y = m.a(x)
        y += x
        return m.b(y.relu_())

    (plain, fast), x = net_pair(forward), torch.randn(3, 32)
    assert_close(fast(x), plain(x), 1e-3)
    assert "breaks" not in eager_notes(fast)
    assert [op for op in ops_run_by(lambda: fast(x)) if "graph_quant" in op] == ["graph_quant::run"]


def layout_and_sharing(tensors):
    storages = [x.untyped_storage() for x in tensors]
    addresses = [storage.data_ptr() for storage in storages]
    sharing = [*map(addresses.index, addresses)]
    return [(x.stride(), x.storage_offset()) for x in tensors], [*map(len, storages)], sharing


def test_outputs_have_the_strides_and_the_sharing_of_the_uncompiled_ones():
    def forward(m, x):
        first, second = m.a(x), m.b(x)
        turned = m.a(first.transpose(0, 1)).transpose(0, 1) * 2
        return (
            x,
            first,
            second,
            first[1:],
            turned,
            first.clone(),
            second * 1,
            second * 1,
            x.view_as(first),
        )

    (plain, fast), x = net_pair(forward), torch.randn(2, 3, 32)
    assert_close(fast(x), plain(x), 1e-3)
    assert layout_and_sharing(fast(x)) == layout_and_sharing(plain(x))
    assert not any(map(vars, fast(x)))


def test_what_a_hook_keeps_is_an_ordinary_tensor():
    x, kept, references = torch.randn(3, 32), [], weakref.WeakValueDictionary()

    def keep(layer, given, result):
        kept.append(result)
        given[0].label = references[len(kept)] = given[0] * 2
        assert not hasattr(result, "label")

    for model in pair():
        for block in model:
            block.up.register_forward_hook(keep)
        model(x)
    assert_close(kept[2:], kept[:2], 1e-3)
    assert {*map(type, kept)} == {torch.Tensor}


def test_what_was_kept_before_an_error_has_its_value():
    def forward(m, x):
        m.kept = m.a(x).relu()
        return m.kept @ x

    (plain, fast), x = net_pair(forward), torch.randn(3, 32)
    for model in (plain, fast):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            model(x)
    assert type(fast.kept) is torch.Tensor
    assert_close(fast.kept, plain.kept, 1e-3)


def test_an_error_comes_where_the_model_can_catch_it():
    def forward(m, x):
        y = m.a(x)
        try:
            return y[torch.tensor([7])]
        except IndexError:
            return m.b(y)

    (plain, fast), x = net_pair(forward), torch.randn(3, 32)
    assert_close(fast(x), plain(x), 1e-3)


def test_random_numbers_are_drawn_in_their_order():
    def forward(m, x):
        y = nn.functional.dropout(m.a(x), 0.5)
        return m.b(y + torch.randn(32)) + torch.randn_like(y)

    x, results = torch.randn(3, 32), []
    for model in net_pair(forward):
        torch.manual_seed(1)
        results.append(model(x))
    assert_close(*results, 1e-3)


def test_a_mode_that_the_model_enters_sees_its_ops():
    class Names(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op)
            return op(*args, **kwargs or {})

    def forward(m, x):
        y = m.a(x)
        with Names():
            return m.b(y.sin())

    (_, fast), seen = net_pair(forward), []
    fast(torch.randn(3, 32))
    assert {torch.ops.aten.sin.default, torch.ops.graph_quant.dynamic_linear.default} <= {*seen}


def test_a_forward_under_inference_mode_is_fused():
    forward = torch.inference_mode()(lambda m, x: m.b(m.a(x).relu()))
    (plain, fast), x = net_pair(forward), torch.randn(3, 32)
    for _ in range(3):
        assert fast(x).is_inference()
    assert_close(fast(x), plain(x), 1e-3)
    assert "graph_quant::run" in ops_run_by(lambda: fast(x))


def test_native_code_that_only_asks_for_the_address_gets_an_error_and_then_the_values():
    def forward(m, x):
        y = m.a(x)
        with torch._C.DisableTorchFunction():
            return through_its_address(y)

    (plain, fast), x = net_pair(forward), torch.randn(3, 32)
    with pytest.raises(gq.GraphQuantError, match="call it again"):
        fast(x)
    assert_close(fast(x), plain(x), 1e-3)


def test_a_long_call_is_run_in_parts(monkeypatch):
    def forward(m, x):
        for _ in range(30):
            temporary = torch.ones(3, 32)
            references.append(weakref.ref(temporary.untyped_storage()))
            x = m.a(x) + temporary
        most_alive.append(sum(reference() is not None for reference in references))
        return x

    x, most_alive = torch.randn(3, 32), []
    for owner, limit in ((inputs, "_MOST_BYTES"), (recording, "_MOST_CALLS")):
        (plain, fast), references = net_pair(forward), []
        with monkeypatch.context() as patches:
            patches.setattr(owner, limit, 10)
            assert_close(fast(x), plain(x), 0.02)
    assert max(most_alive) < 10


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32)), (3, 32)),
        (lambda: nn.Sequential(nn.Conv2d(32, 32, 3), nn.Conv2d(32, 32, 1)), (1, 32, 5, 5)),
        (lambda: nn.LSTM(32, 32), (3, 1, 32)),
    ],
)
def test_a_dropped_model_frees_its_weights(make, shape):
    fast = gq.compile(gq.quantize_dynamic(make(), gq.Config()))
    for _ in range(5):
        output = fast(torch.randn(shape))
    storages = [weakref.ref(x.untyped_storage()) for x in fast.buffers()]
    del fast
    gc.collect()
    assert storages
    assert output is not None
    assert not any(reference() is not None for reference in storages)
