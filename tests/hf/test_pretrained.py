import pytest
import torch
import transformers

import graph_quant as gq
from helpers import relative_error

pytestmark = pytest.mark.download

REVIEWS = [
    "A warm, funny and beautifully acted film.",
    "Two hours of tedious noise that I will never get back.",
    "superb",
    "The script is a mess, and even the cast looks bored by the time the last act limps in.",
]


def test_minilm_stays_close_to_float():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = (
        transformers.AutoModel.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    q = gq.quantize(model, (), tokenizer("one sentence", return_tensors="pt"))
    batch = tokenizer(REVIEWS, padding=True, return_tensors="pt")
    with torch.no_grad():
        states = (m(**batch).last_hidden_state[batch.attention_mask.bool()] for m in (q, model))
        assert relative_error(*states) < 10 ** (-26 / 20)
