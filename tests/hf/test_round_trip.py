"""Whatever saves also loads, with the same bits and dtypes."""

import dataclasses

import pytest
import torch
import transformers
from tiny_models import tiny
from zoo import ZOO

import graph_quant as gq
from graph_quant.hf import QuantizationConfig
from helpers import assert_close, assert_same_bits

ARCHITECTURES = ZOO | {
    name: dataclasses.replace(ZOO["wav2vec2"], model_class=kind)
    for name, kind in {"hubert": "HubertForCTC", "wavlm": "WavLMForCTC"}.items()
}
QUICK = ("wav2vec2", "hubert", "wavlm", "marian", "t5", "qwen3_moe")
NAMES = [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in ARCHITECTURES]


@torch.no_grad()
def outputs(architecture, model):
    inputs = architecture.inputs(2, 12)
    inputs = {k: x.to(model.dtype) if x.is_floating_point() else x for k, x in inputs.items()}
    if model.config.is_encoder_decoder and architecture.generates:
        inputs["decoder_input_ids"] = torch.tensor([[1, 9, 10]] * 2)
    torch.manual_seed(0)
    results = model(**inputs)
    return [results[name] for name in architecture.outputs]


def described(q):
    layers = {layer.name: layer.outcome for layer in gq.summary(q).layers}
    return layers, {name: (x.dtype, x.shape) for name, x in q.state_dict().items()}


def build(name):
    if not hasattr(transformers, ARCHITECTURES[name].model_class):
        pytest.skip("this transformers lacks the architecture")
    return ARCHITECTURES[name].build()


def assert_is_the_same(architecture, loaded, q):
    assert described(loaded) == described(q)
    assert_same_bits(outputs(architecture, loaded), outputs(architecture, q))


@pytest.mark.parametrize("name", NAMES)
def test_every_architecture(name, tmp_path):
    architecture, model = ARCHITECTURES[name], build(name)
    for spec in (None, gq.Config()):
        q = gq.quantize_dynamic(model, spec)
        assert gq.summary(q).quantized
        q.save_pretrained(tmp_path / "folder", max_shard_size="500KB")
        loaded, report = type(model).from_pretrained(tmp_path / "folder", output_loading_info=True)
        assert not any(report.values())
        assert_is_the_same(architecture, loaded, q)
    loaded.save_pretrained(tmp_path / "again")
    assert_is_the_same(architecture, type(model).from_pretrained(tmp_path / "again"), q)
    gq.save(q, tmp_path / "model.safetensors")
    with torch.device("meta"):
        skeleton = type(model)(model.config)
    assert_is_the_same(architecture, gq.load(tmp_path / "model.safetensors", model=skeleton), q)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_every_architecture_quantized_while_it_loads_in_bfloat16(name, tmp_path):
    model = build(name)
    model.save_pretrained(tmp_path / "float")
    options = {"quantization_config": QuantizationConfig(), "dtype": torch.bfloat16}
    q = type(model).from_pretrained(tmp_path / "float", **options)
    q.save_pretrained(tmp_path / "int8")
    loaded = type(model).from_pretrained(tmp_path / "int8")
    assert described(loaded) == described(q)
    assert_same_bits(dict(loaded.named_buffers()), dict(q.named_buffers()))
    assert_same_bits(dict(loaded.state_dict()), dict(q.state_dict()))


def test_float_matrices_are_aligned_wherever_the_file_has_them(tmp_path):
    """On some CPUs, BLAS gives other bits otherwise."""
    model = build("qwen3_moe")
    model.save_pretrained(tmp_path / "float")
    q = gq.quantize_dynamic(type(model).from_pretrained(tmp_path / "float"), inplace=True)
    q.save_pretrained(tmp_path / "int8")
    for one in (q, type(model).from_pretrained(tmp_path / "int8")):
        routers = [x for name, x in one.named_parameters() if name.endswith(".gate.weight")]
        assert {x.data_ptr() % 64 for x in routers} == {0}


@pytest.mark.parametrize("spec", [None, gq.Config(skip=["*.wo"])], ids=["int8", "float"])
def test_layers_that_transformers_keeps_in_float32_stay_so(spec, tmp_path):
    architecture, model = ZOO["t5"], build("t5")
    # As in flan-t5, this layer's outputs pass float16's range.
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e5
    model.save_pretrained(tmp_path / "float")
    q = gq.quantize_dynamic(type(model).from_pretrained(tmp_path / "float", dtype=torch.half), spec)
    q.save_pretrained(tmp_path / "int8")
    for options in ({}, {"dtype": torch.half}):
        loaded = type(model).from_pretrained(tmp_path / "int8", **options)
        assert loaded.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
        assert_is_the_same(architecture, loaded, q)
    assert_is_the_same(architecture, loaded.float(), q.float())


@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16])
def test_a_model_that_was_cast_comes_back_so_or_as_asked(dtype, tmp_path):
    architecture, model = ZOO["llama"], build("llama")
    q = gq.quantize_dynamic(model, gq.Config())
    before_the_cast = outputs(architecture, q)
    q.to(dtype).save_pretrained(tmp_path)
    assert_is_the_same(architecture, type(q).from_pretrained(tmp_path), q)
    widened = type(q).from_pretrained(tmp_path, dtype=torch.float32)
    assert_close(outputs(architecture, widened), before_the_cast)


def test_a_new_head_for_mismatched_sizes_is_quantized(tmp_path):
    model, inputs = tiny("distilbert")
    model.save_pretrained(tmp_path)
    options = {"num_labels": 40, "quantization_config": QuantizationConfig()}
    with pytest.raises(RuntimeError, match="mismatched_sizes"):
        type(model).from_pretrained(tmp_path, **options)
    try:
        q = type(model).from_pretrained(tmp_path, ignore_mismatched_sizes=True, **options)
    except gq.GraphQuantError as error:
        assert "upgrade transformers" in str(error)
        assert transformers.__version__.startswith("5.9")
        return
    assert q(**inputs(2, 5)).logits.shape == (2, 40)
    assert q.classifier.weight.std() > 0.01
    assert "classifier" in [layer.name for layer in gq.summary(q).quantized]
