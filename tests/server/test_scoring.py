"""Embeddings and reranking, against the runtime."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from saved_programs import STORED

import graph_quant_runtime as runtime
from graph_quant_runtime.server.backends import EMBEDDER, Encoded
from graph_quant_runtime.server.scoring import Scoring

TEXTS = ["a good film", "the film was bad .", "far"]
LONG = "good " * 23


def vectors(client, texts, **fields):
    reply = client.embeddings.create(model="embedder", input=texts, **fields)
    assert [x.index for x in reply.data] == [*range(len(reply.data))]
    return np.array([x.embedding for x in reply.data], np.float32)


def rerank(client, **body):
    return client.post("/rerank", body=body, cast_to=object)


def test_embeddings(client):
    model = runtime.load(STORED / "embedder")
    for fields in ({}, {"encoding_format": "float"}):
        np.testing.assert_allclose(
            vectors(client, TEXTS * 30, **fields), model.encode(TEXTS * 30), atol=0.02
        )
    short = model.encode(TEXTS[:1], truncate_dim=8, normalize_embeddings=True)
    np.testing.assert_allclose(vectors(client, TEXTS[0], dimensions=8), short, atol=0.02)
    cut = vectors(client, [LONG], extra_body={"truncate": True})
    np.testing.assert_allclose(cut, model.encode([LONG]), atol=0.02)
    assert client.embeddings.create(model="embedder", input=TEXTS).usage.prompt_tokens == 5 + 7 + 3


@pytest.mark.parametrize(
    ("texts", "fields", "status", "cause"),
    [
        (["a", LONG], {}, 400, "input: text 1 is past the model's limit of 24"),
        ([], {}, 400, "input"),
        ([""], {}, 400, "input"),
        ([[1, 2]], {}, 400, "input"),
        ("a", {"dimensions": 33}, 400, "dimensions"),
        (["a"] * 2049, {}, 413, "2048 texts"),
        ("a" * 100_001, {}, 413, "100,000 characters"),
    ],
    ids=range(7),
)
def test_wrong_input(client, texts, fields, status, cause):
    with pytest.raises(openai.APIStatusError, match=cause) as refusal:
        vectors(client, texts, **fields)
    assert refusal.value.status_code == status


def test_reranking(client):
    texts = [*TEXTS, LONG]
    scores = runtime.load(STORED / "reranker").predict([("good", text) for text in texts])
    results = rerank(client, model="reranker", query="good", documents=texts)["results"]
    found = [x["relevance_score"] for x in results]
    assert found == sorted(found, reverse=True)
    assert found == pytest.approx([scores[x["index"]] for x in results], abs=0.005)
    documents = [{"text": text} for text in texts]
    best = rerank(client, query="good", documents=documents, top_n=2, return_documents=True)
    assert best["results"] == [x | {"document": documents[x["index"]]} for x in results[:2]]
    with pytest.raises(openai.BadRequestError, match="max_chunks_per_doc"):
        rerank(client, query="good", documents=texts, max_chunks_per_doc=3)


class Slow:
    """An embedder whose first batch waits, and which fails on the text "0"."""

    kind, max_length = EMBEDDER, None

    def __init__(self):
        self.batches, self.may_go_on = [], threading.Event()

    def run(self, samples):
        self.batches.append([int(text) for (text,) in samples])
        assert self.may_go_on.wait(30)
        return [Encoded(np.array([1 / x], np.float32), 1, False) for x in self.batches[-1]]


def running(client):
    text = client.get(str(client.base_url.join("/metrics")), cast_to=str)
    return float(text.split("\ngraph_quant_requests_running ")[1].split()[0])


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_waiting_requests_share_a_batch_and_one_that_has_left_is_dropped(serve, monkeypatch):
    # A request counts as running before its body is read, and so before it waits for a batch.
    queued, run = [], Scoring._run
    monkeypatch.setattr(Scoring, "_run", lambda *given: queued.append(given) or run(*given))
    client = serve({"embedder": (model := Slow())}, most_requests=5)
    with ThreadPoolExecutor(5) as pool:
        first = pool.submit(vectors, client, "1")
        wait_for(lambda: model.batches)
        with pytest.raises(openai.APITimeoutError):
            vectors(client, "99", timeout=0.2)
        wait_for(lambda: running(client) == 1)
        queued.clear()
        others = [pool.submit(vectors, client, [str(x), str(x + 1)]) for x in (2, 4, 6, 8)]
        wait_for(lambda: len(queued) == 4)
        with pytest.raises(openai.RateLimitError):
            vectors(client, "10")
        model.may_go_on.set()
        found = np.concatenate([x.result() for x in (first, *others)])
    assert found[:, 0].tolist() == pytest.approx([1 / x for x in range(1, 10)])
    assert [*map(sorted, model.batches)] == [[1], [*range(2, 10)]]
    with pytest.raises(openai.InternalServerError, match="its log says why"):
        vectors(client, "0")
    assert vectors(client, "2").tolist() == [[0.5]]
