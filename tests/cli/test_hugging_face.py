import json
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image
from tiny_models import tiny, tokenizer

import graph_quant as gq
import graph_quant.hf
from graph_quant.accuracy import metrics
from graph_quant.cli.hugging_face import Pretrained
from graph_quant.cli.repository import Repository
from helpers import assert_close, assert_same_bits


def saved(name, folder=None):
    model = tiny(name)[0]
    model.save_pretrained(folder or name)
    tokenizer().save_pretrained(folder or name)
    return model


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
def test_data_a_config_tuning_and_a_report(command, tmp_path):
    saved("bert")
    (tmp_path / "data.txt").write_text("a good film\r\n\r\nthe café was bad\r\n", "utf-16")
    (tmp_path / "config.json").write_text(gq.Config(weights="uint4").to_json(), "utf-8-sig")
    options = "--data data.txt --config config.json --min-sqnr 30 --report report.json"
    status, out, _ = command(f"quantize bert -o model.pt {options}")
    assert status == 0
    assert "on 2 sample(s)" in out
    assert json.loads((tmp_path / "report.json").read_text())["outputs"][0]["sqnr_db"] >= 30
    assert gq.summary(gq.load("model.pt")).config["overrides"]


@pytest.mark.parametrize("name", ["gpt2", "t5", "vit", "whisper"])
@pytest.mark.slow
def test_on_noise_too_a_result_under_the_floor_is_refused(command, tmp_path, name):
    tiny(name)[0].save_pretrained(name)
    status, out, err = command(f"quantize {name} -o out/ --report report.html --floor 90")
    assert (status, "That is on noise" in err, "loads it" in out) == (1, True, False)
    assert "<svg" in (tmp_path / "report.html").read_text()
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_folder_generates_and_is_replaced_only_by_a_good_one(command, tmp_path):
    model, out = saved("llama"), tmp_path / "out"
    assert command("quantize llama -o out/ --skip-padding")[0] == 0
    generate = transformers.pipeline("text-generation", "out", device="cpu")
    assert generate.model.config.use_cache
    assert generate("a good", max_new_tokens=3)[0]["generated_text"].startswith("a good")
    ids = torch.tensor([[5, 6, 7]])
    assert_same_bits(
        generate.model(ids).logits, gq.quantize_dynamic(model, gq.Config())(ids).logits
    )
    record = json.loads(command("inspect out --json")[1])
    assert (record["source"], record["config"]["skip_padding"]) == ("llama", True)
    assert record["inputs"][0] == {"name": "input_ids", "dtype": "int64", "shape": [None, None]}
    assert "give that folder" in command("inspect out/model.safetensors")[2]

    (out / "notes.md").write_text("mine")
    before = contents(out)
    assert command("quantize llama -o out --weights uint4 --floor 90")[0] == 1
    assert contents(out) == before
    assert command("quantize llama -o out --weights uint8")[0] == 0
    assert contents(out).keys() == before.keys()
    assert contents(out)["model.safetensors"] != before["model.safetensors"]
    assert "did not write" in command("quantize out -o llama")[2]
    assert "quantized already" in command("quantize out -o again/")[2]

    assert command("quantize llama -o m.safetensors")[0] == 0
    assert gq.load("m.safetensors", model=model).generate(ids, max_new_tokens=2).shape == (1, 5)


def test_a_sentence_embedder_keeps_its_modules(command, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense

    saved("bert")
    source = SentenceTransformer("bert", device="cpu")
    source.append(Dense(64, 24))
    source.save("float", create_model_card=False)
    status, out, _ = command("quantize float -o out/")
    assert (status, "sentence_embedding: " in out) == (0, True)
    loaded = SentenceTransformer("out", device="cpu")
    assert gq.summary(loaded).quantized
    assert_close(*(m.encode(["a good film"], convert_to_tensor=True) for m in (loaded, source)))


def test_images_with_their_processor_and_labels(command, tmp_path):
    config = tiny("vit")[0].config
    config.id2label = dict(enumerate("abcdefghijkl"))
    transformers.ViTForImageClassification(config).save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("vit")
    try:
        transformers.AutoImageProcessor.from_pretrained("vit")
    except ImportError:
        pytest.skip("this transformers opens no image processor without torchvision")
    (tmp_path / "pictures").mkdir()
    for name in ("a.PNG", "b.jpg"):
        Image.fromarray(np.random.randint(256, size=(20, 30, 3), dtype="u1")).save(
            f"pictures/{name}"
        )
    assert "on 2 sample(s):" in command("quantize vit -o out/ --data pictures")[1]
    assert transformers.pipeline("image-classification", "out", device="cpu")("pictures/b.jpg")
    out = command("inspect out")[1]
    assert "pixel_values: float32 (*, 3, 16, 16)" in out
    assert "labels: 0=a, 1=b" in out
    assert "takes images" in command("quantize vit -o out/ --data factories.py")[2]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["pt", "pt2", "safetensors"])
def test_a_file_takes_what_its_tokenizer_gives(command, ending):
    config = tiny("distilbert")[0].config
    config.num_labels, config.n_layers = 2, 1
    model = transformers.DistilBertForQuestionAnswering(config).eval()
    model.save_pretrained("qa")
    tokenizer().save_pretrained("qa")
    assert command(f"quantize qa -o m.{ending} --skip-padding")[0] == 0
    loaded = gq.load(f"m.{ending}", model=model if ending == "safetensors" else None)
    inputs = dict(tokenizer()("a film", "the film was good", return_tensors="pt"))
    found = loaded(**inputs)
    assert_close(found, model(**inputs))
    del inputs["token_type_ids"]
    assert_same_bits(loaded(**inputs), found)


def test_a_model_without_a_limit_on_length(command):
    config = transformers.XLNetConfig(vocab_size=20, d_model=32, n_layer=1, n_head=2, d_inner=32)
    transformers.XLNetForSequenceClassification(config).save_pretrained("xlnet")
    tokenizer().save_pretrained("xlnet")
    assert command("quantize xlnet -o out/")[0] == 0


def test_a_checkpoint_that_does_not_fit_its_class(command, tmp_path):
    saved("bert")
    edit_config(tmp_path / "bert", architectures=["BertForSequenceClassification"])
    status, _, err = command("quantize bert -o model.pt")
    assert (status, "classifier.weight" in err) == (1, True)


def without(folder, part):
    path = folder / "model.safetensors"
    kept = {name: x for name, x in safetensors.torch.load_file(path).items() if part not in name}
    safetensors.torch.save_file(kept, path, {"format": "pt"})
    return Pretrained(Repository(str(folder)))


@pytest.mark.parametrize("lacks", ["spare.weight", "order", "unread", "steps"])
def test_a_missing_weight_is_refused_unless_it_is_seen_to_be_harmless(
    tmp_path, monkeypatch, caplog, lacks
):
    class Extended(transformers.BertModel):
        def __init__(self, config):
            super().__init__(config)
            self.spare, self.unread = torch.nn.Linear(2, 2), torch.nn.Parameter(torch.ones(2))
            self.register_buffer("order", torch.tensor([1]))
            self.register_buffer("steps", torch.tensor(3))

        def forward(self, input_ids):
            return super().forward(input_ids)[0] * (self.order % 2)

    # transformers replaces its own module as it loads more of itself.
    monkeypatch.setattr(sys.modules["transformers"], "Extended", Extended, raising=False)
    Extended(tiny("bert")[0].config).save_pretrained(tmp_path)
    pretrained, batch = without(tmp_path, lacks), {"input_ids": torch.tensor([[5, 6]])}
    before = {name: x.nan_to_num() for name, x in pretrained.model.state_dict().items()}
    if lacks in ("unread", "steps"):
        pretrained.check_weights(batch)
        assert f"no weights for {lacks}" in caplog.text
    else:
        with pytest.raises(gq.GraphQuantError, match=lacks):
            pretrained.check_weights(batch)
    assert_same_bits(dict(pretrained.model.state_dict()), before)


def test_float32_weights_are_not_rounded_to_the_configs_dtype(tmp_path):
    model = saved("bert", tmp_path)
    edit_config(tmp_path, dtype="bfloat16")
    loaded = Pretrained(Repository(str(tmp_path))).model
    assert_same_bits(loaded.state_dict(), model.state_dict())


def test_a_share_is_out_of_the_samples_that_are_counted(command, tmp_path):
    saved("distilbert")
    (tmp_path / "data.txt").write_text("".join(f"{'good ' * n}film\n" for n in range(7)))
    line = "quantize distilbert -o out/ --data data.txt --weights int4 --floor=-20 --json"
    counted = []
    original = metrics.Error.add_logits

    def counting(error, expected, found):
        original(error, expected, found)
        counted.append(error)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics.Error, "add_logits", counting)
        result = json.loads(command(line)[1])
    assert counted[0].rows == result["samples"] == 7
