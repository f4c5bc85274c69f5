"""The routes."""

import os
import time
from collections.abc import Mapping
from typing import Any, cast

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from graph_quant_runtime.server import backends, requests
from graph_quant_runtime.server.completions import Completions
from graph_quant_runtime.server.gate import HEALTH, Gate, Metrics, refusal_response
from graph_quant_runtime.server.requests import Json, Refusal, parsed
from graph_quant_runtime.server.scoring import Scoring


def create_app(
    models: Mapping[str, backends.Writer | backends.Scorer],
    key: str | None,
    most_requests: int,
    most_bytes: int,
) -> ASGIApp:
    """Returns the application that serves these models under their names."""
    app, metrics, created = FastAPI(openapi_url=None), Metrics(), int(time.time())
    services: dict[str, Any] = {
        name: Completions(name, cast(backends.Writer, model), metrics)
        if model.kind == backends.LANGUAGE_MODEL
        else Scoring(name, cast(backends.Scorer, model), metrics)
        for name, model in models.items()
    }

    def name_of(asked: str | None, kind: str | None = None) -> str:
        """Finds a model. A request may leave its name out if there is only one of that kind."""
        names = [name for name in models if kind in (None, models[name].kind)]
        if asked is None and len(names) == 1:
            return names[0]
        same = [x for x in models if asked and os.path.normpath(x) == os.path.normpath(asked)]
        if same and same[0] in names:
            return same[0]
        status = 404 if asked and not same else 400
        raise Refusal(f"for this route the server has {names}, and not {asked!r}", "model", status)

    def card(name: str) -> Json:
        return {"id": name, "object": "model", "created": created, "owned_by": "graph-quant"}

    @app.exception_handler(Refusal)
    async def refuse(_: Request, refusal: Refusal) -> Response:
        return refusal_response(refusal)

    @app.exception_handler(HTTPException)
    async def refuse_the_route(_: Request, error: HTTPException) -> Response:
        return refusal_response(Refusal(error.detail, status=error.status_code))

    @app.exception_handler(Exception)
    async def fail(*_: object) -> Response:
        return refusal_response(Refusal("the server failed; its log says why", status=500))

    # Each route parses its own body, which is several times as quick as FastAPI's way.
    @app.post("/v1/embeddings")
    async def embeddings(request: Request) -> Response:
        body = parsed(requests.EmbeddingRequest, request.state.content)
        return JSONResponse(await services[name_of(body.model, backends.EMBEDDER)].embed(body))

    @app.post("/v1/rerank")
    @app.post("/v2/rerank")
    async def rerank(request: Request) -> Response:
        body = parsed(requests.RerankRequest, request.state.content)
        return JSONResponse(await services[name_of(body.model, backends.RERANKER)].rerank(body))

    @app.post("/v1/chat/completions")
    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        is_chat = request.scope["route"].path == "/v1/chat/completions"
        kind = requests.ChatRequest if is_chat else requests.CompletionRequest
        body = parsed(kind, request.state.content)
        service: Completions = services[name_of(body.model, backends.LANGUAGE_MODEL)]
        return await service.answer(body, request.state.is_over)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [*map(card, models)]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        return JSONResponse(card(name_of(name)))

    @app.get(HEALTH)
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return Gate(app, key, most_requests, most_bytes, metrics)
