"""Serves a saved text classifier. Each request has a thread, and all share one model.

graph-quant quantize distilbert/distilbert-base-uncased-finetuned-sst-2-english -o model.pt
python examples/serve.py model.pt
curl localhost:8000/classify --json '{"text": "A warm, funny film."}'
"""

import argparse
import threading
from typing import Any

import flask
import torch
from transformers import AutoTokenizer

import graph_quant as gq


def create_app(file: str, tokenizer_name: str | None = None) -> flask.Flask:
    model = gq.load(file)
    record = gq.summary(model)
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name or record.source)
    # A call changes the tokenizer's settings. The model needs no lock.
    tokenizing = threading.Lock()
    app = flask.Flask(__name__)

    @app.post("/classify")
    def classify() -> Any:
        body = flask.request.get_json(silent=True)
        if not isinstance(body, dict) or not isinstance(body.get("text"), str):
            return {"error": 'send JSON such as {"text": "..."}'}, 400
        with tokenizing:
            inputs = tokenizer(body["text"], truncation=True, return_tensors="pt")
        with torch.no_grad():
            score, index = model(**inputs)["logits"][0].softmax(0).max(0)
        return {"label": record.labels[index], "score": float(score)}

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--tokenizer", help="by default, that of the file's source")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    create_app(options.file, options.tokenizer).run("127.0.0.1", options.port, threaded=True)


if __name__ == "__main__":
    main()
