"""ONNX files, run in ONNX Runtime."""

import onnxruntime
import pytest
import torch
from tiny_models import tiny
from torch import nn

import graph_quant as gq
from graph_quant.capture.call import named_tensors
from graph_quant.files.onnx import files
from graph_quant.files.save_load import examine
from helpers import ROOT, Net, assert_close, holding, mlp, run_python

onnx = pytest.importorskip("onnx")
RUN_ALONE = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
print(session.run(["output"], {"input": numpy.ones((5, 32), "f")})[0].shape, "torch" in sys.modules)
"""


@pytest.fixture
def exported(tmp_path):
    def through_onnx(model, *args, config=None, **kwargs):
        gq.save(gq.quantize(model, args, kwargs, config=config), tmp_path / "model.onnx")
        return files.Session(tmp_path / "model.onnx")

    return through_onnx


def assert_like(session, model, *args, tolerance=0.03, **kwargs):
    with torch.no_grad():
        assert_close(session(*args, **kwargs), named_tensors(model(*args, **kwargs)), tolerance)


def test_a_file_needs_only_onnx_runtime(exported, tmp_path):
    model, path = mlp(), tmp_path / "model.onnx"
    session = exported(model, torch.randn(1, 32))
    assert_like(session, model, torch.randn(7, 32))
    assert run_python(RUN_ALONE, path).stdout.split() == ["(5,", "16)", "False"]
    assert {node.domain for node in onnx.load(path).graph.node} == {"", "com.microsoft"}
    assert str(ROOT).encode() not in path.read_bytes()
    assert examine(path).summary.inputs == [
        {"name": "input", "dtype": "float32", "shape": [None, 32]}
    ]
    x = torch.randn(3, 32)
    x[1, 4], x[2] = torch.nan, 0
    assert session(x)["output"].isnan().all(1).tolist() == [False, True, False]
    with pytest.raises(gq.GraphQuantError, match="InferenceSession"):
        gq.load(path)
    assert [x.name for x in tmp_path.iterdir()] == ["model.onnx"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "share"),
    [
        ({}, 0.4),
        ({"weights": "uint4"}, 0.3),
        ({"weights": "int4", "rotate": False}, 0.3),
        ({"weights": "uint8"}, 0.4),
    ],
)
def test_each_scheme(exported, tmp_path, settings, share):
    model, x = (
        nn.Sequential(nn.Linear(512, 200), nn.ReLU(), nn.Linear(200, 300)),
        torch.randn(4, 512),
    )
    session = exported(model, x, config=gq.Config(**settings))
    assert_like(session, gq.quantize(model, x, config=gq.Config(**settings)), x[:3])
    assert (tmp_path / "model.onnx").stat().st_size < share * sum(
        x.nbytes for x in model.parameters()
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama", "vit"])
def test_transformers(exported, name):
    model, inputs = tiny(name)
    model.config.use_cache = False
    session = exported(model, **inputs(1, 5))
    other = inputs(3, 9)
    other.get("attention_mask", torch.ones(1, 2))[0, :2] = 0
    assert_like(session, model, **other, tolerance=0.06)


MASKS = {
    "none": lambda batch, queries, keys: None,
    "of keys": lambda batch, queries, keys: (
        torch.arange(keys) < torch.arange(batch).view(-1, 1, 1, 1)
    ),
    "of two axes": lambda batch, queries, keys: torch.ones(queries, keys).tril(-1).log(),
    "for each head": lambda batch, queries, keys: torch.rand(1, 2, queries, keys) < 0.4,
}


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(32, 32) for _ in range(4))
        self.norm = nn.LayerNorm(32)

    def forward(self, x, memory, mask=None):
        parts = self.q(x) * 3, self.k(memory), self.v(memory)
        heads = (part.unflatten(2, (2, 16)).transpose(1, 2) for part in parts)
        y = nn.functional.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2)
        return y, self.norm(self.out(y) + x)


@pytest.mark.slow
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_attention_is_one_node_and_a_query_that_sees_nothing_gives_zeros(exported, tmp_path, mask):
    def inputs(batch, queries, keys):
        given = torch.randn(batch, queries, 32), torch.randn(batch, keys, 32)
        return *given, *(x for x in [mask(batch, queries, keys)] if x is not None)

    model = CrossAttention()
    session = exported(model, *inputs(3, 5, 7))
    for sizes in ((4, 9, 6), (2, 1, 3)):
        assert_like(session, model, *inputs(*sizes), tolerance=0.05)
    assert "MultiHeadAttention" in {
        x.op_type for x in onnx.load(tmp_path / "model.onnx").graph.node
    }


@pytest.mark.slow
def test_convolutions_and_recurrent_layers(exported):
    def forward(m, x):
        x = m.up(m.norm(m.wide(m.narrow(x))).relu()).transpose(1, 2)
        y, (hidden, cell) = m.lstm(x)
        return m.rnn(m.gru(y)[0])[0], hidden, cell

    layers = {"narrow": nn.Conv1d(8, 32, 4, padding="same"), "wide": nn.Conv1d(32, 32, 3, 2)}
    layers |= {"up": nn.ConvTranspose1d(32, 16, 4, 2), "norm": nn.BatchNorm1d(32)}
    layers |= {"lstm": nn.LSTM(16, 16, batch_first=True, bidirectional=True), "gru": nn.GRU(32, 16)}
    model = Net(forward, **layers, rnn=nn.RNN(16, 8, nonlinearity="relu", bias=False))
    assert_like(exported(model, torch.randn(2, 8, 12)), model, torch.randn(3, 8, 17))


@pytest.mark.slow
def test_the_other_side_of_a_branch_is_refused(exported):
    model = Net(lambda m, x: m.fc(x) if x.shape[0] > 3 else -m.fc(x), fc=nn.Linear(32, 8))
    session = exported(model, torch.randn(5, 32))
    assert_like(session, model, torch.randn(9, 32))
    with pytest.raises(gq.GraphQuantError, match="holds only for input shapes"):
        session(torch.randn(2, 32))
    fixed = exported(Net(lambda m, x: m.fc(x) * len(x), fc=model.fc), torch.randn(5, 32))
    with pytest.raises(gq.GraphQuantError, match="invalid dimensions"):
        fixed(torch.randn(2, 32))


@pytest.mark.slow
def test_large_weights_go_in_a_second_file(exported, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MOST_EMBEDDED_BYTES", 1000)
    model = mlp(128, 256)
    assert_like(exported(model, torch.randn(2, 128)), model, torch.randn(3, 128))
    assert (tmp_path / "model.onnx.data").stat().st_size > 128 * 256
    assert examine(tmp_path / "model.onnx").summary.quantized


def test_what_onnx_cannot_hold_is_refused(tmp_path):
    stateful = holding(
        Net(lambda m, x: m.fc(x) + m.sum.add_(1), fc=nn.Linear(32, 8)), sum=torch.zeros(8)
    )
    cases = {
        "changes its state": gq.quantize(stateful, torch.randn(2, 32)),
        "needs a graph": gq.quantize_dynamic(mlp()),
        "in float32": gq.quantize(mlp().bfloat16(), torch.randn(2, 32).bfloat16()),
    }
    for cause, q in cases.items():
        with pytest.raises(gq.GraphQuantError, match=cause):
            gq.save(q, tmp_path / "model.onnx")
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"rotate": False}, {"weights": "uint4"}])
def test_nan_or_an_infinity_spoils_its_own_row_and_no_other(exported, settings):
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 16))
    session, x = (
        exported(model, torch.randn(2, 32), config=gq.Config(**settings)),
        torch.randn(4, 32),
    )
    x[0, 3], x[2, 30] = torch.nan, torch.inf
    (y,) = session(x).values()
    assert y[[0, 2]].isnan().all()
    assert y[[1, 3]].isfinite().all()


@pytest.mark.slow
def test_an_empty_batch_into_an_lstm_is_an_error_and_no_abort(exported, tmp_path):
    model = Net(lambda m, x: m.lstm(x)[0], lstm=nn.LSTM(16, 16, batch_first=True))
    exported(model, torch.randn(2, 5, 16))
    code = """if True:
        import sys, numpy, onnxruntime
        session = onnxruntime.InferenceSession(sys.argv[1])
        session.run(None, {session.get_inputs()[0].name: numpy.ones((0, 5, 16), "f")})"""
    result = run_python(code, tmp_path / "model.onnx", check=False)
    assert (result.returncode, "at least one sequence" in result.stderr) == (1, True)


@pytest.mark.slow
def test_a_transposed_convolution_with_an_output_size(exported):
    def forward(m, x, skip):
        return m.up(x, output_size=skip.shape[2:])

    model = Net(forward, up=nn.ConvTranspose1d(32, 16, 3, 2, 1))
    session = exported(model, torch.randn(2, 32, 6), torch.randn(2, 16, 12))
    for length in (17, 18):
        assert_like(session, model, torch.randn(3, 32, 9), torch.randn(3, 16, length))


@pytest.mark.slow
@pytest.mark.parametrize("is_skipped_late", [False, True])
def test_onnx_runtime_folds_a_residual_block_into_plain_convolutions(tmp_path, is_skipped_late):
    def normed(*arguments):
        layers = nn.Sequential(nn.Conv2d(*arguments, bias=False), nn.BatchNorm2d(arguments[1]))
        layers[1].running_var.uniform_(0.5, 2)
        layers[1].running_mean.normal_()
        return layers

    model = Net(
        lambda m, x: (x + m.last(m.wide(m.first(x).relu()).relu())).relu(),
        first=normed(128, 64, 1),
        wide=normed(64, 64, 3, 1, 1),
        last=normed(64, 128, 1),
    )
    x = torch.randn(2, 128, 8, 8)
    if is_skipped_late:
        # As the probe leaves a layer in float, once it has become a linear.
        whole = nn.Sequential(model).eval()
        q = gq.passes.normalize(torch.fx.symbolic_trace(whole), example_inputs=(x,))
        gq.passes.insert_choose_qparams(q, gq.Config(skip=["0.last"]))
        gq.passes.fuse(gq.passes.rewrite_linear(q))
    else:
        q = gq.quantize(model, x, config=gq.Config(skip=["last"]))
    gq.save(q, tmp_path / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(tmp_path / "folded.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    (found,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_close(torch.from_numpy(found), model(x))
    ops = [node.op_type for node in onnx.load(tmp_path / "folded.onnx").graph.node]
    assert (ops.count("Conv"), ops.count("Add"), ops.count("MatMul")) == (3, 1, 0)


@pytest.mark.parametrize("embeddings", [True, False])
def test_a_negative_index_is_an_error_as_in_torch(exported, embeddings):
    model, ids = nn.Sequential(nn.Embedding(50, 32), mlp()).eval(), torch.tensor([[3, 49]])
    session = exported(model, ids, config=gq.Config(embeddings=embeddings))
    assert_like(session, model, ids)
    with pytest.raises(Exception, match=r"out of (data )?bounds"):
        session(torch.tensor([[3, -1]]))
