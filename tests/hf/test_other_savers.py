"""Another library's save either loads again, or is refused and names `gq.save`."""

import sys
import types
from pathlib import Path

import huggingface_hub
import pytest
import sentence_transformers as st
import torch
from fake_hub import fake_hub
from huggingface_hub import PyTorchModelHubMixin
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.modules.tokenizer import WhitespaceTokenizer
from sentence_transformers.sparse_encoder import modules as sparse_modules
from tiny_models import tiny, tokenizer
from torch import nn

import graph_quant as gq
import graph_quant.hf
from helpers import assert_close, assert_same_bits, files_of, run_python

TEXTS = ["a good film", "the film was bad ."]
WORDS = ["pad", "a", "good", "film", "the", "was", "bad"]


def saved(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def embedder(*parts):
    return st.SentenceTransformer(modules=[*parts], device="cpu")


def words():
    table = torch.randn(len(WORDS), 64)
    return modules.WordEmbeddings(WhitespaceTokenizer(WORDS, stop_words=[]), table)


def autoencoded(folder):
    parts = [modules.Transformer(saved(tiny("bert")[0].bert, folder)), modules.Pooling(64)]
    autoencoder = sparse_modules.SparseAutoEncoder(64, 128, k=8, k_aux=8)
    return st.SparseEncoder(modules=[*parts, autoencoder], device="cpu")


EMBEDDERS = {
    "static": lambda _: embedder(modules.StaticEmbedding(tokenizer(), embedding_dim=64)),
    "words": lambda _: embedder(words(), modules.Pooling(64)),
    "words, lstm": lambda _: embedder(words(), modules.LSTM(64, 32), modules.Pooling(64)),
    "words, cnn": lambda _: embedder(words(), modules.CNN(64, 32, [3]), modules.Pooling(32)),
    "splade": lambda folder: st.SparseEncoder(saved(tiny("bert")[0], folder), device="cpu"),
    "autoencoder": autoencoded,
}


def vectors(model):
    return model.encode(TEXTS, convert_to_tensor=True).to_dense()


@pytest.mark.parametrize("spec", [None, gq.Config()], ids=["linears", "all"])
@pytest.mark.parametrize("name", EMBEDDERS)
def test_the_modules_of_sentence_transformers(name, spec, tmp_path):
    model = EMBEDDERS[name](tmp_path / "float")
    q = gq.quantize_dynamic(model, spec)
    try:
        q.save(str(tmp_path / "int8"), create_model_card=False)
    except gq.GraphQuantError as error:
        assert "gq.save" in str(error)
        assert (name == "splade", (tmp_path / "int8").exists()) == (False, False)
    else:
        assert_same_bits(vectors(type(model)(str(tmp_path / "int8"), device="cpu")), vectors(q))
    gq.save(q, tmp_path / "model.safetensors")
    assert_same_bits(vectors(gq.load(tmp_path / "model.safetensors", model=model)), vectors(q))


def test_a_cross_encoder_with_a_layer_that_stays_in_float32(tmp_path):
    import transformers

    config = tiny("t5")[0].config
    config.num_labels, config.decoder_start_token_id, config.eos_token_id = 1, 0, 3
    folder = saved(transformers.T5ForSequenceClassification(config), tmp_path / "float")
    source = st.CrossEncoder(folder, device="cpu", model_kwargs={"dtype": torch.half})
    q = gq.quantize_dynamic(source)
    q.save(str(tmp_path / "int8"), create_model_card=False)
    loaded = st.CrossEncoder(str(tmp_path / "int8"), device="cpu")
    assert {x.dtype for x in loaded.parameters()} == {torch.half, torch.float32}
    for cast in (torch.half, torch.float32):
        models = (m if cast is torch.half else m.float() for m in (loaded, q))
        assert_same_bits(*(m.predict([TEXTS], convert_to_tensor=True) for m in models))


class OnTheHub(nn.Module, PyTorchModelHubMixin):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(32, 32)

    def forward(self, x):
        return self.fc(x)


def prior():
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
    return diffusers.PriorTransformer(**sizes, embedding_dim=32, num_embeddings=3)


@pytest.mark.parametrize("build", [OnTheHub, prior])
def test_a_saver_whose_loader_builds_only_float_models(build, tmp_path):
    model = build()
    q = gq.quantize_dynamic(model)
    with pytest.raises(gq.GraphQuantError, match=r"gq\.save"):
        q.save_pretrained(tmp_path)
    assert not files_of(tmp_path)
    gq.save(q, tmp_path / "model.safetensors")
    loaded = gq.load(tmp_path / "model.safetensors", model=model)
    assert_same_bits(dict(loaded.state_dict()), dict(q.state_dict()))
    model.save_pretrained(tmp_path / "float")


def test_a_failed_upload_leaves_the_local_save(tmp_path):
    model, inputs = tiny("llama")
    q, batch = gq.quantize_dynamic(model), inputs(1, 5)
    hub = fake_hub(tmp_path / "cache", {}, is_down=lambda _: True)
    with hub, pytest.raises(gq.GraphQuantError, match=r"is saved in .*503"):
        q.save_pretrained(tmp_path / "int8", push_to_hub=True, token="none")
    assert_same_bits(type(model).from_pretrained(tmp_path / "int8")(**batch), q(**batch))


@pytest.mark.parametrize(
    "options", [{"visibility": "private"}, {"private": True}, {"resource_group_id": "team"}]
)
def test_every_option_reaches_the_hub_as_for_a_float_model(tmp_path, monkeypatch, options):
    def create_repo(_, name, **given):
        seen.append((name, given))
        return types.SimpleNamespace(repo_id=name)

    def create_commit(_, operations, **given):
        files = {x.path_in_repo: x.path_or_fileobj for x in operations}
        configs.append(Path(files["config.json"]).read_text())
        seen.append((sorted(files), given))

    monkeypatch.setattr(huggingface_hub.HfApi, "create_repo", create_repo)
    monkeypatch.setattr(huggingface_hub.HfApi, "create_commit", create_commit)
    model, seen, configs = tiny("llama")[0], [], []
    given = {"push_to_hub": True, "token": "none", "commit_message": "first", **options}
    with fake_hub(tmp_path / "cache", {"main": tmp_path}):
        model.save_pretrained(tmp_path / "float" / "name", **given)
        gq.quantize_dynamic(model).save_pretrained(tmp_path / "int8" / "name", **given)
    assert seen[2:] == seen[:2]
    assert "import graph_quant.hf" in configs[1]


def test_beside_an_older_transformers_only_the_folder_is_refused(tmp_path, monkeypatch):
    model, inputs = tiny("llama")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.8.1")
    q, batch = gq.quantize_dynamic(model), inputs(1, 5)
    assert_close(q(**batch).logits, model(**batch).logits)
    with pytest.raises(gq.GraphQuantError, match=r"transformers 5\.9 or newer.*gq\.save"):
        q.save_pretrained(tmp_path)


@pytest.mark.slow
def test_beside_transformers_4_nothing_of_its_quantizers_is_imported():
    code = """if True:
        import sys, transformers, graph_quant as gq
        sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, vocab_size=9)
        model = transformers.BertModel(transformers.BertConfig(**sizes))
        sys.modules["transformers"].__version__ = "4.46.3"
        record = gq.summary(gq.quantize_dynamic(model))
        print(bool(record.quantized), "graph_quant.hf" in sys.modules)"""
    assert run_python(code).stdout.split() == ["True", "False"]


@pytest.mark.parametrize("part", ["bert", "bert.encoder.layer.0"])
def test_a_model_of_which_a_part_was_quantized_alone_is_not_saved_as_float(part, tmp_path):
    model, inputs = tiny("bert")
    whole = gq.quantize_dynamic(model, {part})
    model.save_pretrained(tmp_path)
    before = files_of(tmp_path)
    gq.quantize_dynamic(model.get_submodule(part), inplace=True)
    with pytest.raises(gq.GraphQuantError, match="Pass the whole model"):
        model.save_pretrained(tmp_path)
    assert files_of(tmp_path) == before
    whole.save_pretrained(tmp_path / "int8")
    given = inputs(2, 5)
    assert_same_bits(type(model).from_pretrained(tmp_path / "int8")(**given), whole(**given))
