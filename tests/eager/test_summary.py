"""`gq.summary` tells of the model as it is now."""

import dataclasses

import torch
from tiny_models import tiny
from torch import nn

import graph_quant as gq
import graph_quant.hf
from graph_quant.files.save_load import examine
from helpers import assert_same_bits, mlp, reloaded


def schemes(record):
    return {layer.name: layer.scheme for layer in record.layers}


def test_a_head_that_resizing_has_replaced_is_listed_as_float(tmp_path):
    model, inputs = tiny("llama")
    q, batch = gq.quantize_dynamic(model), inputs(1, 5)
    assert schemes(gq.summary(q))["lm_head"]
    q.resize_token_embeddings(130, mean_resizing=False)
    q.save_pretrained(tmp_path)
    loaded = type(q).from_pretrained(tmp_path)
    for record in (gq.summary(q), gq.summary(loaded), examine(tmp_path).summary):
        (head,) = (layer for layer in record.left_in_float if layer.name == "lm_head")
        assert (head.parameters, "replaced" in head.reason) == (130 * 64, True)
    assert_same_bits(loaded(**batch), q(**batch))


def test_layers_that_were_removed_or_added():
    q = gq.quantize_dynamic(mlp())
    first = dataclasses.asdict(gq.summary(q).layers[0])
    del q[2]
    q.add_module("new", nn.Linear(64, 4))
    for record in (gq.summary(q), gq.summary(reloaded(q)), gq.summary(reloaded(q, portable=True))):
        assert schemes(record) == {"0": first["scheme"], "new": None}
    assert q(torch.randn(2, 32)).shape == (2, 4)


def test_a_position_table_with_a_leading_one_is_listed():
    model = tiny("vit")[0]
    listed = {x.name: x.parameters for x in gq.summary(gq.quantize_dynamic(model)).left_in_float}
    assert listed["embeddings"] == model.embeddings.position_embeddings.numel()
