"""Damaged, truncated, newer and outdated files get an error that names the cause."""

import json
import os

import numpy as np
import pytest
from saved_programs import PROGRAM, description_of, parts_of, with_description

import graph_quant as gq
import graph_quant_runtime as runtime
from graph_quant import GraphQuantError
from graph_quant.files.save_load import examine
from tools.make_program_fixtures import TEXTS

OPENERS = (runtime.load, gq.load, examine)


def replace(file, content):
    file.unlink()
    file.write_bytes(content)


def test_every_truncation_and_every_changed_tensor_is_found(stored):
    file = stored / "graph.gq"
    content = file.read_bytes()
    header, data = parts_of(content)
    del header["__metadata__"]
    ends = [len(content) - len(data) + x["data_offsets"][1] - 1 for x in header.values()]
    in_header = [content.index(x) + 3 for x in (b"dynamic_linear", b"parameters")]
    damaged = [content[:size] for size in (0, 5, 8, 100, len(content) - 1)] + [content + b"\0"]
    damaged += [
        content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in ends + in_header
    ]
    for changed in damaged:
        replace(file, changed)
        for opener in OPENERS:
            with pytest.raises(GraphQuantError, match=r"graph\.gq is truncated, damaged"):
                opener(file)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: x.update(version=2), "newer format.*upgrade"),
        (lambda x: x.update(steps=x["steps"].replace(" softmax ", " future ")), "'future'.*newer"),
        (lambda x: x["weights"][0].update(file="../chat/model.safetensors"), "outside its folder"),
        (lambda x: x["weights"][0].update(file="/etc/hostname"), "outside its folder"),
        (lambda x: x["weights"][0].update(shape=[2**40]), "bytes, not"),
    ],
)
def test_a_program_that_this_runtime_must_not_run(stored, change, cause):
    file = stored / "graph.gq"
    change(description := description_of(file.read_bytes()))
    replace(file, with_description(file.read_bytes(), description))
    for opener in OPENERS:
        with pytest.raises(GraphQuantError, match=cause):
            opener(file)


def test_paths_that_hold_no_program(stored):
    if hasattr(os, "mkfifo"):
        os.mkfifo(stored / "pipe.gq")
    else:
        (stored / "pipe.gq").touch()
    for path, cause in [
        (stored / "missing.gq", "cannot read.*(No such file|not f[io]u?nd)"),
        (stored, "has no program; run graph-quant export"),
        (stored / "chat" / "model.safetensors", "holds no program"),
        (stored / "expected.npz", "of another kind"),
        (stored / "pipe.gq", "no regular file"),
        ("a\0b", "null character"),
        (3, "expected a path"),
    ]:
        with pytest.raises(GraphQuantError, match=cause):
            runtime.load(path)
    for threads in (0, -1, 1.5, 2**32):
        with pytest.raises(GraphQuantError, match="threads must be"):
            runtime.load(stored / "graph.gq", threads)


def test_any_change_to_a_folders_weights_is_found_unless_that_is_turned_off(stored):
    file = stored / "embedder" / "model.safetensors"
    content = file.read_bytes()
    header, data = parts_of(content)
    # The program never reads the pooler.
    for name in ("embeddings.LayerNorm.bias", "pooler.dense.bias"):
        at = len(content) - len(data) + header[name]["data_offsets"][0]
        replace(file, content[:at] + b"\1" + content[at + 1 :])
        with pytest.raises(GraphQuantError, match=r"safetensors .* checksum of .* is wrong"):
            runtime.load(file.parent)
        assert runtime.load(file.parent, verify=False).encode(TEXTS).shape == (3, 32)


@pytest.mark.parametrize(
    "name", ["1_Pooling/config.json", "tokenizer.json", "config.json", "adapter_config.json"]
)
def test_settings_that_changed_after_the_export_are_refused(stored, name):
    file = stored / "embedder" / name
    file.write_text(json.dumps({**(json.loads(file.read_text()) if file.exists() else {}), "x": 1}))
    with pytest.raises(GraphQuantError, match=f"{file.name} has changed.*graph-quant export"):
        runtime.load(stored / "embedder")


def test_a_copy_with_other_line_ends_or_only_the_needed_files_works(stored, embedder):
    folder = stored / "embedder"
    for file in folder.rglob("*.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert np.array_equal(runtime.load(folder).encode(TEXTS), embedder.encode(TEXTS))
    (small := stored / "k\u00e4yt\u00e4 \U0001f600").mkdir()
    for name in (PROGRAM, "model.safetensors", "tokenizer.json"):
        (os.link if os.name == "nt" else os.symlink)(folder / name, small / name)
    assert np.array_equal(runtime.load(small).encode(TEXTS), embedder.encode(TEXTS))
    for name in ("tokenizer.json", "model.safetensors"):
        (small / name).unlink()
        with pytest.raises(GraphQuantError, match=f"cannot read .*{name}"):
            runtime.load(small)
