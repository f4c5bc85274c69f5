"""What torch.ao has saved opens, and its FX mode's arguments work."""

import copy
import io
import logging

import pytest
import torch
from torch import nn

import graph_quant as gq
from helpers import relative_error

ao = pytest.importorskip("torch.ao.quantization")
ao_fx = pytest.importorskip("torch.ao.quantization.quantize_fx")
pytestmark = pytest.mark.filterwarnings("ignore")
DYNAMIC, TABLES = ao.default_dynamic_qconfig, ao.float_qparams_weight_only_qconfig
IDS = torch.arange(24).view(4, 6)
PLAIN = gq.Config(probe=False)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(30, 40), nn.Conv1d(40, 40, 1)
        self.lstm = nn.LSTM(40, 20, 2, batch_first=True, bidirectional=True)
        self.gru, self.cell = nn.GRU(40, 40, 2, batch_first=True), nn.GRUCell(40, 40)
        self.head = nn.Sequential(nn.Linear(40, 150), nn.ReLU(), nn.Linear(150, 33, bias=False))

    def forward(self, ids):
        x = self.gru(self.lstm(self.mix(self.table(ids).mT).mT)[0])[0]
        return self.head(self.cell(x[:, 0], x[:, -1]))


def trained():
    model = Model().eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.2)
    return model


def theirs(model, qconfig=DYNAMIC):
    kinds = dict.fromkeys((nn.Linear, nn.LSTM, nn.GRU, nn.GRUCell), qconfig)
    return ao.quantize_dynamic(model, kinds | {nn.Embedding: TABLES})


def saved_state(model):
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assert_has_their_values(ours, their_model):
    state = ours.state_dict()
    layers = gq.quantize_dynamic(Model(), PLAIN)
    layers.load_state_dict(state)
    expected = {f"head.{i}.weight": their_model.head[i].weight() for i in (0, 2)}
    for name in ("lstm", "gru", "cell"):
        expected |= {f"{name}.{k}": x for k, x in getattr(their_model, name).get_weight().items()}
    for name, weight in expected.items():
        owner, _, attribute = name.rpartition(".")
        found = layers.get_submodule(owner).matrices()[attribute].dense()
        torch.testing.assert_close(found, weight.dequantize(), rtol=1e-6, atol=0)
    assert state["table.weight"].equal(their_model.table.weight().dequantize())
    assert relative_error(ours(IDS), their_model(IDS)) < 0.06


QCONFIGS = [DYNAMIC, ao.per_channel_dynamic_qconfig, ao.float16_dynamic_qconfig]


@pytest.mark.parametrize("qconfig", QCONFIGS)
def test_its_state_loads_into_layers_with_the_same_values(qconfig):
    their_model = theirs(trained(), qconfig)
    state = saved_state(their_model)
    ours, keys = gq.quantize_dynamic(Model(), PLAIN), [*state]
    ours.load_state_dict(state)
    assert_has_their_values(ours, their_model)
    assert [*state] == keys


def test_its_state_loads_into_a_graph():
    their_model, ours = theirs(trained()), gq.quantize(Model(), (IDS,), config=PLAIN)
    ours.load_state_dict(saved_state(their_model))
    assert_has_their_values(ours, their_model)


@pytest.mark.parametrize("inplace", [False, True])
def test_its_module_keeps_its_codes(inplace):
    their_model = theirs(trained())
    given = copy.deepcopy(their_model)
    ours = gq.quantize_dynamic(given, inplace=inplace)
    assert_has_their_values(ours, their_model)
    assert (ours is given) == inplace == ("torch.ao" not in type(given.head[0]).__module__)
    assert "uint8" in str(gq.summary(ours))


def test_a_refusal_leaves_its_module_as_it_was():
    their_model = theirs(trained())
    expected = their_model(IDS)
    with pytest.raises(gq.GraphQuantError, match="no such module"):
        gq.quantize_dynamic(their_model, {"missing"}, inplace=True)
    assert their_model(IDS).equal(expected)


def test_static_layers_are_refused():
    layer = torch.ao.nn.quantized.Linear(8, 8)
    layer.scale = 0.1
    with pytest.raises(gq.GraphQuantError, match="not one of its dynamic"):
        gq.quantize_dynamic(nn.Sequential(layer))
    with pytest.raises(gq.GraphQuantError, match="statically"):
        gq.quantize_dynamic(nn.Sequential(nn.Linear(8, 8)), PLAIN).load_state_dict(
            nn.Sequential(layer).state_dict()
        )


def mapping():
    return ao.QConfigMapping()


MAPPINGS = {
    "global": mapping().set_global(DYNAMIC),
    "type": mapping().set_object_type(nn.LSTM, DYNAMIC).set_object_type(nn.Embedding, TABLES),
    "parent": mapping().set_global(DYNAMIC).set_module_name("head", None),
    "regex": mapping().set_module_name_regex(r"head\..*", DYNAMIC).set_module_name("head.0", None),
    "dict": {"": DYNAMIC, "object_type": [(nn.GRU, None)]},
}


@pytest.mark.parametrize("name", MAPPINGS)
def test_fx_mode_quantizes_the_layers_that_torch_ao_does(name, caplog):
    model = trained()
    their_graph = ao_fx.convert_fx(ao_fx.prepare_fx(copy.deepcopy(model), MAPPINGS[name], (IDS,)))
    layers = dict(model.named_modules())
    expected = {
        k
        for k, x in their_graph.named_modules()
        if k in layers and ".quantized." in type(x).__module__
    }
    with caplog.at_level(logging.WARNING, "graph_quant"):
        prepared = gq.prepare_fx(model, MAPPINGS[name], (IDS,))
        graph = gq.convert_fx(prepared)
    assert {x.name.partition(".weight")[0] for x in gq.summary(graph).quantized} == expected
    assert "matches no layer" not in caplog.text
    for module in (prepared, graph, gq.to_torchscript(graph), gq.convert_fx(prepared)):
        assert relative_error(module(IDS[:3, :5]), model(IDS[:3, :5])) < 0.05


REFUSED = {
    "static QConfig": (mapping().set_global(ao.default_qconfig), {}),
    "float16": (mapping().set_global(ao.float16_dynamic_qconfig), {}),
    "'hed'": (mapping().set_module_name("hed", None), {}),
    "module_name_object_type_order": (
        mapping().set_module_name_object_type_order("", nn.Linear, 0, None),
        {},
    ),
    "prepare_custom_config": (
        MAPPINGS["global"],
        {"prepare_custom_config": {"preserved_attributes": ["x"]}},
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_fx_mode_refuses_by_name(name):
    qconfigs, settings = REFUSED[name]
    with pytest.raises(gq.GraphQuantError, match=name):
        gq.prepare_fx(Model(), qconfigs, (IDS,), **settings)


def test_convert_fx_needs_a_prepared_graph():
    with pytest.raises(gq.GraphQuantError, match="prepare_fx"):
        gq.convert_fx(torch.fx.symbolic_trace(nn.ReLU()))


def test_a_table_whose_scales_may_have_been_freed_is_refused():
    state = theirs(trained()).state_dict()
    with pytest.raises(gq.GraphQuantError, match="may have freed"):
        gq.quantize_dynamic(Model(), PLAIN).load_state_dict(state)


def test_its_module_is_copied_like_any_other_model():
    their_model = theirs(trained())
    nn.utils.weight_norm(their_model.mix)
    seen = []
    their_model.register_forward_hook(lambda module, *_: seen.append(module is their_model))
    gq.quantize_dynamic(their_model)(IDS)
    assert seen[-1]
    assert "torch.ao" in type(their_model.head[0]).__module__
