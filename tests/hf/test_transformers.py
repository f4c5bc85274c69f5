import pytest
import torch
import transformers
from tiny_models import NAMES, tiny, tokenizer, without_queries

import graph_quant as gq
from examples import generate_text
from helpers import assert_close, assert_same_bits, count, ops, reloaded


def int8_share(q):
    linears = [x for x in gq.summary(q).layers if x.kind == "linear"]
    return sum(x.parameters for x in linears if x.scheme) / sum(x.parameters for x in linears)


@pytest.mark.parametrize(
    "name",
    NAMES,
)
@pytest.mark.slow
def test_one_example_serves_other_shapes(quantize, name):
    model, inputs = tiny(name)
    q = quantize(model, **inputs(1, 6))
    assert int8_share(q) == 1
    forms = [q, reloaded(q), reloaded(q, portable=True)] if quantize.is_graph else [q]
    for shape in [(1, 1), (3, 1), (1, 9), (4, 13)]:
        batch = inputs(*shape)
        expected = model(**batch)
        assert type(q(**batch)) is type(expected)
        for form in forms:
            assert_close(form(**batch), expected, 0.04)


@pytest.mark.parametrize("name", NAMES)
def test_the_tiny_models_depend_on_their_attention(name):
    model, inputs = tiny(name)
    batch = inputs(4, 13)
    with pytest.raises(AssertionError):
        assert_close(without_queries(model)(**batch)[0], model(**batch)[0], 0.06)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "norms"), [("bert", 6), ("gpt2", 5), ("llama", 5)])
def test_a_transformer_layer_is_four_products_and_attention(name, norms):
    model, inputs = tiny(name)
    q = gq.quantize(model, (), inputs(1, 6))
    products = sum(count(q, op) for op in (ops.linear, ops.linear_quantize, ops.dynamic_linear))
    assert products == 2 * 4 + (2 if name == "bert" else 1)
    assert (count(q, ops.attention), count(q, ops.norm_quantize)) == (2, norms)


@pytest.mark.slow
def test_a_program_and_torch_compile(tmp_path):
    model, inputs = tiny("bert")
    q, batch = gq.quantize(model, (), inputs(1, 6)), inputs(3, 9)
    gq.save(q, tmp_path / "model.pt2")
    assert_same_bits(gq.load(tmp_path / "model.pt2")(**batch), q(**batch))
    assert_close(torch.compile(q, fullgraph=True, backend="aot_eager")(**batch), q(**batch))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_later_token_never_changes_earlier_logits(quantize, name):
    model, inputs = tiny(name)
    ids = inputs(1, 9)["input_ids"]
    q = quantize(model, ids)
    changed = torch.cat([ids[:, :5], ids[:, 5:].flip(1)], 1)
    assert_same_bits(q(changed).logits[:, :5], q(ids).logits[:, :5])


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_generate_with_a_cache(name, beams):
    model, inputs = tiny(name)
    q, prompt = gq.quantize_dynamic(model), inputs(1, 5)
    assert q.config.to_dict() == model.config.to_dict()
    settings = {"num_beams": beams, "min_new_tokens": 5, "max_new_tokens": 5, "do_sample": False}
    found = q.generate(**prompt, **settings, return_dict_in_generate=True, output_logits=True)
    assert found.sequences.shape == (1, 10)
    # Each step's logits, against the float model's on the same tokens with no cache.
    rows = found.beam_indices[0] if beams > 1 else [0] * 5
    steps = torch.stack([logits[row] for logits, row in zip(found.logits, rows, strict=True)])
    assert_close(steps, model(found.sequences, use_cache=False).logits[0, 4:-1], 0.04)


@pytest.mark.slow
def test_the_example_generates_from_the_file_alone(tmp_path):
    name = "llama"
    model, inputs = tiny(name)
    generate_text.save_decoder(model, tmp_path / "decoder.pt")
    prompt = inputs(1, 4)["input_ids"]
    tokens = generate_text.generate(gq.load(tmp_path / "decoder.pt"), prompt[0].tolist(), 6)
    # Each token is the float model's choice, or all but tied with it.
    logits = model(torch.tensor([tokens])).logits[0, 3:-1]
    chosen = logits.gather(1, torch.tensor(tokens[4:])[:, None])[:, 0]
    assert len(chosen) == 6
    assert (logits.amax(1) - chosen).max() < 0.05 * logits.std()


def test_a_pipeline_runs_on_the_result():
    model, _ = tiny("distilbert")
    found, expected = (
        transformers.pipeline("text-classification", m, tokenizer=tokenizer())("a good film")[0]
        for m in (gq.quantize_dynamic(model), model)
    )
    assert found["score"] == pytest.approx(expected["score"], abs=1e-3)


def test_sentence_transformers_encode(tmp_path):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    tiny("bert")[0].bert.save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    model = sentence_transformers.SentenceTransformer(str(tmp_path), device="cpu")
    q, sentences = gq.quantize_dynamic(model), ["a good film", "the film was bad ."]
    assert int8_share(q) == 1
    assert_close(*(m.encode(sentences, convert_to_tensor=True) for m in (q, model)))
