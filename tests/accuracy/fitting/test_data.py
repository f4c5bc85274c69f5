import copy
import threading

import pytest
import torch
from tiny_models import tiny
from torch import nn

import graph_quant as gq
from helpers import Net, assert_same_bits, count, mlp, ops, relative_error, reloaded

MIXING = torch.randn(24, 128, generator=torch.Generator().manual_seed(1)) / 5


def skewed(rows):
    """Channels of very unequal size that move together, as real activations do."""
    return (torch.randn(rows, 24) @ MIXING + 0.1 * torch.randn(rows, 128)) * torch.logspace(
        -1, 1, 128
    )


def error(q, model, x):
    return relative_error(q(x), model(x))


@pytest.fixture(params=["graph", "dynamic"])
def convert(request):
    def through(model, example, data=None, **settings):
        if request.param == "graph":
            return gq.quantize(model, example, config=gq.Config(**settings), data=data)
        return gq.quantize_dynamic(model, gq.Config(**settings), data=data)

    return through


def test_smoothing_wins_where_weights_make_up_for_their_inputs(convert):
    model, x = mlp(128, 128, 32), skewed(64)
    model[0].weight.data /= torch.logspace(-1, 1, 128)
    # Without an override, such a first layer would stay in float.
    fitted = convert(model, x, [skewed(32)], overrides={"0": {}})
    plain = convert(model, x, probe=False, overrides={"0": {}})
    assert error(fitted, model, x) < 0.5 * error(plain, model, x)


@pytest.mark.parametrize("weights", ["int8", "uint4"])
@pytest.mark.parametrize(("rows", "count"), [(1, 16), (1, 200), (2, 8), (8, 4)])
@pytest.mark.parametrize("is_a_whole_row", [False, True])
def test_an_outlier_leaves_it_no_worse_than_without_data(weights, rows, count, is_a_whole_row):
    model, x = mlp(128, 128, 32), torch.randn(256, 128)
    data = [torch.randn(rows, 128) for _ in range(count)]
    data[2][0, slice(None) if is_a_whole_row else 5] = 1e6
    fitted, plain = (gq.quantize_dynamic(model, gq.Config(weights), data=x) for x in (data, None))
    assert error(fitted, model, x) < 1.15 * error(plain, model, x)


def test_compensation_beats_smoothing_alone(convert):
    model, x = mlp(128, 128, 32), skewed(64)
    few, many = (
        convert(model, x, [skewed(25) for _ in range(n)], weights="uint4") for n in (4, 40)
    )
    assert error(many, model, x) < 0.6 * error(few, model, x)
    assert "no error compensation" in str(gq.summary(few))
    assert not gq.summary(many).notes


@pytest.mark.slow
@pytest.mark.parametrize(("name", "weights"), [("llama", "uint4"), ("gpt2", "int8")])
def test_both_entry_points_store_the_same_weights_and_keep_their_fusions(name, weights):
    model, inputs = tiny(name)
    data, config, threads = (
        [inputs(4, 24) for _ in range(3)],
        gq.Config(weights, int8_share=0),
        threading.active_count(),
    )
    before = copy.deepcopy(model.state_dict())
    graph = gq.quantize(model, (), data[0], config=config, data=data)
    dynamic = gq.quantize_dynamic(model, config, data=iter(data)).state_dict()
    codes = {
        key: x for key, x in graph.state_dict().items() if key.endswith((".codes", ".rotation"))
    }
    assert_same_bits(codes, {key: dynamic[key] for key in codes})
    assert not gq.summary(graph).notes
    assert sum(count(graph, op) for op in (ops.linear, ops.dynamic_linear)) == 9
    assert_same_bits(reloaded(graph)(**data[1])["logits"], graph(**data[1]).logits)
    assert_same_bits(model.state_dict(), before)
    # tqdm keeps one.
    assert threading.active_count() <= threads + 1


def test_padding_has_no_say():
    model, inputs = tiny("bert")
    batch = inputs(8, 40)
    other = batch | {"input_ids": batch["input_ids"].where(batch["attention_mask"] > 0, 5)}
    states = (
        gq.quantize_dynamic(model, gq.Config("uint4"), data=[x]).state_dict()
        for x in (batch, other)
    )
    assert_same_bits(*states)


def test_stock_attention_is_reached(convert):
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    x = torch.randn(2, 9, 32)
    assert not gq.summary(convert(model, x, [x])).notes


@pytest.mark.parametrize(
    ("data", "reason"),
    [(torch.randn(2, 32), "only 2 row"), (torch.zeros(64, 32), "the same input")],
)
def test_poor_data_falls_back_and_says_so(convert, caplog, data, reason):
    model = mlp()
    q = convert(model, data, [data])
    assert_same_bits(q.state_dict(), convert(model, data).state_dict())
    assert reason in caplog.text
    assert reason in str(gq.summary(q))


def test_a_layer_that_the_data_never_reaches_is_named():
    model = Net(
        lambda m, x: (m.a if x.sum() > 0 else m.b)(x), a=nn.Linear(32, 8), b=nn.Linear(32, 8)
    )
    (note,) = gq.summary(
        gq.quantize_dynamic(model, gq.Config("uint4"), data=[torch.rand(200, 32)])
    ).notes
    assert note.startswith("b: only the probe counts")


def test_without_data_the_example_decides_nothing():
    model = mlp(128)
    assert_same_bits(
        *(gq.quantize(model, x).state_dict() for x in (skewed(50), torch.zeros(1, 128)))
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "no batches"),
        (torch.ones(4, 32), "iterable of batches"),
        ([torch.ones(4, 32), torch.ones(4, 3)], "fails on batch 1"),
        ([torch.full((4, 32), torch.inf)], "batch 0 .* NaN or an infinity"),
    ],
)
def test_bad_data_is_refused_and_changes_nothing(data, message):
    model = mlp()
    with pytest.raises(gq.GraphQuantError, match=message):
        gq.quantize_dynamic(model, inplace=True, data=data)
    assert type(model[0]) is nn.Linear
