"""Embeddings and reranking. The texts of concurrent requests share batches."""

import asyncio
import base64
import collections
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from graph_quant_runtime.encoder import Texts
from graph_quant_runtime.program import Array
from graph_quant_runtime.server.backends import Encoded, Scorer
from graph_quant_runtime.server.gate import Metrics
from graph_quant_runtime.server.requests import (
    MOST_CHARACTERS,
    MOST_TEXTS,
    EmbeddingRequest,
    Json,
    Refusal,
    RerankRequest,
)

# A large request goes in parts of so many texts, so that others get their turns in between.
TEXTS_OF_A_TURN = 64
_Part = tuple[list[Texts], asyncio.Future[list[Encoded]]]


def _shortened(vector: Array, dimensions: int | None) -> Array:
    """Returns the first values, scaled to the whole vector's length."""
    if dimensions is None:
        return vector
    if dimensions > len(vector):
        raise Refusal(f"the model's vectors have only {len(vector)} values", "dimensions")
    first = vector[:dimensions]
    return first * (np.linalg.norm(vector) / max(np.linalg.norm(first), np.float32(1e-12)))


class Scoring:
    def __init__(self, name: str, model: Scorer, metrics: Metrics) -> None:
        self._name, self._model = name, model
        self._tokens = metrics.tokens.labels(name, "prompt")
        self._waiting: collections.deque[_Part] = collections.deque()
        self._worker = ThreadPoolExecutor(1)
        self._batches: asyncio.Task[None] | None = None

    def _next_batch(self) -> list[_Part]:
        parts, count = [], 0
        while self._waiting and count < TEXTS_OF_A_TURN:
            samples, result = part = self._waiting.popleft()
            if not result.cancelled():
                parts.append(part)
                count += len(samples)
        return parts

    async def _run_batches(self) -> None:
        loop = asyncio.get_running_loop()
        while parts := self._next_batch():
            samples = [sample for own, _ in parts for sample in own]
            batch = loop.run_in_executor(self._worker, self._model.run, samples)
            await asyncio.wait([batch])
            first = 0
            for own, result in parts:
                if result.cancelled():
                    pass
                elif error := batch.exception():
                    result.set_exception(error)
                else:
                    result.set_result(batch.result()[first : first + len(own)])
                first += len(own)

    async def _run(self, samples: list[Texts], field: str) -> tuple[list[Encoded], int]:
        """Returns each sample's result, and how many tokens they have in all."""
        if len(samples) > MOST_TEXTS or any(sum(map(len, x)) > MOST_CHARACTERS for x in samples):
            limits = f"{MOST_TEXTS} texts of {MOST_CHARACTERS:,} characters"
            raise Refusal(f"the most that a request may have is {limits}", field, 413)
        found: list[Encoded] = []
        for first in range(0, len(samples), TEXTS_OF_A_TURN):
            result = asyncio.get_running_loop().create_future()
            self._waiting.append((samples[first : first + TEXTS_OF_A_TURN], result))
            if self._batches is None or self._batches.done():
                self._batches = asyncio.create_task(self._run_batches())
            found += await result
        token_count = sum(x.token_count for x in found)
        self._tokens.inc(token_count)
        return found, token_count

    async def embed(self, body: EmbeddingRequest) -> Json:
        texts = [body.input] if isinstance(body.input, str) else body.input
        found, token_count = await self._run([(text,) for text in texts], "input")
        data = []
        for index, encoded in enumerate(found):
            if encoded.is_cut and not body.truncate:
                limit = f"the model's limit of {self._model.max_length} tokens"
                raise Refusal(f"text {index} is past {limit}; split it, or set truncate", "input")
            vector = _shortened(encoded.values, body.dimensions).astype("<f4")
            is_base64 = body.encoding_format == "base64"
            values = base64.b64encode(vector.data).decode() if is_base64 else vector.tolist()
            data.append({"object": "embedding", "index": index, "embedding": values})
        usage = {"prompt_tokens": token_count, "total_tokens": token_count}
        return {"object": "list", "model": self._name, "data": data, "usage": usage}

    async def rerank(self, body: RerankRequest) -> Json:
        texts = [x if isinstance(x, str) else x.text for x in body.documents]
        found, token_count = await self._run([(body.query, text) for text in texts], "documents")
        if found[0].values.size != 1:
            raise Refusal("this model gives several scores for a pair, so it cannot rank", "model")
        scores = [encoded.values.item() for encoded in found]
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index in sorted(range(len(texts)), key=lambda x: -scores[x])[: body.top_n]
        ]
        usage = {"total_tokens": token_count}
        return {"id": uuid.uuid4().hex, "model": self._name, "results": results, "usage": usage}
