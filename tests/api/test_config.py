import pytest
import torch
from torch import nn

import graph_quant as gq
from helpers import assert_close, code_tensors, mlp, reloaded


def language_model():
    return nn.Sequential(nn.Embedding(40, 64), mlp(64, 96, 64), nn.Linear(64, 40))


def outcomes(q):
    return {layer.name: layer.outcome.split()[0] for layer in gq.summary(q).layers}


@pytest.fixture(params=["graph", "dynamic"])
def with_config(request):
    def through(model, **settings):
        if request.param == "graph":
            return gq.quantize(model, (torch.randint(40, (2, 3)),), config=gq.Config(**settings))
        return gq.quantize_dynamic(model, gq.Config(**settings))

    return through


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "int8 int8 int8 int8"),
        ({"embeddings": False}, "float: int8 int8 int8"),
        ({"skip": ["1"]}, "int8 float: float: int8"),
        ({"skip": "*.2"}, "int8 int8 float: int8"),
        ({"weights": "uint8"}, "int8 uint8 uint8 uint8"),
        ({"weights": "uint4"}, "int8 uint4 uint4 int8"),
        ({"weights": "int4", "overrides": {"2": {"weights": "int4"}}}, "int8 int4 int4 int4"),
        (
            {"overrides": {"1.*": {"weights": "uint4"}, "1.0": {"weights": "uint8"}}},
            "int8 uint8 uint4 int8",
        ),
        ({"group_size": 32, "weight_group_size": 64}, "int8 int8 int8 int8"),
        (
            {"weights": "uint8", "weight_group_size": 16, "activations": "token"},
            "int8 uint8 uint8 uint8",
        ),
    ],
)
def test_settings_reach_their_layers(with_config, settings, expected):
    model, ids = language_model(), torch.randint(40, (4, 5))
    q = with_config(model, **settings)
    assert outcomes(q) == dict(zip(["0", "1.0", "1.2", "2"], expected.split(), strict=True))
    assert len(code_tensors(q)) == 4 - expected.count("float")
    for form in (q, reloaded(q), reloaded(q, portable=True)):
        assert_close(form(ids), model(ids), 0.15 if "4" in expected else 0.03)


def test_four_bit_weights_are_two_to_a_byte():
    q = gq.quantize(nn.Linear(256, 64), (torch.randn(2, 256),), config=gq.Config(weights="uint4"))
    for form in (q, reloaded(q, portable=True)):
        assert max(x.nbytes for x in form.state_dict().values()) == 256 * 64 // 2


def test_skipping_a_head_keeps_its_tied_table_in_float(with_config):
    model = language_model()
    model[2].weight = model[0].weight
    q = with_config(model, skip=["2"])
    assert outcomes(q)["0"] == outcomes(q)["2"] == "float:"


def test_a_glob_that_matches_nothing_is_reported(with_config, caplog):
    with_config(language_model(), skip=["haed"])
    assert "'haed' matches no layer" in caplog.text


def test_json_round_trip():
    config = gq.Config("uint4", "token", ["a.*"], False, overrides={"b": {"group_size": 32}})
    assert gq.Config.from_json(config.to_json()) == config


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "must map"),
        ('{"wieghts": "int8"}', "no setting 'wieghts'"),
        ('{"weights": "int3"}', "int3"),
        ('{"fuse": "no"}', "fuse"),
        ('{"group_size": 100}', "group_size"),
        ('{"skip": [1]}', "globs"),
        ('{"overrides": {"a": {"fuse": true}}}', "no setting 'fuse'"),
    ],
)
def test_bad_settings(text, cause):
    with pytest.raises(gq.GraphQuantError, match=cause):
        gq.Config.from_json(text)


def test_overrides_that_hold_themselves_are_refused():
    overrides = {}
    overrides.update(a=overrides, b=overrides)
    with pytest.raises(gq.GraphQuantError, match="the config"):
        gq.Config(overrides=overrides)
