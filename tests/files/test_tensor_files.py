import copy
import io
import json
import os

import pytest
import safetensors.torch
import torch
from tiny_models import tiny
from torch import nn

import graph_quant as gq
from helpers import assert_same_bits, full_disk, mlp, run_python
from tools.make_fixtures import IDS, MIXED, Derived, Sample, through


def on_meta(build):
    with torch.device("meta"):
        return build()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.slow
@pytest.mark.parametrize("entry_point", ["graph", "dynamic"])
@pytest.mark.parametrize("kind", [Sample, Derived])
@pytest.mark.parametrize(
    "config", [MIXED, gq.Config(skip=["rnn", "k", "right", "mix", "attention"], fuse=False)]
)
def test_a_skeleton_on_any_device_gives_the_same_bits(entry_point, kind, config, path):
    q = through(entry_point, kind(), config)
    gq.save(q, path)
    for skeleton in (on_meta(kind), kind()):
        before = copy.deepcopy(skeleton.state_dict())
        loaded = gq.load(path, model=skeleton)
        assert isinstance(loaded, kind) == (entry_point == "dynamic")
        assert_same_bits([loaded(IDS), loaded(IDS[:1, :3])], [q(IDS), q(IDS[:1, :3])])
        assert sorted(x.outcome for x in gq.summary(loaded).layers) == sorted(
            x.outcome for x in gq.summary(q).layers
        )
        assert skeleton.state_dict().keys() == before.keys()
        assert skeleton.training
    assert_same_bits(skeleton.state_dict(), before)


@pytest.mark.parametrize("name", ["bert", "llama", "t5", "vit"])
@pytest.mark.slow
def test_hugging_face_models(quantize, name, path):
    model, inputs = tiny(name)
    q, batch = quantize(model, **inputs(1, 6)), inputs(3, 9)
    gq.save(q, path)
    loaded = gq.load(path, model=on_meta(lambda: type(model)(model.config)))
    assert_same_bits(loaded(**batch), q(**batch))


def test_the_files_dtype_wins_over_the_skeletons(quantize, path):
    model, x = nn.Sequential(nn.LayerNorm(32), mlp()).bfloat16(), torch.randn(3, 32).bfloat16()
    gq.save(q := quantize(model, x), path)
    loaded = gq.load(path, model=on_meta(lambda: nn.Sequential(nn.LayerNorm(32), mlp())))
    assert_same_bits(loaded(x), q(x))


def test_a_calibrated_graph(path):
    gq.save(q := gq.calibrate(Sample(), [IDS]), path)
    assert_same_bits(gq.load(path, model=on_meta(Sample))(IDS), q(IDS))


@pytest.mark.slow
def test_a_fresh_process_unpickles_nothing(path):
    gq.save(q := gq.quantize_dynamic(Sample(), MIXED), path)
    code = """if True:
        import sys, torch, graph_quant as gq
        from tools.make_fixtures import IDS, Sample
        sys.addaudithook(lambda event, _: event == "pickle.find_class" and sys.exit(event))
        with torch.device("meta"):
            skeleton = Sample()
        print(gq.load(sys.argv[1], model=skeleton)(IDS).tolist())"""
    assert json.loads(run_python(code, path).stdout) == q(IDS).tolist()
    assert "head.weight.codes" not in safetensors.torch.load_file(path)


def test_file_objects_and_a_file_that_changes_later(path):
    q, x = gq.quantize_dynamic(mlp()), torch.randn(2, 32)
    with path.open("wb") as file:
        gq.save(q, file)
    loaded = [gq.load(source, model=mlp()) for source in (path, io.BytesIO(path.read_bytes()))]
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_same_bits([one(x) for one in loaded], [q(x)] * 2)


@pytest.mark.slow
def test_no_flipped_bit_gives_a_wrong_result(path):
    q, x = gq.quantize_dynamic(mlp()), torch.randn(2, 32)
    gq.save(q, path)
    data, refused = path.read_bytes(), 0
    for place in range(0, len(data), 3):
        damaged = bytearray(data)
        damaged[place] ^= 1 << place % 8
        path.write_bytes(damaged)
        try:
            assert_same_bits(gq.load(path, model=mlp())(x), q(x))
        except gq.GraphQuantError:
            refused += 1
    assert refused > 0.98 * len(data) / 3


@pytest.mark.parametrize(
    ("damage", "skeleton", "cause"),
    [
        (lambda data: data[:-9], mlp, "truncated"),
        (lambda data: data[:5], mlp, "truncated"),
        (lambda data: b"", mlp, "empty"),
        (lambda data: safetensors.torch.save(mlp().state_dict()), mlp, "not a graph-quant file"),
        (lambda data: data, lambda: None, "pass the float architecture as model="),
        (lambda data: data, lambda: "mlp", "float nn.Module"),
        (lambda data: data, lambda: mlp(hidden=48), r"0\.weight: it has shape"),
        (lambda data: data, lambda: mlp()[:1], r"Unexpected.*2\."),
        (lambda data: data, lambda: mlp().append(nn.Linear(16, 4)), r"Missing.*3\."),
    ],
)
def test_refusals(quantize, path, damage, skeleton, cause):
    gq.save(quantize(mlp(), torch.randn(2, 32)), path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(gq.GraphQuantError, match=cause):
        gq.load(path, model=skeleton())


def test_what_cannot_be_saved_so(path):
    q = gq.quantize_dynamic(mlp())
    for module, options in ((mlp(), {}), (gq.to_torchscript(q), {}), (q, {"portable": True})):
        with pytest.raises(gq.GraphQuantError, match="safetensors"):
            gq.save(module, path, **options)


def test_a_full_disk_leaves_the_old_file(path):
    gq.save(gq.quantize_dynamic(mlp()), path)
    old = path.read_bytes()
    q = gq.quantize_dynamic(mlp(256, 256))
    with full_disk(), pytest.raises(gq.GraphQuantError, match="cannot write"):
        gq.save(q, path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (old, [path.name])


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.last = nn.Linear(8, 8), None
        self.register_buffer("table", None, persistent=False)

    def forward(self, x):
        if self.last is None:
            self.last, self.table, self.first = x + 1, x * 2, x.clone()
        return self.fc(x) + self.last + self.table + self.first


def test_tensors_that_a_call_has_stored_come_back(path):
    q, (first, second) = gq.quantize_dynamic(Remembering()), torch.randn(2, 3, 8)
    q(first)
    gq.save(q, path)
    assert_same_bits(gq.load(path, model=on_meta(Remembering))(second), q(second))
