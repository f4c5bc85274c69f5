"""Mixtures of experts, through both entry points."""

import copy
import pickle

import pytest
import torch
import transformers as hf
from torch import nn
from zoo import ZOO

import graph_quant as gq
from graph_quant.eager.experts import LazyExperts
from graph_quant.hf import QuantizationConfig
from graph_quant.quant.table import ROUTER
from helpers import assert_close, assert_same_bits, calls_of, reloaded

slow = pytest.mark.slow
# gpt-oss has transposed weights, biases and a gate of its own.
KINDS = ["qwen3_moe", "gpt_oss"]


class Block(nn.Module):
    """Its router sees the float input, and so picks the float model's experts."""

    def __init__(self, name):
        super().__init__()
        self.mixture = ZOO[name].build().model.layers[0].mlp
        self.eval()

    def forward(self, x):
        y = self.mixture(x)
        return y[0] if isinstance(y, tuple) else y


def inputs(length=9):
    return torch.randn(2, length, 128)


def through(entry, model, config=None, **options):
    if entry == "graph":
        return gq.quantize(model, inputs(), config=config, **options)
    return gq.quantize_dynamic(model, config, **options)


@pytest.mark.parametrize("entry", ["graph", "dynamic"])
@pytest.mark.parametrize("name", KINDS)
@torch.no_grad()
def test_experts_are_quantized_and_the_router_is_not(name, entry):
    model, x = Block(name), inputs(40)
    q = through(entry, model)
    record = gq.summary(q)
    assert {layer.kind for layer in record.quantized} == {"experts"}
    assert [layer.reason for layer in record.left_in_float] == [ROUTER]
    assert_close(q(x), model(x))
    if entry == "dynamic":
        assert_close(gq.compile(copy.deepcopy(q), gq.Config(attention="int8"))(x), q(x), 3e-3)
        assert_close(q.mixture.experts.down_proj + 0, model.mixture.experts.down_proj, 0.02)


@slow
@pytest.mark.parametrize("name", KINDS)
@torch.no_grad()
def test_states_move_between_the_entry_points_and_from_float(name):
    model, x = Block(name), inputs()
    graph, layers = through("graph", model), through("dynamic", model, gq.Config("uint4"))
    eight_bits, expected = copy.deepcopy(graph.state_dict()), graph(x)
    graph.load_state_dict(layers.state_dict())
    assert_close(graph(x), layers(x), 5e-3)
    layers.load_state_dict(eight_bits)
    assert_close(layers(x), expected, 5e-3)
    for q in (graph, layers):
        q.load_state_dict(model.state_dict())
        assert_close(q(x), model(x), 1e-5)


@slow
@torch.no_grad()
def test_a_graphs_state_from_when_experts_stayed_in_float():
    model, x = Block("qwen3_moe"), inputs()
    state = {
        f"{key}#1" if value.dim() == 3 else key: value.mT if value.dim() == 3 else value
        for key, value in model.state_dict().items()
    }
    q = through("graph", model)
    q.load_state_dict(state)
    assert_close(q(x), model(x), 1e-5)


@slow
@pytest.mark.parametrize("name", KINDS)
@torch.no_grad()
def test_files(name, tmp_path):
    model, x = Block(name), inputs(13)
    q = through("graph", model)
    assert_same_bits(reloaded(q)(x), q(x))
    assert_close(reloaded(q, portable=True)(x), model(x))
    for portable in (False, True):
        gq.save(q, tmp_path / "model.pt2", portable=portable)
        assert_close(gq.load(tmp_path / "model.pt2")(x), model(x))


@slow
@pytest.mark.parametrize("entry", ["graph", "dynamic"])
@torch.no_grad()
def test_data_makes_four_bits_closer_and_compare_sees_them(entry):
    model, mixing = Block("gpt_oss"), torch.randn(8, 128) / 3
    data = [torch.randn(2, 100, 8) @ mixing for _ in range(5)]
    config, x = gq.Config("uint4", probe=False, int8_share=0), data.pop()
    plain, fitted = through(entry, model, config), through(entry, model, config, data=data)
    assert (fitted(x) - model(x)).norm() < 0.8 * (plain(x) - model(x)).norm()
    layers = gq.compare(model, fitted, [x]).layers
    assert all(10 < layer.own_sqnr_db < 45 for layer in layers if "experts" in layer.name)
    assert any("experts" in layer.name for layer in layers)


@pytest.mark.parametrize("name", KINDS)
def test_gradients_pass_through(name):
    model, x = Block(name), inputs().requires_grad_()
    found, expected = (
        torch.autograd.grad(m(x).sin().sum(), [x, *(p for p in m.parameters() if p.dim() == 2)])
        for m in (gq.quantize_dynamic(model), model)
    )
    assert_close(found, expected, 0.08)


@slow
def test_onnx_runtime_gives_what_the_graph_does(tmp_path):
    import onnxruntime

    q, x = through("graph", Block("qwen3_moe")), inputs(5)
    gq.save(q, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert_close(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), q(x))


def test_a_router_that_is_a_linear_stays_in_float():
    block = Block("qwen3_moe").mixture
    block.gate = nn.Sequential(nn.Linear(128, 8), nn.Softmax(-1))
    block.shared = nn.Sequential(nn.Linear(128, 8), nn.Linear(8, 128))
    (router,) = gq.summary(gq.quantize_dynamic(block, gq.Config(probe=False))).left_in_float
    assert (router.kind, router.reason) == ("linear", ROUTER)


def test_experts_of_an_odd_width_stay_in_float_and_say_why():
    model = Block("qwen3_moe")
    experts = model.mixture.experts
    experts.gate_up_proj = nn.Parameter(experts.gate_up_proj[:, :40].clone())
    experts.down_proj = nn.Parameter(experts.down_proj[..., :20].clone())
    assert "multiple of 16" in str(gq.summary(gq.quantize_dynamic(model)))


@slow
def test_quantizing_while_loading_gives_the_same_weights(tmp_path):
    model = ZOO["qwen3_moe"].build()
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(
        tmp_path, quantization_config=QuantizationConfig(gq.Config("uint4"))
    )
    assert "experts" in {layer.kind for layer in gq.summary(loaded).quantized}
    expected = gq.quantize_dynamic(type(model).from_pretrained(tmp_path), gq.Config("uint4"))
    assert_same_bits(dict(loaded.state_dict()), dict(expected.state_dict()))


def own_mixture(name):
    """Every token picks every expert, so that no near tie can change a pick."""
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
    sizes |= {"num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 4}
    if name == "jetmoe":
        model = hf.JetMoeForCausalLM(hf.JetMoeConfig(**sizes, kv_channels=16))
    else:
        more = {"num_attention_heads": 4, "head_dim": 16, "intermediate_size_mlp": 64}
        model = hf.Llama4ForCausalLM(hf.Llama4TextConfig(**sizes, **more))
    for weight in (x for x in model.parameters() if x.dim() == 3):
        nn.init.normal_(weight, std=0.15)
    return model.eval()


@pytest.mark.parametrize("name", ["llama4", pytest.param("jetmoe", marks=slow)])
@torch.no_grad()
def test_experts_without_the_librarys_interface_run_on_the_kernels(name):
    model, ids = own_mixture(name), torch.randint(3, 128, (2, 11))
    q = gq.quantize_dynamic(model, gq.Config(probe=False))
    assert not [x for x in q.parameters() if x.dim() == 3]
    assert {layer.reason for layer in gq.summary(q).left_in_float} == {ROUTER}
    with calls_of(LazyExperts, "dense") as dequantized:
        found = q(ids).logits
    assert not dequantized.called
    assert_close(found, model(ids).logits)


@slow
@pytest.mark.parametrize("weights", ["int8", "uint4"])
@pytest.mark.parametrize("name", ["llama4", "jetmoe"])
@torch.no_grad()
def test_such_experts_are_fitted_stored_and_compiled(name, weights, tmp_path):
    model, ids = own_mixture(name), torch.randint(3, 128, (2, 11))
    q = gq.quantize_dynamic(model, gq.Config(weights), data=[ids])
    expected = q(ids).logits
    assert_close(expected, model(ids).logits, 0.03 if weights == "int8" else 0.3)
    q.save_pretrained(tmp_path)
    for opened in (type(model).from_pretrained(tmp_path), pickle.loads(pickle.dumps(q))):
        assert_same_bits(opened(ids).logits, expected)
    assert_close(gq.compile(q)(ids).logits, expected)
    assert q.generate(ids, min_new_tokens=2, max_new_tokens=2).shape == (2, 13)
