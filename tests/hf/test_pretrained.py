import sys

import pytest
import torch
import transformers

import graph_quant as gq
from graph_quant.cli import main
from helpers import relative_error, run, run_python

pytestmark = pytest.mark.download

REVIEWS = {
    "A warm, funny and beautifully acted film.": 1,
    "Two hours of tedious noise that I will never get back.": 0,
    "superb": 1,
    "The script is a mess, and even the cast looks bored by the time the last act limps in.": 0,
}


def test_the_readmes_command_and_a_fresh_process(tmp_path, capsys):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    assert main(["quantize", name, "-o", str(tmp_path / "model.pt")]) == 0
    assert "layers left in float: 0" in capsys.readouterr().out
    assert (tmp_path / "model.pt").stat().st_size < 0.28 * 4 * 66_955_010
    encoded = transformers.AutoTokenizer.from_pretrained(name)([*REVIEWS], padding=True)
    code = f"""if True:
        import sys, torch, graph_quant
        ids, mask = torch.tensor({encoded.input_ids}), torch.tensor({encoded.attention_mask})
        output = graph_quant.load(sys.argv[1])(attention_mask=mask, input_ids=ids)
        print(output["logits"].argmax(1).tolist(), "transformers" in sys.modules)"""
    assert run_python(code, tmp_path / "model.pt").stdout == f"{[*REVIEWS.values()]} False\n"


def test_minilm_stays_close_to_float():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    q = gq.quantize(model, (), tokenizer("one sentence", return_tensors="pt"))
    batch = tokenizer([*REVIEWS], padding=True, return_tensors="pt")
    with torch.no_grad():
        states = (m(**batch).last_hidden_state[batch.attention_mask.bool()] for m in (q, model))
        assert relative_error(*states) < 10 ** (-26 / 20)


def test_the_example_generates_text(tmp_path):
    example, file = (sys.executable, "examples/generate_text.py"), tmp_path / "decoder.pt"
    run(*example, "save", "HuggingFaceTB/SmolLM2-135M-Instruct", file)
    assert "Paris" in run(*example, "run", file, "The capital of France is").stdout
