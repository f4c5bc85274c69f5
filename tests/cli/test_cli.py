import argparse
import dataclasses
import json
import warnings

import numpy as np
import pytest
import torch

import graph_quant as gq
from graph_quant import capture
from graph_quant.cli.options import add_arguments, config_from
from graph_quant.ops import native
from helpers import assert_close, calls_of, mlp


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


@pytest.mark.parametrize(
    "ending", ["safetensors", *(pytest.param(x, marks=pytest.mark.slow) for x in ("PT2", "onnx"))]
)
def test_every_format_is_checked_and_describes_itself(command, tmp_path, ending):
    status, out, _ = command(f"quantize {tmp_path}/factories.py:good -o m.{ending} --json")
    result = json.loads(out)
    assert (status, result["written"], result["notes"]) == (0, True, [])
    assert 30 < result["outputs"][0]["sqnr_db"] < 60
    assert result["bytes"]["saved"] == (tmp_path / f"m.{ending}").stat().st_size
    out = command(f"inspect m.{ending}")[1]
    assert "source: factories.py:good\n" in out
    assert "input: float32 (*, 32)" in out


def test_an_exported_program_to_a_portable_file(command):
    torch.export.save(torch.export.export(mlp(), (torch.randn(2, 32),)), "float.pt2")
    status, out, _ = command("quantize float.pt2 -o model.pt --portable")
    assert (status, "only at the example's shape" in out) == (0, True)
    assert "TorchScript, portable" in command("inspect model.pt")[1]


@pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="this torch cannot write one")
def test_a_torchscript_file_is_written_only_after_a_check(command, tmp_path):
    model, x = mlp(), torch.randn(5, 32)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.trace(model, x).save("float.pt")
    np.save("x.npy", x[:3].numpy())
    status, _, err = command("quantize float.pt -o model.pt")
    assert (status, "give --data" in err, (tmp_path / "model.pt").exists()) == (1, True, False)
    status, out, _ = command("quantize float.pt -o model.pt --data x.npy")
    assert (status, "dB SQNR" in out) == (0, True)
    assert_close(gq.load("model.pt")(x), model(x))
    assert "source: float.pt" in command("inspect model.pt")[1]


class FixedBatch(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x):
        return self.layers(x.view(3, 32))

    @torch.jit.export
    def width(self) -> int:
        return 32


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch cannot write one")
def test_a_fixed_size_of_a_module_that_stays_scripted(command):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.script(FixedBatch().eval()).save("float.pt")
    np.save("x.npy", torch.randn(3, 32).numpy())
    assert command("quantize float.pt -o model.pt --data x.npy")[0] == 0
    assert json.loads(command("inspect model.pt --json")[1])["inputs"][0]["shape"] == [3, 32]


@pytest.mark.parametrize("factory", ["cancelling", "cancelling_in_a_batch"])
def test_under_the_floor_nothing_is_replaced(command, tmp_path, factory):
    gq.save(gq.quantize_dynamic(mlp()), "m.pt")
    old = (tmp_path / "m.pt").read_bytes()
    status, out, err = command(f"quantize factories:{factory} -o m.pt --json")
    assert (status, json.loads(out)["written"]) == (1, False)
    for text in ("under the floor of 15 dB", "The worst layers: ", "large (", "--min-sqnr 15"):
        assert text in err
    assert (tmp_path / "m.pt").read_bytes() == old
    assert not [*tmp_path.glob(".*")]


@pytest.mark.parametrize("flags", ["--floor=-40", "--min-sqnr 15"])
def test_the_ways_past_the_floor(command, flags):
    assert command(f"quantize factories:cancelling -o m.pt {flags}")[0] == 0
    assert gq.summary(gq.load("m.pt")).quantized


def test_data_reaches_the_weights_only_when_asked(command):
    torch.save(torch.randn(40, 32) * torch.where(torch.arange(32) < 2, 30, 1), "x.pt")
    results = [
        json.loads(command(f"quantize factories:good -o m.pt {flags}")[1])
        for flags in (f"--data x.pt --json --report r.txt {fit}" for fit in ("", "--fit"))
    ]
    assert [result["samples"] for result in results] == [32, 10]
    first_layers = (next(x for x in result["layers"] if x["name"] == "0") for result in results)
    plain, fitted = (layer["own_sqnr_db"] for layer in first_layers)
    assert fitted > plain + 3


def test_every_setting_has_a_flag():
    flags = """m -o m.pt --weights uint4 --activations group --skip a --no-embeddings --no-fuse
        --group-size 64 --weight-group-size 16 --no-rotate --attention bfloat16 --skip-padding
        --no-probe --int8-share 0.3 --reuse-prompts 9
        --override *.b:weights=int8,weight-group-size=None --override *.b:rotate=True"""
    add_arguments(parser := argparse.ArgumentParser())
    config = config_from(parser.parse_args(flags.split()))
    for setting in dataclasses.fields(config):
        assert getattr(config, setting.name) != getattr(gq.Config(), setting.name)
    assert config.overrides == {
        "*.b": {"weights": "int8", "weight_group_size": None, "rotate": True}
    }


def test_a_result_that_did_nothing_is_an_error(command, tmp_path):
    status, out, _ = command("quantize factories:good -o m.pt --skip * --json")
    assert (status, (tmp_path / "m.pt").exists()) == (1, False)
    assert "no layer was quantized" in json.loads(out)["error"]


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
        ("quantize factories.py -o m.pt", "factories.py:factory"),
        ("quantize factories:good -o m/", "needs a Hugging Face model"),
        ("quantize factories:good -o m.pt --report r.png", "cannot be .png"),
        ("quantize factories:good -o m.pt --fit", "need --data"),
        ("quantize factories:good -o m.pt --data missing", "no such file"),
        ("quantize factories:good -o m.pt --override weights=int8", "is not like"),
        ("quantize factories:good -o m.pt --override 0:bits=4", "no setting 'bits'"),
        ("quantize factories:good -o m.safetensors --portable", "no portable form"),
        ("inspect .", "no graph-quant record"),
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


@pytest.mark.parametrize("factory", ["good", "cancelling"])
def test_data_that_is_all_nan_checks_nothing(command, tmp_path, factory):
    torch.save(torch.full((8, 32 if factory == "good" else 64), torch.nan), "x.pt")
    status, _, err = command(f"quantize factories:{factory} -o m.pt --data x.pt")
    assert (status, "all NaN" in err, (tmp_path / "m.pt").exists()) == (1, True, False)


def test_tuning_quantizing_and_the_report_share_one_capture(command):
    with calls_of(capture, "_capture_anew") as capturing:
        assert command("quantize factories:good -o m.pt --min-sqnr 20 --report r.txt")[0] == 0
    assert capturing.call_count == 1
