"""The float graph that a quantized one keeps, for states with other schemes."""

import copy
import gc
import pickle
import weakref
from collections import Counter

import pytest
import torch
from torch import fx, nn
from torch.nn import functional

import graph_quant as gq
from graph_quant.quantized_graph import float_graph
from helpers import Net, assert_close, assert_same_bits, calls_of, mlp, ops, reloaded

OTHER = gq.Config("uint8", "token", probe=False)


def ops_in(q):
    return Counter(node.target for node in q.graph.nodes if node.op == "call_function")


def mixer():
    """Each of its fusions needs shapes or strides."""

    def forward(m, x):
        picture = m.stem(x)
        picture = picture + m.project(m.depthwise(picture))
        tokens = picture.flatten(2).transpose(1, 2).contiguous()
        rows = m.norm(tokens).sigmoid()
        q, k, v = (fc(rows).unflatten(2, (2, 16)).transpose(1, 2) for fc in (m.q, m.k, m.v))
        bias = rows[:, None, None, :, 0]
        heads = functional.softmax(q @ k.transpose(2, 3) / 4 + bias, -1) @ v
        return m.out(heads.transpose(1, 2).flatten(2)) + tokens

    linears = {name: nn.Linear(32, 32) for name in ("q", "k", "v", "out")}
    stem, depthwise = nn.Conv2d(16, 32, 1), nn.Conv2d(32, 32, 3, padding=1, groups=32)
    project = nn.Sequential(nn.Conv2d(32, 32, 1), nn.BatchNorm2d(32))
    others = {"project": project, "norm": nn.LayerNorm(32)}
    return Net(forward, stem=stem, depthwise=depthwise, **others, **linears)


def test_another_scheme_gives_the_graph_that_quantize_would_and_unfuses_nothing():
    x = torch.randn(2, 16, 6, 6)
    q, source = gq.quantize(mixer(), x), gq.quantize(mixer(), x, config=OTHER)
    fused = {ops.attention.default, ops.float_convolution.default, ops.activate.default}
    assert fused <= ops_in(source).keys()
    for form in (pickle.loads(pickle.dumps(q)), copy.deepcopy(q), q):
        with calls_of(float_graph._Unquantizer, "run") as unfusings:
            form.load_state_dict(source.state_dict())
        assert not unfusings.called
        assert ops_in(form) == ops_in(source)
        assert_same_bits(form(x), source(x))


def test_it_holds_no_weight_and_nothing_of_the_source_model():
    model, x = mlp(512, 512, 512), torch.randn(2, 512)
    q = gq.quantize(model, x)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in model.parameters()]
    del model
    gc.collect()
    assert not any(storage() for storage in storages)
    assert len(pickle.dumps(q)) < 1.15 * sum(tensor.nbytes for tensor in q.buffers())


def test_what_a_partial_state_leaves_out_keeps_its_present_values():
    x = torch.randn(4, 32)
    q, second, third = (gq.quantize(mlp(), x, config=c) for c in (None, None, OTHER))
    q.load_state_dict(second.state_dict(), assign=True)
    first_weight = {key: x for key, x in third.state_dict().items() if key.startswith("0.weight")}
    q.load_state_dict(first_weight, strict=False)
    expected = dict(second.state_dict()) | first_weight
    assert_same_bits({key: q.state_dict()[key] for key in expected}, expected)


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("matrix", torch.eye(4).to_sparse())

    def forward(self, x):
        return torch.sparse.mm(self.matrix, x)


def test_a_sparse_constant():
    def build(config):
        model = nn.Sequential(Mixing(), nn.Linear(32, 16))
        return gq.passes.rewrite_linear(fx.symbolic_trace(model), config)

    x = torch.randn(4, 32)
    q, source = build(None), build(OTHER)
    q.load_state_dict(source.state_dict())
    assert_same_bits(q(x), source(x))


def test_a_file_with_no_quantized_layer_is_fused_as_it_was(tmp_path):
    x = torch.randn(2, 16, 6, 6)
    q = gq.quantize(mixer(), x, config=gq.Config(skip=["*"]))
    gq.save(q, tmp_path / "model.safetensors")
    loaded = gq.load(tmp_path / "model.safetensors", model=mixer())
    assert ops_in(loaded) == ops_in(q)
    assert_same_bits(loaded(x), q(x))


def also_return(graph, pick):
    output = graph.graph.output_node()
    output.args = ((output.args[0], next(filter(pick, graph.graph.nodes))),)
    graph.recompile()


def with_its_scale(config):
    graph = gq.passes.insert_choose_qparams(fx.symbolic_trace(mlp(128)), config)
    also_return(graph, lambda node: node.name == "getitem")
    return gq.passes.rewrite_linear(graph, config)


def test_an_edit_of_the_quantized_graph_is_never_lost():
    x = torch.randn(3, 128)
    q, same, other = map(with_its_scale, (gq.Config("uint4"), gq.Config("uint4"), OTHER))
    q.load_state_dict(same.state_dict())
    assert_same_bits(q(x), same(x))
    with pytest.raises(gq.GraphQuantError, match="edited after it was quantized"):
        q.load_state_dict(other.state_dict())
    assert_same_bits(q(x), same(x))


def test_an_edit_of_a_result_of_quantize_is_noticed_in_its_copies_too():
    x = torch.randn(3, 32)
    q, other = gq.quantize(mlp(), x), gq.quantize(mlp(), x, config=OTHER)
    also_return(q, lambda node: node.op == "placeholder")
    for form in (q, copy.deepcopy(q), pickle.loads(pickle.dumps(q))):
        with pytest.raises(gq.GraphQuantError, match="edited after it was quantized"):
            form.load_state_dict(other.state_dict())


def test_no_float_graph_is_worked_out_for_an_old_pickle_whose_own_nodes_read_qparams():
    assert float_graph._recovered_float_graph(with_its_scale(gq.Config())) is None


def test_an_edit_before_the_quantizing_passes_stays():
    def build(config):
        graph = gq.passes.normalize(fx.symbolic_trace(mlp()))
        also_return(graph, lambda node: node.op == "placeholder")
        return gq.passes.fuse(gq.passes.rewrite_linear(graph, config))

    q, source, x = build(gq.Config()), build(OTHER), torch.randn(3, 32)
    q.load_state_dict(source.state_dict())
    assert_same_bits(q(x), source(x))
    assert_same_bits(pickle.loads(pickle.dumps(q))(x), source(x))


def exported(config):
    graph = torch.export.export(mlp(), (torch.randn(3, 32),)).module()
    return gq.passes.fuse(gq.passes.rewrite_linear(graph, config))


def captured(config):
    return gq.quantize(mlp(), torch.randn(3, 32), config=config)


@pytest.mark.slow
@pytest.mark.parametrize("build", [exported, captured])
def test_saving_copying_and_running_are_no_edits(build, tmp_path):
    q, source, x = build(gq.Config()), build(OTHER), torch.randn(3, 32)
    q(x)
    for suffix in (".pt", ".pt2", ".onnx"):
        gq.save(q, tmp_path / f"model{suffix}")
    gq.save(q, tmp_path / "portable.pt", portable=True)
    torch.export.export(q, (x,))
    for form in (copy.deepcopy(q), q.share_memory()):
        form.load_state_dict(source.state_dict())
        assert_same_bits(form(x), source(x))
        assert_same_bits(reloaded(form)(x), source(x))


def test_a_model_that_quantizes_a_linears_input_itself():
    def forward(m, x):
        scale, zero_point = ops.choose_qparams(x, [])
        return m.fc(ops.dequantize(ops.quantize(x, scale, zero_point, []), scale, zero_point, []))

    model, x = Net(forward, fc=nn.Linear(128, 32)), torch.randn(8, 128)
    skewed = x * torch.logspace(-1, 1, 128)
    q = gq.quantize(model, x, data=[skewed])
    assert_close(q(x), model(x))
    rotated = gq.quantize_dynamic(model, gq.Config(), data=[skewed]).state_dict()
    assert "fc.weight.rotation" in rotated
    q.load_state_dict(rotated)
    assert_close(q(x), model(x))
