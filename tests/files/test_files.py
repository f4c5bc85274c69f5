import io
import json
import os
import signal
import zipfile

import pytest
import torch
from torch import nn

import graph_quant as gq
from graph_quant._support.compat import torch_script
from helpers import (
    Net,
    assert_close,
    assert_same_bits,
    every_form,
    full_disk,
    mlp,
    needs_posix,
    relative_error,
    reloaded,
    run_python,
)


@pytest.fixture(scope="module")
def q():
    return gq.quantize(mlp(256, 256), (torch.randn(1, 256),))


@pytest.fixture(params=["model.pt", "model.pt2"])
def saved(q, tmp_path, request):
    gq.save(q, tmp_path / request.param)
    return tmp_path / request.param


def test_paths_and_file_objects(q, saved):
    x = torch.randn(5, 256)
    with saved.open("rb") as file:
        offset = io.BytesIO(b"header" + saved.read_bytes())
        offset.seek(6)
        for source in (saved, str(saved), file, offset):
            loaded = gq.load(source)
            assert_same_bits(loaded(x), q(x))
            assert_same_bits(loaded(x[:1]), q(x[:1]))
            assert gq.summary(loaded).layers == gq.summary(q).layers
    assert [path.name for path in saved.parent.iterdir()] == [saved.name]


def test_torchs_own_save_and_load(q, tmp_path):
    x = torch.randn(5, 256)
    torch_script.jit_save(gq.to_torchscript(q), tmp_path / "theirs.pt")
    gq.save(gq.load(tmp_path / "theirs.pt"), tmp_path / "ours.pt")
    assert_same_bits(torch_script.jit_load(tmp_path / "ours.pt")(x), q(x))


def rewritten(path, change):
    data = io.BytesIO()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(data, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return data.getvalue()


def from_the_future(name, data):
    is_record = name.endswith("graph_quant.json")
    return json.dumps({**json.loads(data), "format_version": 99}) if is_record else data


def flipped(path):
    data = bytearray(path.read_bytes())
    with zipfile.ZipFile(path) as archive:
        data[max(archive.infolist(), key=lambda entry: entry.file_size).header_offset + 5000] ^= 1
    return data


def serialized(save, value):
    data = io.BytesIO()
    save(value, data)
    return data.getvalue()


FOREIGN_SCRIPT = r"\.pt is not a graph-quant file.*did not quantize|\.pt2 holds TorchScript"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: b"", "empty"),
        (lambda path: path.read_bytes()[:3], "truncated"),
        (lambda path: path.read_bytes()[:-30], "truncated"),
        (lambda path: b"weights", "not a graph-quant file"),
        (lambda path: serialized(torch.save, {"x": torch.ones(1)}), "torch.save checkpoint"),
        (
            lambda path: serialized(torch_script.jit_save, torch_script.jit_script(mlp())),
            FOREIGN_SCRIPT,
        ),
        (lambda path: rewritten(path, from_the_future), "newer format, version 99"),
        (flipped, "checksum"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(saved, damage, cause):
    saved.write_bytes(damage(saved))
    with pytest.raises(gq.GraphQuantError, match=cause):
        gq.load(saved)


def test_no_flipped_byte_gives_a_wrong_result(q):
    data, x = serialized(gq.save, q), torch.randn(2, 256)
    places = [
        *range(200),
        *range(200, len(data) - 1500, 1499),
        *range(len(data) - 1500, len(data), 3),
    ]
    for place in places:
        damaged = bytearray(data)
        damaged[place] ^= 0x55
        try:
            loaded = gq.load(io.BytesIO(damaged))
        except gq.GraphQuantError:
            continue
        assert_same_bits(loaded(x), q(x))


def test_missing_places(q, tmp_path):
    with pytest.raises(gq.GraphQuantError, match="No such file"):
        gq.load(tmp_path / "missing.pt")
    for path in (tmp_path / "missing" / "model.pt", tmp_path):
        with pytest.raises(gq.GraphQuantError, match="cannot write"):
            gq.save(q, path)


def test_a_full_disk_leaves_the_old_file(q, saved):
    before = saved.read_bytes()
    with full_disk(), pytest.raises(gq.GraphQuantError, match="cannot write"):
        gq.save(q, saved)
    assert saved.read_bytes() == before
    assert os.listdir(saved.parent) == [saved.name]


@pytest.mark.slow
@needs_posix("limit on a file's size")
def test_a_kill_leaves_the_old_file(q, tmp_path):
    path = tmp_path / "model.pt"
    gq.save(gq.quantize_dynamic(mlp()), path)
    old = path.read_bytes()
    gq.save(q, tmp_path / "new.pt")
    code = """if True:
        import resource, signal, sys, graph_quant as gq
        model = gq.load(sys.argv[1])
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        gq.save(model, sys.argv[2])"""
    assert run_python(code, tmp_path / "new.pt", path, check=False).returncode == -signal.SIGXFSZ
    assert path.read_bytes() == old


@needs_posix("such permissions")
def test_saving_keeps_a_link_and_the_permissions(q, tmp_path):
    (tmp_path / "real.pt").touch(0o600)
    (tmp_path / "link.pt").symlink_to("real.pt")
    gq.save(q, tmp_path / "link.pt")
    assert (tmp_path / "link.pt").is_symlink()
    assert (tmp_path / "real.pt").stat().st_mode & 0o777 == 0o600
    assert gq.summary(gq.load(tmp_path / "real.pt")).quantized


@pytest.mark.slow
def test_a_portable_file_needs_only_torch(quantize, tmp_path):
    model, x = nn.Sequential(nn.LayerNorm(256), mlp(256, 512, 256)), torch.randn(6, 256)
    q = quantize(model, x[:1])
    gq.save(q, tmp_path / "model.pt", portable=True)
    torch.save(x, tmp_path / "x")
    code = """if True:
        import sys, torch
        load = getattr(torch.jit, "load", None) or torch.jit._serialization.load
        model = load("model.pt")
        assert "graph_quant::" not in str(model.inlined_graph) and "graph_quant" not in sys.modules
        torch.save(model(torch.load("x")), "y")"""
    run_python(code, cwd=tmp_path)
    assert relative_error(torch.load(tmp_path / "y"), model(x)) <= relative_error(q(x), model(x))
    assert (tmp_path / "model.pt").stat().st_size < 0.3 * 4 * 2 * 256 * 512


def test_a_portable_program(q, tmp_path):
    gq.save(q, tmp_path / "model.pt2", portable=True)
    loaded, x = gq.load(tmp_path / "model.pt2"), torch.randn(3, 256)
    assert "graph_quant." not in loaded.code
    assert_close(loaded(x), q(x))


def test_native_torchscript_cannot_become_portable(q):
    with pytest.raises(gq.GraphQuantError, match="already TorchScript"):
        reloaded(gq.to_torchscript(q), portable=True)


def test_a_program_keeps_the_guard_on_size_one(tmp_path):
    model = Net(lambda m, x: m.fc(x) * (2 if x.shape[0] == 1 else 1), fc=nn.Linear(8, 8))
    gq.save(gq.quantize(model, (torch.randn(3, 8),)), tmp_path / "model.pt2")
    loaded, x = gq.load(tmp_path / "model.pt2"), torch.randn(5, 8)
    assert_close(loaded(x), model(x))
    with pytest.raises(RuntimeError, match=r"shape\[0\] != 1"):
        loaded(x[:1])


def test_the_users_own_export(quantize, tmp_path):
    x = torch.randn(4, 32)
    q = quantize(mlp(), x)
    program = torch.export.export(q, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    gq.save(program, tmp_path / "model.pt2")
    assert_same_bits(gq.load(tmp_path / "model.pt2")(x[:3]), q(x[:3]))


def test_torch_compile(quantize):
    model = nn.Sequential(nn.LayerNorm(32), mlp())
    q = quantize(model, torch.randn(1, 32))
    compiled = torch.compile(q, fullgraph=True, backend="aot_eager")
    for rows in (3, 5, 1):
        x = torch.randn(rows, 32)
        assert_same_bits(compiled(x), q(x))


class WithOptions(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(32, 32)

    def forward(self, x, before=None, gain=2.0, after=None, **others):
        y = self.fc(x if before is None else x + before) * gain
        return y if after is None else y - after


@pytest.mark.parametrize("names", [["after"], ["extra"], ["extra", "after"], ["after", "before"]])
def test_a_call_may_skip_parameters(names, tmp_path):
    model, x = WithOptions().eval(), torch.randn(3, 32)
    keywords = {name: torch.randn(3, 32) for name in names}
    for form in every_form(gq.quantize(model, x, keywords), tmp_path):
        assert_close(form(x, **keywords), model(x, **keywords))


def test_a_weight_that_is_read_both_ways_loads_in_both_forms_whatever_fusing_reorders(tmp_path):
    def forward(m, x):
        transposed = x @ m.a.weight
        return m.b(m.a(x).tanh()).relu() + transposed

    model, x = Net(forward, a=nn.Linear(32, 32), b=nn.Linear(32, 32)), torch.randn(3, 32)
    gq.save(q := gq.quantize(model, x), tmp_path / "model.safetensors")
    loaded = gq.load(tmp_path / "model.safetensors", model=model)
    assert not gq.summary(loaded).left_in_float
    assert_same_bits(loaded(x), q(x))
