"""The command takes the model that was named, or none."""

import json
import shutil

import pytest
import torch
import transformers
from fake_hub import fake_hub
from tiny_models import tiny, tokenizer

import graph_quant as gq
import graph_quant.hf
from helpers import assert_same_bits

IDS = torch.tensor([[5, 6, 7]])
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

open("mark", "w").close()
"""


def saved(name, folder, **changes):
    model = tiny(name)[0]
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return model


@pytest.mark.parametrize("name", ["some/model", "mirrored/model"])
@pytest.mark.slow
def test_a_revision(command, tmp_path, name):
    models = {branch: saved("llama", tmp_path / branch) for branch in ("main", "older")}
    with fake_hub(tmp_path / "cache", {branch: tmp_path / branch for branch in models}):
        assert command(f"quantize {name} -o out/ --revision older")[0] == 0
        status, _, err = command(f"quantize {name} -o other/ --revision lost")
    assert (status, "Revision" in err or "404" in err) == (1, True)
    expected = gq.quantize_dynamic(models["older"], gq.Config())
    assert_same_bits(type(expected).from_pretrained("out")(IDS), expected(IDS))
    assert "is on this machine" in command("quantize main -o out/ --revision older")[2]


@pytest.mark.parametrize("file", ["modules.json", "1_Pooling/config.json", "tokenizer_config.json"])
def test_a_file_that_the_hub_fails_to_give_is_not_taken_for_absent(command, tmp_path, file):
    from sentence_transformers import SentenceTransformer

    saved("bert", tmp_path / "bert")
    SentenceTransformer("bert", device="cpu").save("float", create_model_card=False)
    with fake_hub(tmp_path / "cache", {"main": tmp_path / "float"}, lambda x: x.endswith(file)):
        status, _, err = command("quantize some/model -o out/")
    assert (status, file in err, (tmp_path / "out").exists()) == (1, True, False)


@pytest.mark.parametrize("file", ["tokenizer.json", "added_tokens.json", "generation_config.json"])
def test_no_tokenizer_or_setting_is_lost_to_a_failing_hub(command, tmp_path, file):
    saved("llama", tmp_path / "float")
    (tmp_path / "float" / "added_tokens.json").write_text("{}")
    with fake_hub(tmp_path / "cache", {"main": tmp_path / "float"}, lambda x: x.endswith(file)):
        status, _, err = command("quantize some/model -o out/")
    assert (status, file in err, (tmp_path / "out").exists()) == (1, True, False)


def test_a_cached_model_needs_no_hub(command, tmp_path):
    saved("bert", tmp_path / "float")
    for is_down in (lambda _: False, lambda _: True):
        with fake_hub(tmp_path / "cache", {"main": tmp_path / "float"}, is_down):
            assert command("quantize some/model -o out/")[0] == 0


def test_a_tokenizer_without_its_vocabulary_is_refused(command, tmp_path):
    saved("bert", tmp_path / "model")
    (tmp_path / "model" / "tokenizer.json").unlink()
    status, _, err = command("quantize model -o out/")
    assert (status, "knows no word" in err) == (1, True)


@pytest.mark.parametrize("architectures", [["FutureForSequenceClassification"], None])
def test_a_head_is_never_dropped(command, tmp_path, architectures):
    saved("distilbert", tmp_path / "model", architectures=architectures)
    status, _, err = command("quantize model -o out/")
    assert (status, "name the right class" in err) == (1, True)


def test_a_models_own_code_runs_only_with_trust_code(command, tmp_path, monkeypatch):
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    changes = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": classes}
    saved("llama", tmp_path / "model", **changes)
    (tmp_path / "model" / "own.py").write_text(OWN_CODE)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "x"))
    status, _, err = command("quantize model -o out/")
    assert (status, "--trust-code" in err, (tmp_path / "mark").exists()) == (1, True, False)
    assert command("quantize model -o out/ --trust-code")[0] == 0
    shutil.rmtree("model")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)
    assert (type(loaded).__name__, bool(gq.summary(loaded).quantized)) == ("OwnForCausalLM", True)
