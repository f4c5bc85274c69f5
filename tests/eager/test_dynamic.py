"""`quantize_dynamic` as a replacement for torch.ao's."""

import copy
import warnings
import weakref

import pytest
import torch
from torch import nn

import graph_quant as gq
from graph_quant.quant import weight as stored_weight
from helpers import assert_close, assert_same_bits, mlp, reloaded


class Recognizer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(20, 16), nn.Conv1d(4, 4, 3, padding=1)
        self.rnn, self.head = nn.GRU(16, 32), mlp()

    def forward(self, ids):
        return self.head(self.encode(ids))

    @torch.jit.export
    def encode(self, ids):
        return self.rnn(self.conv(self.table(ids)))[0]


IDS = torch.arange(12).view(3, 4)


def quantized_names(q):
    return {layer.name for layer in gq.summary(q).quantized}


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (None, {"rnn", "head.0", "head.2"}),
        ({nn.Linear}, {"head.0", "head.2"}),
        ({nn.GRU, nn.Embedding, nn.Conv1d}, {"rnn", "table"}),
        ({"head"}, {"head.0", "head.2"}),
        ({nn.Sequential, "rnn"}, {"rnn", "head.0", "head.2"}),
        ({nn.Linear: gq.Config(), "head.2": None}, {"head.0"}),
        (set(), set()),
    ],
)
def test_the_spec_picks_the_layers(spec, expected):
    model = Recognizer()
    q = gq.quantize_dynamic(model, spec, torch.int8)
    assert type(q) is Recognizer
    assert quantized_names(q) == expected
    assert "conv" in {layer.name for layer in gq.summary(q).left_in_float}
    assert_close(q(IDS), model(IDS))


def test_torch_aos_own_qconfigs():
    ao = pytest.importorskip("torch.ao.quantization")
    spec = {
        "head.0": ao.per_channel_dynamic_qconfig,
        "head.2": ao.float16_dynamic_qconfig,
        nn.GRU: ao.default_dynamic_qconfig,
        nn.Embedding: ao.float_qparams_weight_only_qconfig,
    }
    schemes = [
        layer.scheme.split()[0]
        for layer in gq.summary(gq.quantize_dynamic(Recognizer(), spec)).quantized
    ]
    assert schemes == ["int8", "int8", "int8", "float16"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with pytest.raises(gq.GraphQuantError, match="static"):
            gq.quantize_dynamic(Recognizer(), {nn.Linear: ao.default_qconfig})


def test_float16_stores_half_weights():
    model = Recognizer()
    q = gq.quantize_dynamic(model, dtype=torch.float16)
    assert sum(x.dtype == torch.float16 for x in q.state_dict().values()) == 4
    assert_close(reloaded(q)(IDS), model(IDS), 1e-3)
    model.head[0].weight.data[0, 0] = 1e5
    with pytest.raises(gq.GraphQuantError, match=r"head\.0\.weight is too large"):
        gq.quantize_dynamic(model, dtype=torch.float16)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": torch.int32}, "torch.int32"),
        ({"mapping": {nn.Linear: nn.Identity}}, "mapping"),
        ({"qconfig_spec": {nn.GELU}}, "GELU"),
        ({"qconfig_spec": {"haed"}}, "haed"),
        ({"qconfig_spec": nn.Linear}, "set or dict"),
        ({"qconfig_spec": {nn.Linear: "int8"}}, "QConfig"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(options, cause):
    with pytest.raises(gq.GraphQuantError, match=cause):
        gq.quantize_dynamic(Recognizer(), **options)


def test_exported_methods_survive_saving():
    model = Recognizer()
    for portable in (False, True):
        saved = reloaded(gq.quantize_dynamic(model), portable=portable)
        assert_close(saved.encode(IDS), model.encode(IDS))


def test_in_place_changes_nothing_when_it_refuses():
    model = Recognizer()
    model.head[2].weight.data[0, 0] = torch.inf
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(gq.GraphQuantError, match=r"head\.2"):
        gq.quantize_dynamic(model, inplace=True)
    assert list(model.state_dict()) == list(before)
    assert model.training


def test_in_place_and_again():
    model = Recognizer()
    expected = gq.quantize_dynamic(model)(IDS)
    assert gq.quantize_dynamic(model, {nn.Linear}, inplace=True) is model
    gq.quantize_dynamic(model, inplace=True)
    assert quantized_names(model) == {"rnn", "head.0", "head.2"}
    assert_same_bits(model(IDS), expected)


def test_in_place_frees_each_float_weight_before_the_next_layer(monkeypatch):
    model, alive = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))), []
    weights = [weakref.ref(layer.weight) for layer in model]
    quantize_weight = stored_weight.quantize_weight

    def counting(*arguments):
        alive.append(sum(weight() is not None for weight in weights))
        return quantize_weight(*arguments)

    monkeypatch.setattr(stored_weight, "quantize_weight", counting)
    gq.quantize_dynamic(model, inplace=True)
    assert alive == [4, 3, 2, 1]


def test_a_cast_afterwards_keeps_the_scales():
    model, x = mlp(), torch.randn(4, 32).bfloat16()
    q = gq.quantize_dynamic(model).bfloat16()
    assert q[0].weight.dtype == torch.bfloat16
    assert_close(q(x), model.bfloat16()(x))


def test_the_weight_can_be_read_and_not_written():
    model = mlp()
    layer = gq.quantize_dynamic(model)[0]
    assert_close(layer.weight + 0, model[0].weight)
    assert_close(torch.tensor(layer.weight.T.tolist()), model[0].weight.T)
    for write in (
        lambda: layer.weight.data.zero_(),
        lambda: layer.weight.__setitem__(0, 1),
        lambda: setattr(layer.weight, "data", model[0].weight),
        lambda: setattr(layer, "weight", model[0].weight),
    ):
        with pytest.raises(gq.GraphQuantError, match="cannot be changed"):
            write()


def test_a_model_that_does_not_script_is_pointed_to_quantize():
    model = mlp()
    model.append(Unscriptable())
    with pytest.raises(gq.GraphQuantError, match=r"graph_quant\.quantize"):
        gq.to_torchscript(gq.quantize_dynamic(model))


class Unscriptable(nn.Module):
    def forward(self, *inputs):
        return inputs[0]
