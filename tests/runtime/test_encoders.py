"""`encode` and `predict`, against the libraries on the same folders."""

import numpy as np
import pytest
import torch
import transformers
from saved_programs import STORED
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer

import graph_quant.hf  # noqa: F401
import graph_quant_runtime as runtime
from graph_quant import GraphQuantError
from graph_quant.cli.export import add_program
from graph_quant_runtime.program import SavedProgram
from helpers import assert_close, calls_of
from tools.make_program_fixtures import quantized, save_encoder

TEXTS = ["bad", "the film was good .", "", "A Film", "good " * 15 + "bad " * 30, "the far film"]
PAIRS = [*zip(TEXTS, reversed(TEXTS), strict=True)]


def assert_rows_close(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, np.float32)
    assert_close(torch.from_numpy(found), torch.from_numpy(expected), 0.02)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prompt_name": "query"},
        {"prompt": "bad "},
        {"truncate_dim": 8, "normalize_embeddings": True},
    ],
    ids=str,
)
def test_encode_is_that_of_sentence_transformers(embedder, options):
    library = SentenceTransformer(str(STORED / "embedder"), device="cpu")
    assert_rows_close(embedder.encode(TEXTS, **options), library.encode(TEXTS, **options))
    assert_rows_close(embedder.encode(TEXTS[1], **options), library.encode(TEXTS[1], **options))


@pytest.mark.parametrize(
    ("mode", "side"),
    [("cls", "right"), ("mean", "left"), ("max", "right"), ("lasttoken", "right")],
)
def test_other_poolings_with_a_default_prompt_that_they_leave_out(tmp_path, mode, side):
    encoder = Transformer(save_encoder(tmp_path / "bert"), max_seq_length=16)
    encoder.tokenizer.truncation_side = encoder.tokenizer.padding_side = side
    modules = [encoder, Pooling(32, mode, include_prompt=False), Dense(32, 24)]
    prompts = {"prompts": {"query": "a far : "}, "default_prompt_name": "query"}
    model = SentenceTransformer(modules=modules, device="cpu", **prompts)
    quantized(model).save(str(tmp_path / "out"), create_model_card=False)
    add_program(tmp_path / "out", None, trust_code=False)
    library = SentenceTransformer(str(tmp_path / "out"), device="cpu")
    assert_rows_close(runtime.load(tmp_path / "out").encode(TEXTS), library.encode(TEXTS))


def test_a_text_has_the_same_bits_in_any_batch_and_batches_are_sorted(embedder):
    alone = np.stack([*map(embedder.encode, TEXTS)])
    assert np.array_equal(embedder.encode(iter(TEXTS * 30)), np.tile(alone, (30, 1)))
    with calls_of(SavedProgram, "run") as run:
        assert np.array_equal(embedder.encode(np.array(TEXTS), batch_size=2), alone)
    assert [call.args[1][0].shape for call in run.call_args_list] == [(2, 24), (2, 5), (2, 3)]
    assert embedder.encode([]).shape == (0, 32)


def test_a_reranker_is_a_cross_encoder():
    ours, library = runtime.load(STORED / "reranker"), CrossEncoder(str(STORED / "reranker"))
    scores = ours.predict(PAIRS)
    assert_rows_close(scores - 0.5, library.predict(PAIRS) - 0.5)
    assert ours.predict(PAIRS[1]) == scores[1]
    assert ours.predict(PAIRS[1]).shape == library.predict(PAIRS[1]).shape == ()
    with pytest.raises(GraphQuantError, match="pairs of texts"):
        ours.predict(TEXTS)


def test_a_classifier_gives_its_logits():
    folder = STORED / "classifier"
    ours, tokenizer = runtime.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    library = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    for samples in (TEXTS, PAIRS, TEXTS[:2]):
        batch = tokenizer(samples, padding=True, truncation=True, return_tensors="pt")
        assert_rows_close(ours.predict(samples), library(**batch).logits.detach().numpy())
    assert np.array_equal(ours.predict(TEXTS[0]), ours.predict(TEXTS)[0])
    assert ours.labels == ["LABEL_0", "LABEL_1", "LABEL_2"]


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        (TEXTS, {"truncation": False}, "text 4 is longer than the model's limit of 24"),
        (["a", None], {}, "must be a str, not NoneType"),
        (b"bytes", {}, "not bytes"),
        (7, {}, "not int"),
        (["\ud800"], {}, "not valid Unicode"),
        (TEXTS, {"prompt_name": "other"}, "no prompt named 'other'"),
        (TEXTS, {"batch_size": 0}, "batch_size must be"),
        (TEXTS, {"truncate_dim": -1}, "truncate_dim must be"),
    ],
)
def test_wrong_input(embedder, texts, options, cause):
    with pytest.raises(GraphQuantError, match=cause):
        embedder.encode(texts, **options)


def test_a_text_that_just_fits_is_not_too_long(embedder):
    assert embedder.encode("good " * 22, truncation=False).shape == (32,)


def test_a_model_says_which_call_it_has(embedder):
    for call in (embedder, embedder.predict, embedder.generate, embedder.chat):
        with pytest.raises(GraphQuantError, match="use encode"):
            call(TEXTS)
