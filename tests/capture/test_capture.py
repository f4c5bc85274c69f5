import collections
import dataclasses
import random

import pytest
import torch
from torch import fx, nn

import graph_quant as gq
from helpers import REFUSALS, Net, assert_all_int8, assert_close, assert_same_bits, mlp, reloaded


def forms(q):
    return q, reloaded(q)


def test_a_graph_module_or_an_exported_program_is_taken_and_left_unchanged():
    model, x = mlp(), torch.randn(5, 32)
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("n", max=9)},))
    traced, text = fx.symbolic_trace(model), str(program)
    for q in (gq.quantize(traced, (x,)), gq.quantize(program.module(), (x,)), gq.quantize(program)):
        assert [layer.name for layer in gq.summary(q).quantized] == ["0", "2"]
        assert_close(q(x[:1]), model(x[:1]))
    with pytest.raises(gq.GraphQuantError, match="<= 9"):
        q(torch.randn(10, 32))
    assert str(program) == text
    assert_same_bits(traced(x), model(x))


def test_one_tensor_given_twice_is_two_inputs():
    model, (x, y) = Net(lambda m, a, b: m.fc(a) - b, fc=nn.Linear(8, 8)), torch.randn(2, 3, 8)
    assert_close(gq.quantize(model, (x, x))(x, y), model(x, y))


def test_a_dropped_contiguous_does_not_break_a_view():
    model = Net(lambda m, x: m.fc(x.contiguous().view(-1, 8)), fc=nn.Linear(8, 8))
    x = torch.randn(4, 3, 8).transpose(0, 1)
    assert_close(reloaded(gq.quantize(model, (x.contiguous(),)))(x), model(x))


def test_a_ruled_out_shape_is_named():
    model = Net(
        lambda m, x: m.fc(x + m.place[: x.shape[1]]), fc=nn.Linear(8, 8), place=torch.randn(6, 8)
    )
    for form in forms(gq.quantize(model, (torch.randn(1, 3, 8),))):
        x = torch.randn(4, 6, 8)
        assert_close(form(x), model(x))
        with pytest.raises(REFUSALS, match=r"shape\[1\] <= 6"):
            form(torch.randn(1, 7, 8))


def test_squeeze_at_size_one_is_right_or_refused():
    model = Net(lambda m, x: m.fc(x).squeeze().softmax(0), fc=nn.Linear(8, 8))
    for form in forms(gq.quantize(model, (torch.randn(3, 8),))):
        assert_close(form(x := torch.randn(1, 8)), model(x))


def test_a_size_that_is_divided_by_may_be_zero():
    model = Net(lambda m, x, y: m.fc(x) + y.view(x.shape[0], -1).sum(1, True), fc=nn.Linear(8, 8))
    saved = reloaded(gq.quantize(model, (torch.randn(3, 8), torch.randn(12))))
    with pytest.raises((*REFUSALS, RuntimeError)):
        saved(torch.randn(0, 8), torch.randn(4))


def test_cond_keeps_both_sides_and_quantizes_them():
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda x: m.a(x), lambda x: m.b(x).tanh(), (x,))

    model = Net(forward, a=nn.Linear(16, 16), b=nn.Linear(16, 16))
    q = gq.quantize(model, (torch.rand(2, 16),))
    assert len(gq.summary(q).quantized) == 2
    for form in (*forms(q), reloaded(q, portable=True)):
        x = torch.rand(5, 16)
        assert_close(form(x), model.a(x))
        assert_close(form(-x), model.b(-x).tanh())


def test_grad_mode_and_autocast_blocks_are_inlined():
    def forward(m, x):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            y = m.a(x)
        with torch.autocast("cpu", torch.bfloat16):
            return m.b(y)

    model, x = Net(forward, a=nn.Linear(16, 16), b=nn.Linear(16, 16)), torch.randn(4, 16)
    q = gq.quantize(model, (x,))
    assert_all_int8(q)
    assert_close(reloaded(q)(x), model(x))


def test_state_in_a_buffer_goes_on_from_the_sources():
    model = Net(lambda m, x: m.fc(x) * m.calls.add_(1), fc=nn.Linear(8, 8))
    model.register_buffer("calls", torch.zeros(()))
    x = torch.randn(3, 8)
    saved = reloaded(gq.quantize(model, (x,)))
    assert model.calls == 0
    for _ in range(3):
        assert_close(saved(x), model(x))


def test_a_write_to_an_input_reaches_the_caller():
    model, x = Net(lambda m, x: m.fc(x.mul_(2)), fc=nn.Linear(8, 8)), torch.ones(3, 8)
    q = gq.quantize(model, (x,))
    assert (x == 1).all()
    q(x)
    assert (x == 2).all()


def test_values_that_size_a_result():
    def forward(m, x):
        y = m.fc(x)
        return y[x[:, 0] > 0], y * x.max().item(), x.shape[0]

    model, x = Net(forward, fc=nn.Linear(8, 8)), torch.randn(9, 8)
    for form in forms(gq.quantize(model, (x[:4],))):
        assert_close(form(x), model(x))
        assert form(x)[2] == 9


Pair = collections.namedtuple("Pair", ["y", "total"])


@dataclasses.dataclass
class Result:
    y: torch.Tensor
    note: str


def test_output_classes():
    x = torch.randn(3, 8)
    q = gq.quantize(Net(lambda m, x: Pair(m.fc(x), x.sum()), fc=nn.Linear(8, 8)), (x,))
    assert isinstance(q(x), Pair)
    assert_same_bits(reloaded(q)(x).y, q(x).y)
    q = gq.quantize(Net(lambda m, x: Result(m.fc(x), "hi"), fc=nn.Linear(8, 8)), (x,))
    assert isinstance(q(x), Result)
    assert reloaded(q)(x)["note"] == "hi"


def test_nested_inputs_are_checked():
    def forward(m, items, options):
        return m.fc(items[0] + items[1][0]) * options["gain"] + options["shift"]

    model, x = Net(forward, fc=nn.Linear(8, 8)), torch.randn(3, 8)
    for form in forms(gq.quantize(model, ((x, [x]), {"gain": 2.0, "shift": x}))):
        good = ((x + 1, [x]), {"gain": 2.0, "shift": x * 2})
        assert_close(form(*good), model(*good))
        with pytest.raises(REFUSALS, match="gain"):
            form(good[0], {"gain": 3.0, "shift": x})
        with pytest.raises(REFUSALS, match="exactly the items"):
            form((x, [x, x]), good[1])


@pytest.mark.parametrize(
    ("model", "args", "cause"),
    [
        (mlp(), (), "do not fit"),
        (mlp(), (torch.ones(2, 5),), "model itself fails"),
        (mlp(), (object(),), "takes only tensors"),
        (mlp(), 3, "tuple of arguments"),
        (mlp(), (torch.ones(2, 32, device="meta"),), "device"),
        ("model", (torch.ones(2),), "torch.nn.Module"),
        (Net(lambda m, x: x * random.random()), (torch.ones(2),), "quantize_dynamic"),
        (Net(lambda m, x: object()), (torch.ones(2),), "returns a object"),
        (Net(lambda m, x: torch.from_numpy(x.numpy())), (torch.ones(2),), "test_capture.py, line"),
    ],
)
def test_refusals(model, args, cause):
    with pytest.raises(gq.GraphQuantError, match=cause):
        gq.quantize(model, args)


def test_an_op_that_cannot_be_lowered_is_named():
    model = Net(lambda m, x: m.fc(x).view(torch.int32), fc=nn.Linear(8, 8))
    with pytest.raises(gq.GraphQuantError, match=r"aten\.view\.dtype"):
        gq.to_torchscript(gq.quantize(model, (torch.randn(2, 8),)))


def unscriptable(x):
    return eval("x")


def test_a_function_that_cannot_be_lowered_is_named():
    graph = fx.Graph()
    graph.output(graph.call_function(unscriptable, (graph.placeholder("x"),)))
    with pytest.raises(gq.GraphQuantError, match="unscriptable"):
        gq.to_torchscript(fx.GraphModule(nn.Module(), graph))


OPS = [
    lambda x: x.masked_fill(x > 1, -torch.inf).softmax(-1),
    lambda x: x[:, torch.tensor([1, 0]), None][..., ::2],
    lambda x: torch.where(x > 0, x, 0.5).clamp(max=1) // 0.3,
    lambda x: torch.cat([x.new_zeros(x.shape[0] ** 2, 8), 1 - x]).std(0),
    lambda x: nn.functional.interpolate(x[None], scale_factor=2.0),
    lambda x: nn.functional.max_pool1d(nn.functional.pad(x, (1, 2), value=3), 2),
    lambda x: x.topk(2).values / x.shape[0] ** 0.5,
    lambda x: x.index_put((x > 0,), torch.tensor(1.0)).sum(dtype=torch.float64),
    lambda x: torch.view_as_real(torch.view_as_complex(x.view(-1, 4, 2)) * 1j),
    lambda x: x[: max(x.shape[0] // 2, 1)].repeat(2, 1).roll(1, 0).triu(-1),
    lambda x: torch.full((x.shape[0],), 2) * torch.arange(x.shape[0]) / 3 + x.T,
    lambda x: (~(x > 0) & (x < -1) | (x == 0)).to(torch.int16).cumsum(1),
]


@pytest.mark.parametrize("function", OPS)
def test_lowered_ops_do_what_they_did(function):
    model, x = Net(lambda m, x: function(x)), torch.randn(5, 8)
    assert_same_bits(reloaded(gq.quantize(model, (torch.randn(4, 8),)))(x), model(x))
