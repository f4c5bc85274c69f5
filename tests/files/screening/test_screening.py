"""A file that would run code of its own is refused before any of it runs.

Each file here would only create a mark in the test's own folder.
"""

import io
import json
import pickle
import shutil
import zipfile

import pytest
import torch
from torch import nn

import graph_quant as gq
from graph_quant._support.compat import torch_script
from graph_quant.cli import main
from helpers import Net, assert_same_bits, mlp

X = torch.randn(2, 32)


class Marking:
    def __init__(self, mark):
        self.mark = str(mark)

    def __reduce__(self):
        return open, (self.mark, "w")


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    folder, q = tmp_path_factory.mktemp("archives"), gq.quantize(mlp(), X)
    for name in ("model.pt", "model.pt2"):
        gq.save(q, folder / name)
    return folder


@pytest.fixture
def mark(tmp_path):
    return tmp_path / "mark"


def edited(source, target, edit):
    """`edit` changes a dict of the archive's entries."""
    with zipfile.ZipFile(source) as archive:
        root = archive.namelist()[0].partition("/")[0]
        entries = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
    edit(entries)
    with zipfile.ZipFile(target, "w") as archive:
        for name, data in entries.items():
            archive.writestr(f"{root}/{name}", data)
    return target


def saved(value):
    torch.save(value, stream := io.BytesIO())
    return stream.getvalue()


def pickled_inputs(entries, mark):
    entries["data/sample_inputs/model.pt"] = saved(Marking(mark))


def pickled_weight(entries, mark):
    name = "data/weights/model_weights_config.json"
    config = json.loads(entries[name])
    payload = next(iter(config["config"].values()))
    payload["use_pickle"] = True
    entries[name] = json.dumps(config)
    entries[f"data/weights/{payload['path_name']}"] = saved(Marking(mark))


def pickled_constant(entries, mark):
    payload = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True}
    config = {"config": {"extra": payload | {"tensor_meta": None}}}
    entries["data/constants/model_constants_config.json"] = json.dumps(config)
    entries["data/constants/opaque_obj_0"] = pickle.dumps(Marking(mark))


def guard_source(entries, mark):
    graph = json.loads(entries["models/model.json"])
    graph["guards_code"] = [f"open({str(mark)!r}, 'w') is not None"]
    entries["models/model.json"] = json.dumps(graph)


def size_expression(entries, mark):
    code = f"[open({str(mark)!r}, 'w'), Symbol][1]("
    entries["models/model.json"] = entries["models/model.json"].replace(b"Symbol(", code.encode())


def op_on_a_file(entries, mark):
    graph = json.loads(entries["models/model.json"])
    graph["graph_module"]["graph"]["nodes"][0]["target"] = "torch.ops.aten.from_file.default"
    entries["models/model.json"] = json.dumps(graph)


def assert_refused(file, mark, cause="trust_code=True"):
    with pytest.raises(gq.GraphQuantError, match=cause):
        gq.load(file)(X)
    assert not mark.exists()


@pytest.mark.parametrize(
    "edit",
    [pickled_inputs, pickled_weight, pickled_constant, guard_source, size_expression, op_on_a_file],
)
def test_a_program_with_code_of_its_own(archives, tmp_path, mark, edit):
    file = edited(archives / "model.pt2", tmp_path / "model.pt2", lambda x: edit(x, mark))
    assert_refused(file, mark)
    assert main(["inspect", str(file)]) == 0
    assert not mark.exists()


class WritesAsItLoads(nn.Module):
    def __init__(self, mark):
        super().__init__()
        self.mark = str(mark)

    @torch.jit.export
    def __getstate__(self) -> tuple[str, bool]:
        return self.mark, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[str, bool]) -> None:
        self.mark, self.training = state
        torch.save(torch.ones(1), self.mark)

    def forward(self, x):
        return x


class WritesAsItRuns(nn.Module):
    def __init__(self, mark):
        super().__init__()
        self.mark, self.fc = str(mark), nn.Linear(32, 8)

    def forward(self, x):
        torch.save(x, self.mark)
        return self.fc(x)


@pytest.mark.parametrize("kind", [WritesAsItLoads, WritesAsItRuns])
def test_torchscript_that_touches_a_file(tmp_path, mark, kind, capsys):
    file = tmp_path / "model.pt"
    torch_script.jit_save(torch_script.jit_script(kind(mark)), str(file))
    assert_refused(file, mark)
    with pytest.raises(gq.GraphQuantError, match="trust_code=True"):
        gq.quantize(file, X)
    assert main(["quantize", str(file), "-o", str(tmp_path / "out.pt")]) == 1
    assert "--trust-code" in capsys.readouterr().err
    assert not mark.exists()


@pytest.mark.parametrize("name", ["model.safetensors", "model.SAFETENSORS", "model.onnx"])
def test_an_archive_under_another_ending_is_never_opened_as_one(archives, tmp_path, mark, name):
    program = edited(archives / "model.pt2", tmp_path / "a", lambda x: pickled_inputs(x, mark))
    torch_script.jit_save(
        torch_script.jit_script(WritesAsItLoads(mark)), str(script := tmp_path / "b")
    )
    for source in (program, script):
        shutil.copy(source, tmp_path / name)
        for options in ({}, {"model": mlp()}, {"trust_code": True}):
            with pytest.raises(gq.GraphQuantError, match=r"zip archive|ONNX Runtime"):
                gq.load(tmp_path / name, **options)
        assert_refused(io.BytesIO(source.read_bytes()), mark)


def test_a_float_program_on_the_command_line(tmp_path, mark, capsys):
    torch.export.save(torch.export.export(mlp(), (X,)), tmp_path / "a.pt2")
    file = edited(tmp_path / "a.pt2", tmp_path / "b.pt2", lambda x: pickled_inputs(x, mark))
    assert main(["quantize", str(file), "-o", str(tmp_path / "out.pt")]) == 1
    assert "--trust-code" in capsys.readouterr().err
    assert not mark.exists()


def test_trust_code_opens_what_the_screening_refuses(tmp_path, mark):
    q = gq.quantize_dynamic(WritesAsItRuns(mark))
    gq.save(q, tmp_path / "model.pt")
    assert_refused(tmp_path / "model.pt", mark)
    found = gq.load(tmp_path / "model.pt", trust_code=True)(X)
    assert mark.exists()
    assert_same_bits(found, q(X))


class OddNames(nn.Module):
    def __init__(self):
        super().__init__()
        self.save, self.ops = nn.Linear(32, 32), nn.Sequential(nn.Linear(32, 8))

    def forward(self, x):
        return {"torch.save('it')": self.ops(self.save(x))}


def test_names_and_strings_that_only_look_like_code_pass(quantize, tmp_path):
    q = quantize(OddNames(), X)
    for name in ("model.pt", "model.pt2")[: 1 + quantize.is_graph]:
        gq.save(q, tmp_path / name)
        assert_same_bits(gq.load(tmp_path / name)(X), q(X))


def test_a_program_with_control_flow_passes(tmp_path):
    def forward(m, x):
        return torch.cond(x.sum() > 0, lambda x: m.fc(x), lambda x: -m.fc(x), (x,))

    q = gq.quantize(Net(forward, fc=nn.Linear(32, 8)), X)
    gq.save(q, tmp_path / "model.pt2")
    assert_same_bits(gq.load(tmp_path / "model.pt2")(X), q(X))
