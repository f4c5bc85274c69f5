"""Graphs as .gq files, in the runtime and through `gq.load`."""

import copy
import io
import pickle
from typing import NamedTuple

import numpy as np
import pytest
import torch
from tiny_models import tiny
from torch import nn
from torch.utils._pytree import tree_map_only

import graph_quant as gq
import graph_quant_runtime as runtime
from graph_quant import GraphQuantError
from helpers import Net, assert_close, assert_same_bits, full_disk, holding, mlp
from tools.bench.plain_models import MODELS


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gq"


def through_the_runtime(file, *args, **kwargs):
    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.numpy, (args, kwargs))
    return tree_map_only(np.ndarray, torch.from_numpy, runtime.load(file)(*args, **kwargs))


def assert_has_its_bits(q, file, *args, **kwargs):
    gq.save(q, file)
    expected = q(*args, **kwargs)
    expected = dict(expected) if isinstance(expected, dict) else expected
    assert_same_bits(through_the_runtime(file, *args, **kwargs), expected)
    assert_same_bits(gq.load(file)(*args, **kwargs), expected)


@pytest.mark.parametrize("name", MODELS)
def test_a_plain_model_has_its_graphs_bits_at_another_size(name, file):
    q = gq.quantize(MODELS[name].build().eval(), MODELS[name].inputs(2))
    assert_has_its_bits(q, file, *MODELS[name].inputs(5))


@pytest.mark.parametrize(
    ("name", "settings"),
    [("bert", {}), ("distilbert", {"skip_padding": True}), ("vit", {"weights": "uint4"})],
)
def test_a_transformer_has_its_graphs_bits(name, settings, file):
    model, inputs = tiny(name)
    q = gq.quantize(model, (), inputs(2, 7), config=gq.Config(**settings), floor_db=None)
    assert_has_its_bits(q, file, **inputs(3, 12))


def test_a_calibrated_convolution_with_pooling(file):
    layers = nn.Conv2d(16, 32, (3, 2), (2, 1), (1, 2), (1, 2)), nn.Flatten(2), nn.MaxPool1d(3, 2, 1)
    q = gq.calibrate(nn.Sequential(*layers).eval(), [torch.randn(2, 16, 9, 8)])
    assert_has_its_bits(q, file, torch.randn(3, 16, 9, 8))


def test_a_traced_graph_after_the_passes(file):
    graph = torch.fx.symbolic_trace(mlp())
    for run_pass in (gq.passes.insert_choose_qparams, gq.passes.rewrite_linear, gq.passes.fuse):
        run_pass(graph)
    assert_has_its_bits(graph, file, torch.randn(2, 3, 32))


def test_a_large_float_layer_and_a_transposed_weight_run_natively(file):
    layers = {"small": nn.Linear(32, 600), "large": nn.Linear(600, 600)}
    model = Net(lambda m, x: m.large(m.small(x)) @ m.turned, **layers)
    holding(model, turned=torch.randn(8, 600).T)
    q = gq.quantize(model, torch.randn(2, 32), config=gq.Config(skip=["large"]))
    gq.save(q, file)
    x = torch.randn(3, 32)
    assert_close(through_the_runtime(file, x), q(x), 1e-5)


class Pair(NamedTuple):
    first: torch.Tensor
    rest: list


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32, 16)

    def forward(self, parts, max=None, twice=False):
        y = self.layer(parts["x"] + parts["more"][1]) * (1 + twice)
        return Pair(y + max, [y.argmax(1), {"positive": y > 0}, None, 3])


def test_a_graph_keeps_its_signature(file):
    x, shift = torch.randn(3, 32), torch.randn(3, 16)
    parts = {"x": x, "more": [x + 1, x * 2]}
    q = gq.quantize(Structured(), (parts,), {"max": shift, "twice": True})
    gq.save(q, file)
    expected = q(parts, shift, True)
    for found in (
        through_the_runtime(file, parts, shift, True),
        gq.load(file)(parts, max=shift, twice=True),
    ):
        assert_same_bits((found.first, *found.rest[:2]), (expected.first, *expected.rest[:2]))
        assert found.rest[2:] == [None, 3]
    for arguments, cause in [
        ((parts, shift), "twice was True"),
        (({"x": x}, shift, True), "exactly the items"),
        ((parts, None, True), "max must be an array of float32"),
        ((parts, shift, True, 1), r"takes \(parts, max, twice\)"),
        ((), r"takes \(parts, max, twice\)"),
        ((parts, shift[:2], True), "holds only for input shapes"),
    ]:
        with pytest.raises(GraphQuantError, match=cause):
            through_the_runtime(file, *arguments)


def test_arrays_of_any_layout_and_lists_are_taken_and_wrong_ones_refused(file):
    gq.save(gq.quantize(mlp(), torch.randn(2, 32)), file)
    model, x = runtime.load(file), np.random.default_rng(0).random((4, 32), np.float32)
    expected = model(x)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(4, 32)
    for given in (np.asfortranarray(x), x[::-1].copy()[::-1], unaligned, x.tolist()):
        assert np.array_equal(model(given), expected)
    assert model(x[:0]).shape == (0, 16)
    swapped, ragged = x.astype(">f4"), [[1.0], [1.0, 2.0]]
    for wrong in (
        x.astype(np.float64),
        x[:, :31],
        x[0, 0],
        "x",
        swapped,
        ragged,
        x.astype(complex),
    ):
        with pytest.raises(GraphQuantError, match=r"^input "):
            model(wrong)
    with pytest.raises(GraphQuantError, match=r"use model\(...\)"):
        model.encode(["text"])


def test_an_index_out_of_range_is_an_error(file):
    gq.save(gq.quantize(nn.Embedding(9, 32), torch.tensor([[1, 2]]).int()), file)
    for index, cause in ((-1, "out of range"), (9, "out of range"), (2**32 + 1, "int64")):
        with pytest.raises(GraphQuantError, match=cause):
            runtime.load(file)([[index, 0]])


def test_float32_stands_in_for_bfloat16(file):
    x = torch.randn(3, 32).bfloat16()
    q = gq.quantize(mlp().bfloat16(), x)
    gq.save(q, file)
    assert_same_bits(gq.load(file)(x), q(x))
    assert_same_bits(through_the_runtime(file, x.float()), q(x).float())


def test_a_loaded_module(file):
    x = torch.randn(3, 32, requires_grad=True)
    q = gq.quantize(mlp(), x.detach())
    gq.save(q, file)
    loaded = gq.load(file)
    assert gq.summary(loaded).layers == gq.summary(q).layers
    assert_same_bits(copy.deepcopy(loaded)(x).detach(), q(x.detach()))
    with pytest.raises(RuntimeError, match="gradient"):
        loaded(x).sum().backward()
    with pytest.raises(GraphQuantError, match="pass its path"):
        pickle.dumps(loaded)
    with pytest.raises(GraphQuantError, match=r"ends in \.gq"):
        gq.load(io.BytesIO(file.read_bytes()))


def counting(m, x):
    m.count += 1
    return m.layer(x) * m.count


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda m, x: m.layer(x).sort().values, r"no native step for aten\.sort\.default;"),
        (lambda m, x: torch.linalg.inv(m.layer(x).view(-1, 4, 4)), "linalg_inv"),
        (counting, "changes its state"),
    ],
)
def test_what_cannot_run_is_refused_by_name_and_the_old_file_stays(function, cause, file):
    x = torch.randn(3, 32)
    gq.save(gq.quantize(mlp(), x), file)
    before = file.read_bytes()
    model = holding(Net(function, layer=nn.Linear(32, 16)), count=torch.ones(1))
    with pytest.raises(GraphQuantError, match=cause):
        gq.save(gq.quantize(model, x, floor_db=None), file)
    assert [*file.parent.iterdir()] == [file]
    assert file.read_bytes() == before


def test_what_a_save_replaces(file):
    x = torch.randn(3, 32)
    first, second = gq.quantize(mlp(), x), gq.quantize(mlp(hidden=1024), x)
    with pytest.raises(GraphQuantError, match="needs a graph"):
        gq.save(gq.quantize_dynamic(mlp()), file)
    with pytest.raises(GraphQuantError, match="no portable form"):
        gq.save(first, file, portable=True)
    gq.save(first, file)
    running = gq.load(file)
    with full_disk(), pytest.raises(GraphQuantError, match="cannot write"):
        gq.save(second, file)
    gq.save(second, file)
    assert_same_bits((running(x), gq.load(file)(x)), (first(x), second(x)))
    (other := file.with_name("notes.gq")).write_text("notes")
    with pytest.raises(GraphQuantError, match="would be lost"):
        gq.save(first, other)
