"""Models of sentence-transformers that have more than one tower, or more than one vector."""

import copy
import json

import pytest
import sentence_transformers as st
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Router, Transformer
from tiny_models import tiny, tokenizer

import graph_quant as gq
import graph_quant.hf
from helpers import assert_close

TEXTS = ["a good film", "the film was bad ."]
needs_colbert = pytest.mark.skipif(
    not hasattr(st, "MultiVectorEncoder"), reason="this sentence-transformers has no ColBERT"
)


def saved(folder):
    tiny("bert")[0].bert.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.slow
def test_each_tower_of_a_router(command):
    query, document = ([Transformer(saved(name)), Pooling(64)] for name in ("one", "other"))
    source = st.SentenceTransformer(
        modules=[Router.for_query_document(query, document)], device="cpu"
    )
    source.save("float", create_model_card=False)
    status, out, _ = command("quantize float -o out/ --json")
    assert status == 0
    assert {"query_embedding", "document_embedding"} <= {
        x["name"] for x in json.loads(out)["outputs"]
    }
    loaded = st.SentenceTransformer("out", device="cpu")
    for task in ("query", "document"):
        assert gq.summary(loaded[0].sub_modules[task]).quantized
        assert_close(
            *(m.encode(TEXTS, task=task, convert_to_tensor=True) for m in (loaded, source))
        )
    assert command("inspect out")[0] == 0


@pytest.fixture
def colbert(tmp_path):
    model = st.MultiVectorEncoder(saved(tmp_path / "bert"), device="cpu")
    model[0].query_expansion = {"strategy": "fixed", "length": 12, "attend": False}
    return model


def queries(model):
    return model.encode_query(TEXTS)


@needs_colbert
def test_a_colbert_folder(command, colbert):
    colbert.save("float", create_model_card=False)
    status, out, _ = command("quantize float -o out/")
    assert (status, "MultiVectorEncoder('out')" in out) == (0, True)
    loaded = st.MultiVectorEncoder("out", device="cpu")
    assert gq.summary(loaded).quantized
    assert_close(queries(loaded), queries(colbert))


@needs_colbert
@pytest.mark.slow
@pytest.mark.parametrize("part", ["", "0", "0.model"])
def test_colberts_masked_expansion_tokens_are_computed_under_skip_padding(colbert, part):
    q, config = copy.deepcopy(colbert), gq.Config(skip_padding=True)
    gq.compile(gq.quantize_dynamic(q.get_submodule(part), config, inplace=True))
    assert [len(x) for x in queries(colbert)] == [12, 12]
    assert_close(queries(q), queries(colbert))


def test_a_flipped_bit_in_a_small_module(command, tmp_path):
    source = st.SentenceTransformer(saved("bert"), device="cpu")
    source.append(Dense(64, 24))
    gq.quantize_dynamic(source).save("out", create_model_card=False)
    (file,) = tmp_path.glob("out/*Dense/model.safetensors")
    data = bytearray(file.read_bytes())
    data[-1] ^= 1
    file.write_bytes(data)
    assert "Dense/model.safetensors is damaged" in command("inspect out")[2]
    with pytest.raises(gq.GraphQuantError, match=r"Dense/model\.safetensors is damaged"):
        st.SentenceTransformer("out", device="cpu")
