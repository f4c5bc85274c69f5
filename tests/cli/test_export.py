"""The program that `quantize` and `export` write into a folder."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from saved_programs import PROGRAM, STORED, description_of
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Transformer
from tiny_models import tiny

import graph_quant.hf  # noqa: F401
import graph_quant_runtime as runtime
from graph_quant_runtime.language_model import LanguageModel
from helpers import files_of
from tools.make_program_fixtures import TEXTS, quantized, save_encoder


def test_quantize_writes_a_program_over_the_folders_weights(command):
    save_encoder(Path("float"), "BertForSequenceClassification", num_labels=3)
    status, out, _ = command("quantize float -o out/ --floor 5")
    assert (status, "load('out') runs this classifier without torch" in out) == (0, True)
    assert runtime.load("out").predict(TEXTS).shape == (3, 3)
    weights = description_of(Path("out", PROGRAM).read_bytes())["weights"]
    assert {x["file"] for x in weights if x["dtype"] == "int8"} == {"model.safetensors"}
    assert "program: classifier" in command("inspect out")[1]
    assert command("quantize float -o out/ --floor 5 --no-program")[0] == 0
    assert not Path("out", PROGRAM).exists()
    assert "program: none" in command("inspect out")[1]


def test_quantize_writes_a_file_that_inspect_opens(command):
    assert command("quantize factories:good -o model.gq")[0] == 0
    assert runtime.load("model.gq")([[0.5] * 32]).shape == (1, 16)
    assert json.loads(command("inspect model.gq --json")[1])["kind"] == "program"
    assert "cannot be portable" in command("quantize factories:good -o model.gq --portable")[2]


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_later_save_removes_the_program_and_export_adds_one(command, has_manifest):
    shutil.copytree(STORED / "chat", "out")
    if not has_manifest:
        Path("out/graph_quant_files.json").unlink()
    assert command("export out --context 40")[0] == 0
    assert runtime.load("out").part(LanguageModel).limits.context == 40
    model = transformers.AutoModelForCausalLM.from_pretrained("out")
    model.model.norm.weight.data *= -1
    model.save_pretrained("out")
    assert not Path("out", PROGRAM).exists()
    assert command("export out")[0] == 0
    old, new = (next(runtime.load(x).generate([5, 6])) for x in (STORED / "chat", "out"))
    assert old != new


def test_a_later_save_of_an_embedder_removes_the_program(command):
    shutil.copytree(STORED / "embedder", "out")
    SentenceTransformer("out", device="cpu").save("out", create_model_card=False)
    assert not Path("out", PROGRAM).exists()


def test_where_there_can_be_none_the_command_says_why(command):
    tiny("vit")[0].save_pretrained("float")
    status, out, _ = command("quantize float -o out/")
    assert (status, "no program for the runtime, since a ViTModel is no" in out) == (0, True)
    quantized(tiny("distilbert")[0]).save_pretrained("bare")
    for folder, cause in [
        ("out", "-o model.gq"),
        ("bare", "no tokenizer"),
        ("float", "holds no quantized model"),
        ("missing", "is no folder"),
    ]:
        before = files_of(Path(folder)) if folder != "missing" else None
        status, _, error = command(f"export {folder}")
        assert (status, cause in error) == (1, True)
        assert before is None or files_of(Path(folder)) == before


def test_a_program_that_differs_from_the_library_is_not_kept(command, monkeypatch):
    shutil.copytree(STORED / "embedder", "out", ignore=shutil.ignore_patterns(PROGRAM))
    preprocess, encode = Transformer.preprocess, SentenceTransformer.encode
    with monkeypatch.context() as patch:
        patch.setattr(
            Transformer,
            "preprocess",
            lambda self, texts, **more: preprocess(self, [x[:40] for x in texts], **more),
        )
        assert "prepares a text in a way" in command("export out")[2]
    monkeypatch.setattr(SentenceTransformer, "encode", lambda *x, **y: encode(*x, **y)[::-1])
    assert "other results than its library" in command("export out")[2]
    assert not Path("out", PROGRAM).exists()


def test_a_classifier_with_a_decoder_is_quantized_even_if_it_has_no_program(command):
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 14}
    config = transformers.BartConfig(pad_token_id=0, bos_token_id=2, eos_token_id=3, **sizes)
    save_encoder(Path("float"))
    transformers.BartForSequenceClassification(config).save_pretrained("float")
    assert command("quantize float -o out/ --floor 5")[0] == 0
