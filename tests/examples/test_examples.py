"""Each example, run as its docstring says, on a real model."""

import io
import json
import runpy
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from graph_quant.cli import main
from helpers import ROOT, run, run_python
from tools.common import DISTILBERT, MINILM, SPEECH

pytestmark = pytest.mark.download

REVIEWS = {
    "A warm, funny and beautifully acted film.": "POSITIVE",
    "Two hours of tedious noise that I will never get back.": "NEGATIVE",
    "superb": "POSITIVE",
    "The script is a mess, and even the cast looks bored by the last act.": "NEGATIVE",
}


@pytest.fixture
def example(monkeypatch, capsys):
    def run_here(name, *arguments, typed=""):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run_here


@pytest.fixture
def corpus(tmp_path):
    (tmp_path / "corpus.txt").write_text("\n".join(REVIEWS))
    return tmp_path / "corpus.txt"


def assert_embeds(texts, vectors):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(MINILM, device="cpu").encode(texts)
    cosines = (expected * vectors).sum(1)
    assert sorted(texts) == sorted(REVIEWS)
    assert ((cosines > 0.998) & (cosines < 0.99999)).all()


def test_embedding_a_corpus(example, corpus, tmp_path):
    example("embed_corpus.py", corpus, tmp_path / "vectors.npy")
    assert_embeds([*REVIEWS], np.load(tmp_path / "vectors.npy"))


def test_embedding_on_ray(corpus, tmp_path):
    from pyarrow import parquet

    assert main(["quantize", MINILM, "-o", f"{tmp_path}/embedder/"]) == 0
    command = (sys.executable, "examples/embed_on_ray.py", tmp_path / "embedder", corpus)
    run(*command, tmp_path / "vectors", RAY_USAGE_STATS_ENABLED=0, RAY_ADDRESS="local")
    found = parquet.read_table(tmp_path / "vectors").to_pydict()
    assert_embeds(found["text"], np.array(found["vector"]))


def test_chat(example):
    typed = "What is the capital of France?\nAnd of Italy?\n"
    answers = example("chat.py", "--tokens", 12, typed=typed)
    assert "Paris" in answers
    assert "Rome" in answers


def test_transcription(example):
    recording = next(SPEECH.glob("*0880.wav"))
    text = example("transcribe.py", recording, "--model", "openai/whisper-tiny")
    assert "young man" in text.lower()


def test_the_readmes_command_and_a_server(tmp_path, capsys):
    from werkzeug.serving import make_server

    file = tmp_path / "model.pt"
    assert main(["quantize", DISTILBERT, "-o", str(file)]) == 0
    assert "layers left in float: 0" in capsys.readouterr().out
    assert file.stat().st_size < 0.28 * 4 * 66_955_010
    code = """if True:
        import sys, torch, graph_quant
        ids = torch.tensor([[101, 21688, 102]])
        output = graph_quant.load(sys.argv[1])(attention_mask=ids * 0 + 1, input_ids=ids)
        print(output["logits"].argmax().item(), "transformers" in sys.modules)"""
    assert run_python(code, file).stdout == "1 False\n"

    app = runpy.run_path(str(ROOT / "examples" / "serve.py"))["create_app"](file)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def classify(text):
        address = f"http://127.0.0.1:{server.server_port}/classify"
        body, headers = json.dumps({"text": text}).encode(), {"Content-Type": "application/json"}
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return json.load(direct.open(urllib.request.Request(address, body, headers)))

    try:
        alone = [*map(classify, REVIEWS)]
        with ThreadPoolExecutor(8) as pool:
            assert [*pool.map(classify, [*REVIEWS] * 8)] == alone * 8
    finally:
        server.shutdown()
    assert [one["label"] for one in alone] == [*REVIEWS.values()]
    assert app.test_client().post("/classify", json=[]).status_code == 400


def test_generating_from_a_file(example, tmp_path):
    example("generate_text.py", "save", "distilbert/distilgpt2", tmp_path / "decoder.pt")
    text = example("generate_text.py", "run", tmp_path / "decoder.pt", "The United States of")
    assert "United States of America" in text
