"""Names, casts, damage, permissions and limits, in every kind of file."""

import functools
import io
import os
import pickle
import sys
import zipfile

import pytest
import torch
from torch import fx, nn

import graph_quant as gq
from helpers import (
    ROOT,
    Net,
    assert_close,
    assert_same_bits,
    every_form,
    mlp,
    needs_posix,
    reloaded,
    run_python,
)

EXTENSIONS = [".pt", ".pt2", ".safetensors"]


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, first, second=None, **more):
        return self.fc(first - 2 * second + sum(x * (3 + i) for i, x in enumerate(more.values())))


def test_keywords_in_another_order_than_the_signatures(tmp_path):
    given = {"second": torch.randn(3, 8), "first": torch.randn(3, 8)}
    q = gq.quantize(Keywords(), (), given)
    for form in every_form(q, tmp_path):
        assert_same_bits([form(**given), form(**dict(sorted(given.items())))], [q(**given)] * 2)


def test_any_keyword_name(tmp_path):
    names = ["first", "second", "größe", "class", "a-b", "torch", "str", "x) or exit(", "_0"]
    model, given = Keywords(), {name: torch.randn(3, 8) for name in names}
    q = gq.quantize(model, (), given)
    gq.compare(model, q, [given])
    for form in (*every_form(q, tmp_path), pickle.loads(pickle.dumps(q))):
        assert_close(form(**given), model(**given))


@pytest.mark.parametrize("key", ["it's", 'say "x"', "a\\b\n", "größe", "{0}\x01"])
def test_any_dict_key(key, tmp_path):
    model = Net(lambda m, given: {key: m.fc(given[key])}, fc=nn.Linear(8, 8))
    given = {key: torch.randn(3, 8)}
    for form in every_form(gq.quantize(model, (given,)), tmp_path):
        assert_close(form(given)[key], model(given)[key])


def test_a_returned_string(tmp_path):
    text, x = "it's\n\\", torch.randn(3, 8)
    q = gq.quantize(Net(lambda m, x: (m.fc(x), text), fc=nn.Linear(8, 8)), x)
    assert q(x)[1] == reloaded(q)(x)[1] == text
    with pytest.raises(gq.GraphQuantError, match="returns the string"):
        gq.save(q, tmp_path / "model.pt2")


@pytest.mark.parametrize("extension", EXTENSIONS)
@needs_posix("such names")
def test_a_file_name_that_is_not_utf8(extension, tmp_path):
    path, x = tmp_path / os.fsdecode(b"caf\xe9" + extension.encode()), torch.randn(3, 32)
    gq.save(q := gq.quantize(mlp(), x), path)
    assert_same_bits(gq.load(path, model=mlp() if extension == ".safetensors" else None)(x), q(x))


def test_a_cast_is_refused_or_changes_nothing(tmp_path):
    model, ids = (
        nn.Sequential(nn.Embedding(9, 32), nn.LayerNorm(32), mlp()),
        torch.arange(8).view(2, 4),
    )
    q = gq.quantize(model, ids, config=gq.Config("uint4"))
    for form in (*every_form(q, tmp_path), reloaded(q, portable=True)):
        before = form(ids)
        for cast in (form.half, functools.partial(form.to, torch.bfloat16)):
            with pytest.raises(gq.GraphQuantError, match="cast the float model"):
                cast()
        assert_same_bits(form.float().to("cpu")(ids), before)


def test_a_move_to_another_device_is_refused(quantize):
    x = torch.randn(3, 32)
    q = quantize(nn.Sequential(nn.LayerNorm(32), mlp()), x)
    for form in (q, pickle.loads(pickle.dumps(q)), reloaded(q)):
        with pytest.raises(gq.GraphQuantError, match='device="cpu"'):
            form.to("meta")
        assert_same_bits(form(x), q(x))


def test_a_graph_from_the_passes_pickles():
    graph = gq.passes.normalize(fx.symbolic_trace(mlp()))
    gq.passes.rewrite_linear(gq.passes.insert_choose_qparams(graph))
    x = torch.randn(3, 32)
    assert_same_bits(pickle.loads(pickle.dumps(graph))(x), graph(x))


@pytest.mark.parametrize("extension", EXTENSIONS[:2])
def test_an_entry_that_is_marked_as_a_folder(extension, tmp_path):
    path = tmp_path / f"model{extension}"
    gq.save(gq.quantize(mlp(256, 256), torch.randn(2, 256)), path)
    data = bytearray(path.read_bytes())
    with zipfile.ZipFile(path) as archive:
        name = max(archive.infolist(), key=lambda entry: entry.file_size).filename.encode()
    data[data.rindex(name) - 46 + 38] |= 0x10
    with pytest.raises(gq.GraphQuantError, match="damaged"):
        gq.load(io.BytesIO(data))


@pytest.mark.parametrize(
    ("name", "portable"),
    [("a.pt", False), ("a.pt", True), ("a.pt2", True), ("a.safetensors", False)],
)
def test_no_file_names_a_local_folder(quantize, name, portable, tmp_path):
    q = quantize(nn.Sequential(nn.LayerNorm(32), mlp()), torch.randn(2, 32))
    if name == "a.pt2" and not quantize.is_graph:
        q, portable = torch.export.export(q, (torch.randn(2, 32),)), False
    gq.save(q, tmp_path / name, portable=portable)
    parts = [(tmp_path / name).read_bytes()]
    if name != "a.safetensors":
        with zipfile.ZipFile(tmp_path / name) as archive:
            parts = [archive.read(entry) for entry in archive.namelist()]
    for folder in (ROOT, sys.prefix, tmp_path):
        assert not any(os.fsencode(folder) in part for part in parts)


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_overwriting_keeps_the_owner_and_heeds_read_only(extension, tmp_path):
    q, path = gq.quantize(mlp(), torch.randn(2, 32)), tmp_path / f"model{extension}"
    gq.save(gq.quantize(mlp(), torch.randn(2, 32)), path)
    old = path.read_bytes()
    path.chmod(0o444)
    with pytest.raises(gq.GraphQuantError, match="read-only"):
        gq.save(q, path)
    assert path.read_bytes() == old
    path.chmod(0o640)
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        os.chown(path, 1234, 2345)
    before = path.stat()
    gq.save(q, path)
    assert (path.stat().st_mode, *path.stat()[4:6]) == (before.st_mode, *before[4:6])


def nested(value, levels):
    for _ in range(levels):
        value = [value]
    return value


def test_deep_nesting_gets_a_short_refusal():
    x = torch.randn(2, 8)
    for attempt in (
        lambda: gq.quantize(Net(lambda m, x: x), (nested(x, 900),)),
        lambda: gq.quantize(Net(lambda m, x: nested(x, 900)), x),
        lambda: gq.Config.from_json('{"skip": ' + "[" * 100_000 + "]" * 100_000 + "}"),
        lambda: gq.Config.from_json('{"skip": ' + "[" * 300 + "]" * 300 + "}"),
        lambda: gq.Config(weights=nested("int8", 5000)),
    ):
        with pytest.raises(gq.GraphQuantError, match="32 levels") as refusal:
            attempt()
        assert len(str(refusal.value)) < 200


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_saving_and_loading_with_little_memory(tmp_path):
    code = """if True:
        import resource, sys, torch, graph_quant as gq
        torch.set_num_threads(1)
        def allow(more):
            used = int(open("/proc/self/statm").read().split()[0]) * 4096
            resource.setrlimit(resource.RLIMIT_AS, (used + more, resource.RLIM_INFINITY))
        q = gq.to_torchscript(gq.quantize_dynamic(torch.nn.Linear(8192, 8192)))
        allow(30_000_000)
        gq.save(q, sys.argv[1])
        try:
            gq.load(sys.argv[1])
        except gq.GraphQuantError as error:
            print(error)"""
    assert "not enough memory to load" in run_python(code, tmp_path / "model.pt").stdout
    assert os.listdir(tmp_path) == ["model.pt"]


def test_saving_again_compiles_nothing_new():
    q = gq.quantize(mlp(), torch.randn(2, 32))
    assert len({str(gq.to_torchscript(q)._c._type()) for _ in range(3)}) == 1
