"""Only what graph-quant wrote is replaced."""

import errno
import gzip
import json
import os
import shutil
import zipfile

import pytest
import safetensors.torch
import torch
from tiny_models import tiny, tokenizer

import graph_quant as gq
from graph_quant._support.compat import torch_script
from helpers import files_of, mlp
from tools.make_fixtures import FIXTURES

WRITERS = {
    "weights.safetensors": lambda path: safetensors.torch.save_model(mlp(), str(path)),
    "state.pt": lambda path: torch.save(mlp().state_dict(), path),
    "old_state.pt": lambda path: torch.save({}, path, _use_new_zipfile_serialization=False),
    "scripted.pt": lambda path: torch_script.jit_save(torch_script.jit_script(mlp()), str(path)),
    "script.py": lambda path: path.write_text("import torch"),
    "packed.pt": lambda path: path.write_bytes(gzip.compress(b"weights" * 100)),
    "llama.pt": lambda path: path.write_bytes(b"GGUF\3\0\0\0" + bytes(100)),
    "half.pt": lambda path: (torch.save(mlp().state_dict(), path), os.truncate(path, 2000)),
    "notes.onnx": lambda path: path.write_text("\n not a model"),
    "notes.safetensors": lambda path: path.write_text("not a model"),
    "backup.pt": lambda path: zip_with(path, "backup/graph_quant.json"),
}


def zip_with(path, name):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(name, "{}")


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_from_elsewhere_is_not_replaced(tmp_path, name):
    WRITERS[name](tmp_path / name)
    (tmp_path / f"link_to_{name}").symlink_to(name)
    before = files_of(tmp_path)
    for path in before:
        with pytest.raises(gq.GraphQuantError, match="did not write it"):
            gq.save(gq.quantize_dynamic(mlp()), tmp_path / path)
    assert files_of(tmp_path) == before


@pytest.mark.parametrize("shards", ["50KB", "1GB"])
def test_a_float_models_folder_is_not_saved_over(tmp_path, shards):
    model = tiny("llama")[0]
    model.save_pretrained(tmp_path, max_shard_size=shards)
    before = files_of(tmp_path)
    with pytest.raises(gq.GraphQuantError, match="did not write it"):
        gq.quantize_dynamic(model).save_pretrained(tmp_path)
    assert files_of(tmp_path) == before


def test_a_float_model_that_was_saved_over_ours_is_kept(tmp_path):
    model = tiny("llama")[0]
    gq.quantize_dynamic(model).save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    before = files_of(tmp_path)
    with pytest.raises(gq.GraphQuantError, match="did not write it"):
        gq.quantize_dynamic(model).save_pretrained(tmp_path)
    assert files_of(tmp_path) == before


def test_a_tokenizer_and_another_variant_stay(tmp_path):
    model = tiny("llama")[0]
    tokenizer().save_pretrained(tmp_path)
    gq.quantize_dynamic(model).save_pretrained(tmp_path, variant="other")
    others = {
        name: x for name, x in files_of(tmp_path).items() if "token" in name or "other" in name
    }
    for shards in ("50KB", "1GB"):
        gq.quantize_dynamic(model).save_pretrained(tmp_path, max_shard_size=shards)
    assert others.items() <= files_of(tmp_path).items()
    assert len([*tmp_path.glob("*.safetensors")]) == 2


def test_a_folder_from_before_there_were_manifests_is_replaced(tmp_path):
    shutil.copytree(FIXTURES / "v2" / "features" / "llama", tmp_path, dirs_exist_ok=True)
    model = tiny("gpt2")[0]
    gq.quantize_dynamic(model).save_pretrained(tmp_path)
    assert gq.summary(type(model).from_pretrained(tmp_path)).quantized
    assert [path.name for path in tmp_path.glob("model*")] == ["model.safetensors"]


def test_a_manifest_cannot_name_a_file_outside_its_folder(tmp_path):
    from graph_quant.files.storage import folders, ownership

    (tmp_path / "mine.txt").write_text("mine")
    (folder := tmp_path / "model").mkdir()
    checksum = ownership.file_checksum(tmp_path / "mine.txt")
    ownership.write_manifest(
        folder, {"../mine.txt": checksum, str(tmp_path / "mine.txt"): checksum}
    )
    with folders.staging(folder) as staged:
        (staged / "new.txt").write_text("new")
        folders.commit(staged, folder)
    assert (tmp_path / "mine.txt").read_text() == "mine"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "changes"),
    [("generation_config.json", {"max_length": 9}), ("config.json", {"rms_norm_eps": 0.5})],
)
def test_an_edit_is_refused_by_name_unless_the_save_writes_the_same(tmp_path, name, changes):
    q = gq.quantize_dynamic(tiny("llama")[0])
    q.save_pretrained(tmp_path)
    edit(tmp_path / name, **changes)
    before = files_of(tmp_path)
    with pytest.raises(gq.GraphQuantError, match=f"{name} would be lost"):
        q.save_pretrained(tmp_path)
    assert files_of(tmp_path) == before
    type(q).from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert changes.items() <= json.loads((tmp_path / name).read_text()).items()
    # The file is ours again.
    q.save_pretrained(tmp_path)


def test_another_file_in_the_place_of_our_weights_is_kept(tmp_path):
    q = gq.quantize_dynamic(tiny("llama")[0])
    q.save_pretrained(tmp_path)
    WRITERS["llama.pt"](tmp_path / "model.safetensors")
    with pytest.raises(gq.GraphQuantError, match=r"model\.safetensors would be lost"):
        q.save_pretrained(tmp_path)


@pytest.mark.parametrize("function", ["chown", "chmod", "fsync"])
@pytest.mark.parametrize("code", [errno.EINVAL, errno.EPERM, errno.ENOTSUP])
def test_a_mount_that_refuses_a_call_is_saved_to(tmp_path, monkeypatch, function, code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    q = gq.quantize_dynamic(tiny("llama")[0])
    monkeypatch.setattr(os, function, refuse, raising=False)
    for _ in range(2):
        q.save_pretrained(tmp_path / "folder")
        gq.save(q, tmp_path / "model.safetensors")
    assert gq.summary(type(q).from_pretrained(tmp_path / "folder")).quantized
