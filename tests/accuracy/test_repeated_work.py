"""`tune` computes each result once."""

import torch
from torch import nn

import graph_quant as gq
from graph_quant.accuracy import subjects
from graph_quant.accuracy.fitting import fit, measuring
from graph_quant.capture import runnable_copy
from graph_quant.capture.call import Arguments
from graph_quant.quantized_graph.module import finished
from helpers import assert_same_bits, calls_of, mlp


def test_tune_probes_once_and_tries_each_config_once():
    model = nn.Sequential(mlp(32, 64, 32), mlp(32, 64, 32))
    with (
        calls_of(subjects, "capture_call") as capturing,
        calls_of(measuring, "_probe_part") as probing,
        calls_of(fit.Fitter, "fit") as fitting,
        calls_of(subjects.GraphSubject, "quantized") as quantizing,
    ):
        gq.tune(model, [torch.randn(64, 32)], min_sqnr_db=30, config=gq.Config("int4"))
    configs = [call.args[1].to_json() for call in quantizing.call_args_list]
    assert fitting.call_count == len(configs) == len(set(configs)) > 2
    assert (capturing.call_count, probing.call_count) == (1, 1)


def test_a_config_gets_the_same_weights_whatever_was_tried_before():
    model, x = nn.Sequential(mlp(32, 64, 32), mlp(32, 64, 32)).eval(), torch.randn(8, 32)
    model[0][0].weight.data[3] *= 100
    subject = subjects.EagerSubject(runnable_copy(model, (x,), {}))
    graph_subject = subjects.GraphSubject(model, Arguments((x,), {}), gq.Config())
    for config in (gq.Config("int4"), gq.Config(), gq.Config(skip=["0.0"]), gq.Config("uint8")):
        assert_same_bits(subject.quantized(config)[0](x), gq.quantize_dynamic(model, config)(x))
        graph = finished(graph_subject.quantized(config)[0])
        assert_same_bits(graph.state_dict(), gq.quantize(model, x, config=config).state_dict())
