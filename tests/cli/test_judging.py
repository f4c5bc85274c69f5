"""The limits that a result must keep, and the figures of its task."""

import json
import random

import pytest
import torch
import transformers
from tiny_models import tiny, tokenizer

import graph_quant as gq
from graph_quant.accuracy.report import OutputRow
from graph_quant.cli import checking, embedders, model_inputs, tasks
from graph_quant.cli.data.tables import Sample
from graph_quant.cli.result import EIGHT_BIT_LIMITS
from helpers import calls_of

WORDS = "the a film was good bad café .".split()


def texts(count):
    chooser = random.Random(0)
    return [" ".join(chooser.choices(WORDS, k=9)) for _ in range(count)]


def classifier(labels):
    config = tiny("distilbert")[0].config
    config.id2label, config.initializer_range = dict(enumerate(labels)), 0.2
    model = transformers.DistilBertForSequenceClassification(config).eval()
    model.save_pretrained("model")
    tokenizer().save_pretrained("model")
    return model


@pytest.mark.parametrize(
    ("rows", "fault"),
    [
        # Logits that share a large offset hide their error from the ratio, and the reverse.
        ([OutputRow("logits", 27, 0.999, 0.63, 0.07)], "KL 0.07"),
        ([OutputRow("logits", 12, 0.97, 0.985, 0.004)], None),
        ([OutputRow("logits", 12, 0.97, None, None)], "under the floor"),
        ([OutputRow("sentence_embedding", 12, 0.99, None)], None),
        ([OutputRow("sentence_embedding", 40, 0.97, None)], "cosine 0.9700"),
        ([OutputRow("last_hidden_state", 5, float("nan"), None)], "cosine nan"),
        (
            [OutputRow("logits", 40, 1, 1, 0), OutputRow("encoder_hidden_states", 3, 0.5, None)],
            None,
        ),
        ([OutputRow("logits", 40, 1, 1, 0), OutputRow("pred_boxes", 3, 0.5, None)], "pred_boxes"),
    ],
)
def test_each_output_is_judged_by_its_own_figure(rows, fault):
    found = EIGHT_BIT_LIMITS.first_fault(rows, are_logits_classes=True)
    assert found is None if fault is None else fault in found


def test_the_logits_of_a_regression_are_no_distribution():
    rows = [OutputRow("logits", 3, 0.5, 1, 0)]
    assert "floor" in EIGHT_BIT_LIMITS.first_fault(rows, are_logits_classes=False)


def test_logits_past_the_limit_are_not_written(command, tmp_path):
    classifier("abc")
    status, _, err = command("quantize model -o out/ --max-kl 1e-9")
    assert (status, "has KL" in err, "--max-kl" in err) == (1, True, True)
    assert not (tmp_path / "out").exists()


def test_accuracy_before_and_after_and_the_compiled_models_time(command, tmp_path):
    model, samples = classifier(["Good", "Bad", "Neither"]), texts(40)
    with torch.no_grad():
        encoded = tokenizer()(samples, return_tensors="pt", return_token_type_ids=False)
        predicted = model(**encoded).logits.argmax(1).tolist()
    # The first ten are wrong. Names in any case and indices both serve.
    classes = [(x + (index < 10)) % 3 for index, x in enumerate(predicted)]
    labels = [["good", "1", "NEITHER"][x] for x in classes]
    lines = [f"{label};{text}" for label, text in zip(labels, samples, strict=True)]
    (tmp_path / "data.csv").write_text("\n".join(["Gold;text", *lines, ";no label here"]))
    with calls_of(gq, "compile") as compiling:
        status, out, _ = command(
            "quantize model -o out/ --data data.csv --label-column gold --json"
        )
    result = json.loads(out)
    assert (status, compiling.call_count) == (0, 1)
    assert result["task"]["accuracy"]["before"] == 0.75
    assert result["task"]["accuracy"]["after"] == pytest.approx(0.75, abs=0.1)
    assert "1 row(s) without text or without a label" in str(result["notes"])


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        ("model", "text,label\ngood,maybe", "'maybe' is none of the model's classes"),
        ("model", "text,gold\ngood,1", "there is no column 'label'"),
        ("llama", "text,label\ngood,1", "--label-column is for a model that"),
    ],
)
def test_labels_that_cannot_be_used(command, tmp_path, model, data, message):
    classifier("ab")
    tiny("llama")[0].save_pretrained("llama")
    tokenizer().save_pretrained("llama")
    (tmp_path / "data.csv").write_text(data)
    status, _, err = command(f"quantize {model} -o out/ --data data.csv --label-column label")
    assert (status, message in err, "quantizing" in err) == (1, True, False)


def test_a_rerankers_rankings(command, tmp_path):
    classifier("a")
    rows = [{"text": WORDS[i % 2], "text_pair": x, "score": i} for i, x in enumerate(texts(24))]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    out = command("quantize model -o out/ --data data.jsonl --label-column score")[1]
    assert "overlap of the best candidates, in 2 ranking(s)" in out
    assert "ranked as their labels are" in out


def test_an_embedders_rankings(command, tmp_path):
    from sentence_transformers import SentenceTransformer

    tiny("bert")[0].bert.save_pretrained("bert")
    tokenizer().save_pretrained("bert")
    SentenceTransformer("bert", device="cpu").save("model", create_model_card=False)
    (tmp_path / "data.txt").write_text("\n".join(texts(30)))
    result = json.loads(command("quantize model -o out/ --data data.txt --json")[1])
    assert 0.8 < result["task"]["ranking_overlap"]["after"] <= 1


def test_the_overlap_counts_what_leaves_the_top():
    before, samples = torch.arange(8.0), [Sample(("q", "a"), str(x)) for x in range(8)]
    after = before[[0, 1, 2, 4, 3, 5, 6, 7]]
    overlap, accuracy = tasks.ranker_figures((before, after), samples)
    assert (overlap.after, accuracy.before, accuracy.after) == (0.75, 1, 27 / 28)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "writes"),
    [("", False), ("--weights uint4", True), ("--weights uint4 --no-fit", False)],
)
def test_a_language_model_in_four_bits_is_fitted_on_its_own_text(command, flags, writes):
    tiny("llama")[0].save_pretrained("llama")
    tokenizer().save_pretrained("llama")
    with calls_of(gq.api, "own_text") as writing:
        assert command(f"quantize llama -o out/ {flags}")[0] == 0
    assert writing.call_count == writes


def test_each_sample_is_prepared_once_and_runs_once_in_each_model(command, tmp_path):
    kind = type(classifier("ab"))
    (tmp_path / "data.csv").write_text("text,label\n" + "".join(f"{x},a\n" for x in texts(6)))
    with (
        calls_of(model_inputs._Maker, "_completed") as preparing,
        calls_of(checking, "runnable_copy") as copying,
        calls_of(kind, "__call__") as running,
    ):
        status, out, _ = command("quantize model -o out/ --data data.csv --label-column label")
    assert (status, "accuracy on 6 labels" in out) == (0, True)
    # The samples, and one padded batch.
    assert preparing.call_count == 7
    # One for each axis, to see if it is dynamic, and one for both the check and the timing.
    assert copying.call_count == 3
    last = tokenizer()(texts(6)[-1])["input_ids"]
    given = [call.kwargs["input_ids"].tolist() for call in running.call_args_list]
    assert given.count([last]) == 2


def test_an_embedder_encodes_the_samples_once_in_each_model(command):
    from sentence_transformers import SentenceTransformer

    tiny("bert")[0].bert.save_pretrained("bert")
    tokenizer().save_pretrained("bert")
    SentenceTransformer("bert", device="cpu").save("model", create_model_card=False)
    with calls_of(embedders, "_vectors") as encoding:
        assert command("quantize model -o out/")[0] == 0
    assert encoding.call_count == 2
