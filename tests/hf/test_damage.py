"""A folder's checksums, which loading and `inspect` verify."""

import json
import shutil

import pytest
from tiny_models import tiny

import graph_quant as gq
import graph_quant.hf
from graph_quant.cli import main


@pytest.fixture
def q(tmp_path):
    quantized = gq.quantize_dynamic(tiny("llama")[0])
    quantized.save_pretrained(tmp_path / "model", max_shard_size="60KB")
    return quantized


def shard_of(folder, key):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    return folder / index["weight_map"][key]


def flip_a_bit(file, key):
    data = bytearray(file.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    data[start + json.loads(data[8:start])[key]["data_offsets"][0]] ^= 1
    file.write_bytes(data)


def assert_refused(q, folder, capsys, *causes):
    with pytest.raises((gq.GraphQuantError, FileNotFoundError)) as refusal:
        type(q).from_pretrained(folder)
    capsys.readouterr()
    assert main(["inspect", str(folder)]) == 1
    for message in (str(refusal.value), capsys.readouterr().err):
        assert all(cause in message for cause in causes), message


@pytest.mark.parametrize(
    "key", ["lm_head.weight.scale", "lm_head.weight.codes", "model.norm.weight", "lm_head.weight"]
)
def test_one_flipped_bit(q, tmp_path, capsys, key):
    file = shard_of(tmp_path / "model", key)
    flip_a_bit(file, key)
    assert_refused(q, tmp_path / "model", capsys, file.name, key)


@pytest.mark.parametrize("harm", ["missing", "truncated", "from another save", "renamed tensor"])
def test_a_harmed_shard(q, tmp_path, capsys, harm):
    file = shard_of(tmp_path / "model", "model.norm.weight")
    cause = file.name
    if harm == "missing":
        file.unlink()
    elif harm == "truncated":
        file.write_bytes(file.read_bytes()[:-1])
    elif harm == "renamed tensor":
        file.write_bytes(
            file.read_bytes().replace(b'"model.norm.weight":', b'"model.norm.veight":')
        )
        cause = "model.norm.weight"
    else:
        other = gq.quantize_dynamic(tiny("llama")[0])
        other.save_pretrained(tmp_path / "other", max_shard_size="60KB")
        shutil.copy(tmp_path / "other" / file.name, file)
    assert_refused(q, tmp_path / "model", capsys, cause)


def test_an_edited_config_still_loads_and_inspect_names_it(q, tmp_path, capsys):
    config = tmp_path / "model" / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_length": 9}))
    assert type(q).from_pretrained(tmp_path / "model").generation_config.max_length == 9
    assert main(["inspect", str(tmp_path / "model"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["changed_files"] == [config.name]
