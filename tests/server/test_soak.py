"""Mixed requests from many clients, with hang-ups and bad bodies among them.

GRAPH_QUANT_SOAK sets their number, and GRAPH_QUANT_SOAK_FOLDERS a folder of other models.
"""

import collections
import json
import os
import random
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from saved_programs import STORED

from tools.bench.serving import COMMAND, served

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

COUNT = int(os.environ.get("GRAPH_QUANT_SOAK", "1000"))
FOLDERS = Path(os.environ.get("GRAPH_QUANT_SOAK_FOLDERS", STORED))
CHAT, EMBEDDER, RERANKER = (str(FOLDERS / name) for name in ("chat", "embedder", "reranker"))
WORDS = "the a film was good bad far café".split()
SCHEMA = {"type": "object", "properties": {"good": {"type": "boolean"}}, "required": ["good"]}
FORM = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
ODD_VALUES = [None, True, -1, 0, 1e308, 2**70, "", "\ud800", "\0", [], [[]], [None], {}, {"": {}}]


def request_of(number):
    """(path, body)"""
    draw = random.Random(number)
    texts = [" ".join(draw.choices(WORDS, k=draw.randint(1, 9))) for _ in range(draw.randint(1, 3))]
    fields = {"model": CHAT, "max_tokens": 6, "seed": number, "temperature": draw.choice([0, 1])}
    extras = [{}, {"n": 2}, {"stop": "e"}, {"frequency_penalty": 1}, {"response_format": FORM}]
    fields |= draw.choice(extras)
    chat = {"messages": [{"role": "user", "content": texts[0]}], "logprobs": number % 3 == 0}
    return draw.choice(
        [
            ("/chat/completions", fields | chat),
            ("/completions", fields | {"prompt": texts[0]}),
            ("/embeddings", {"model": EMBEDDER, "input": texts}),
            ("/rerank", {"model": RERANKER, "query": texts[0], "documents": texts}),
        ]
    )


def answer_of(client, number):
    path, body = request_of(number)
    reply = client.post(path, body=body, cast_to=object)
    return {name: x for name, x in reply.items() if name not in ("id", "created")}


def send_bytes(client, path, content, *, length=None, waits=True):
    """Returns the status, or "left" if it does not wait for one."""
    head = f"POST /v1{path} HTTP/1.1\r\nHost: x\r\nContent-Length: {length or len(content)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", client.base_url.port), timeout=120) as link:
        link.sendall(head.encode() + content)
        return int(link.recv(12)[9:]) if waits else "left"


def misbehave(client, draw):
    path, body = request_of(draw.randrange(100))
    way, content = draw.randrange(4), json.dumps(body).encode()
    if way == 0:
        body[draw.choice([*body, "stream", "tools", "logit_bias"])] = draw.choice(ODD_VALUES)
        return send_bytes(
            client, path, json.dumps({**body, "max_tokens": 6} if "seed" in body else body).encode()
        )
    if way == 1:
        return send_bytes(client, path, content[: draw.randrange(1, len(content))])
    if way == 2:
        return send_bytes(client, path, content[:9], length=len(content), waits=False)
    long = (
        {"max_tokens": 400, "min_tokens": 400, "stream": draw.random() < 0.7}
        if "seed" in body
        else {}
    )
    return send_bytes(
        client, path, json.dumps(body | long).encode(), waits=long.get("stream", False)
    )


def test_no_failure_and_no_wrong_answer():
    with served(COMMAND, CHAT, EMBEDDER, RERANKER) as server, ThreadPoolExecutor(12) as pool:
        client = server.client
        expected = [answer_of(client, number) for number in range(100)]

        def send(number):
            draw = random.Random(-number)
            if draw.random() < 0.25:
                return misbehave(client, draw)
            which = draw.randrange(100)
            return "right" if answer_of(client, which) == expected[which] else "wrong"

        outcomes, memory = collections.Counter(), []
        for first in range(0, COUNT, COUNT // 10):
            outcomes.update(pool.map(send, range(first, first + COUNT // 10)))
            memory.append(round(server.private_mb()))
    print(dict(outcomes), memory)
    assert {"right", "left", 400} <= outcomes.keys() <= {"right", "left", 200, 400, 404}
