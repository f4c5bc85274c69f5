"""The command replaces only its own results, and never an input."""

import pytest
import torch
from tiny_models import tiny, tokenizer

from helpers import files_of


def saved(folder, **options):
    tiny("llama")[0].save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)


@pytest.mark.parametrize(
    "line",
    [
        "quantize model -o model/model.safetensors",
        "quantize model -o model/config.json",
        "quantize model -o model",
        "quantize model -o link.safetensors",
        "quantize sharded -o sharded/model.safetensors",
        "quantize model -o m.pt --report model/config.json",
        "quantize factories.py:good -o factories.py",
        "quantize factories:good -o factories.py",
        "quantize factories:good -o x.pt --data x.pt",
        "quantize factories:good -o samples/x.pt --data samples",
    ],
)
def test_an_input_is_never_written_to(command, tmp_path, line):
    saved("model")
    saved("sharded", max_shard_size="100KB")
    (tmp_path / "link.safetensors").symlink_to("model/model.safetensors")
    (tmp_path / "samples").mkdir()
    for path in ("x.pt", "samples/x.pt"):
        torch.save(torch.randn(4, 32), path)
    before = files_of(tmp_path)
    status, _, err = command(line)
    assert (status, len(err.splitlines())) == (1, 1)
    assert files_of(tmp_path) == before


def test_a_result_in_a_subfolder_does_not_make_its_parent_ours(command, tmp_path):
    saved("model")
    saved("other", max_shard_size="100KB")
    assert command("quantize model -o other/int8/")[0] == 0
    before = files_of(tmp_path)
    status, _, err = command("quantize model -o other/")
    assert (status, "did not write" in err) == (1, True)
    assert files_of(tmp_path) == before


@pytest.mark.slow
def test_what_the_user_added_or_edited_is_kept_and_our_own_stale_files_go(command, tmp_path):
    saved("model")
    (tmp_path / "model" / "chat_template.jinja").write_text("{{ messages }}")
    assert command("quantize model -o out/")[0] == 0
    assert (tmp_path / "out" / "chat_template.jinja").exists()
    (tmp_path / "model" / "chat_template.jinja").unlink()
    (tmp_path / "out" / "vocab.notes").write_text("mine")
    assert command("quantize model -o out/")[0] == 0
    assert not (tmp_path / "out" / "chat_template.jinja").exists()
    assert (tmp_path / "out" / "vocab.notes").read_text() == "mine"
    with (tmp_path / "out" / "tokenizer_config.json").open("a") as edited:
        edited.write("\n\n")
    before = files_of(tmp_path)
    assert "tokenizer_config.json would be lost" in command("quantize model -o out/")[2]
    assert files_of(tmp_path) == before


@pytest.mark.parametrize("output", ["loop", "loop/", "loop/m.pt"])
def test_a_loop_of_links_gets_a_message(command, tmp_path, output):
    (tmp_path / "loop").symlink_to("loop")
    status, _, err = command(f"quantize factories:good -o {output}")
    assert (status, len(err.splitlines()), "symbolic links" in err) == (1, 1, True)
