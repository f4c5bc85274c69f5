import codecs
import json

import pytest
import torch
from tiny_models import tiny, tokenizer

import graph_quant as gq
from graph_quant.cli import main
from graph_quant.cli.hugging_face import load_model
from graph_quant.cli.text import read_samples
from graph_quant.ops import native
from helpers import assert_same_bits, mlp

FACTORIES = """
import torch
from helpers import mlp

def good():
    return mlp(), (torch.randn(1, 32),)

def without_inputs():
    return mlp()
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "factories.py").write_text(FACTORIES)

    def run(line):
        capsys.readouterr()
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_a_factory(command):
    status, out, err = command("quantize factories:good -o model.pt --skip 2 --weights uint8")
    assert status == 0
    assert "saving" in err
    for text in ("layers quantized: 1", "2: skipped", "MB after", "dB SQNR", "speed-up: "):
        assert text in out
    assert gq.load("model.pt")(torch.randn(3, 32)).shape == (3, 16)
    status, out, _ = command("inspect model.pt")
    for text in ("format version: 2", gq.__version__, '"weights": "uint8"', "0 (linear"):
        assert text in out


def test_an_exported_program_to_a_portable_file(command):
    torch.export.save(torch.export.export(mlp(), (torch.randn(2, 32),)), "float.pt2")
    assert command("quantize float.pt2 -o model.pt --portable")[0] == 0
    assert "TorchScript, portable" in command("inspect model.pt")[1]


@pytest.mark.slow
def test_a_folder_with_data_a_config_tuning_and_a_report(command, tmp_path):
    tiny("bert")[0].save_pretrained("bert")
    tokenizer().save_pretrained("bert")
    (tmp_path / "data.txt").write_text("a good film\r\n\r\nthe café was bad\r\n", "utf-16")
    (tmp_path / "config.json").write_text(gq.Config(weights="uint4").to_json(), "utf-8-sig")
    options = "--data data.txt --config config.json --min-sqnr 30 --report report.json"
    status, out, _ = command(f"quantize bert -o model.pt2 {options}")
    assert status == 0
    assert "on 2 sample(s)" in out
    assert json.loads((tmp_path / "report.json").read_text())["outputs"][0]["sqnr_db"] >= 30
    assert gq.summary(gq.load("model.pt2")).config["overrides"]


@pytest.mark.parametrize("name", ["gpt2", "t5", "vit", "whisper"])
@pytest.mark.slow
def test_inputs_are_made_for_other_kinds_of_model(command, tmp_path, name):
    tiny(name)[0].save_pretrained(name)
    assert command(f"quantize {name} -o model.pt --report report.html")[0] == 0
    assert "<svg" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required"),
        ("quantize factories:good", "-o"),
        ("quantize factories:good -o m.pt --weights int3", "int3"),
        ("quantize factories:good -o missing/m.pt", "folder is missing"),
        ("quantize factories:good -o m.pt --config missing.json", "missing.json"),
        ("quantize factories:good -o m.pt --data factories.py", "Hugging Face"),
        ("quantize factories:missing -o m.pt", "no attribute 'missing'"),
        ("quantize factories:without_inputs -o m.pt", "(model, example_args)"),
        ("quantize missing.pt2 -o m.pt", "no such file"),
        ("quantize same.pt2 -o same.pt2", "overwritten"),
        ("quantize . -o m.pt", "as a Hugging Face model"),
        ("inspect factories.py", "not a graph-quant file"),
    ],
)
def test_a_mistake_gets_one_line(command, tmp_path, line, cause):
    status, out, err = command(line)
    assert status != 0
    assert (out, len(err.splitlines())) == ("", 1)
    assert cause in err
    assert not (tmp_path / "m.pt").exists()


def test_info(command):
    _, out, _ = command("info")
    assert f"kernel path: {native.current_path()}\n" in out
    assert f"library: {native.library_file or 'none'}\n" in out


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", " \n\n \n"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_text_however_it_was_saved(tmp_path, encoding, ending):
    samples = ["the café", "naïve 日本語 text"]
    (tmp_path / "data").write_bytes((ending.join(samples) + ending).encode(encoding))
    assert read_samples(tmp_path / "data") == samples


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"ok\ncaf\xe9\n", "line 2"), (codecs.BOM_UTF8 + b"\n", "no text"), (bytes(8), "not a text")],
)
def test_text_that_cannot_be_read(tmp_path, data, cause):
    (tmp_path / "data").write_bytes(data)
    with pytest.raises(gq.GraphQuantError, match=cause):
        read_samples(tmp_path / "data")


@pytest.mark.parametrize(
    ("text", "cause"),
    [("one film\nthe\0other film\n", "line 2: a NUL"), ("ok\n" + "long " * 30_000, "line 2: over")],
)
def test_a_stray_nul_or_a_huge_line_is_named(tmp_path, text, cause):
    for ending in ("", "\n"):
        (tmp_path / "data").write_text(text + ending)
        with pytest.raises(gq.GraphQuantError, match=cause):
            read_samples(tmp_path / "data")


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def test_a_checkpoint_that_does_not_fit_its_class(command, tmp_path):
    tiny("bert")[0].save_pretrained("bert")
    edit_config(tmp_path / "bert", architectures=["BertForSequenceClassification"])
    status, _, err = command("quantize bert -o model.pt")
    assert (status, "classifier.weight" in err) == (1, True)


def test_float32_weights_are_not_rounded_to_the_configs_dtype(tmp_path):
    model = tiny("bert")[0]
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, dtype="bfloat16")
    assert_same_bits(load_model(str(tmp_path)).state_dict(), model.state_dict())
