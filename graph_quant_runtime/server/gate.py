"""What every request passes first: the key, the limits, the metrics and a watch for hang-ups."""

import asyncio
import hmac
import threading
import time
from typing import Any

from fastapi import Request
from fastapi.responses import JSONResponse
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from graph_quant_runtime.server.requests import Refusal

HEALTH = "/health"
_SECONDS_FOR_A_BODY = 60
# As nginx counts a client that has left.
_HUNG_UP = 499


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        own: dict[str, Any] = {"namespace": "graph_quant", "registry": registry}
        self.requests = Counter("requests", "Finished requests.", ["route", "status"], **own)
        self.seconds = Histogram("request_seconds", "The time of a request.", ["route"], **own)
        self.running = Gauge("requests_running", "Requests that run or wait.", **own)
        self.tokens = Counter("tokens", "Tokens read and written.", ["model", "kind"], **own)


def refusal_response(refusal: Refusal) -> JSONResponse:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
    # uvicorn closes the connection after an exception.
    headers[500] = {"Connection": "close"}
    return JSONResponse(refusal.body(), refusal.status, headers.get(refusal.status))


class Gate:
    """Middleware that gives a route `state.content`, and `state.is_over` for its workers."""

    def __init__(
        self, app: ASGIApp, key: str | None, most_requests: int, most_bytes: int, metrics: Metrics
    ) -> None:
        self._app, self._metrics = app, metrics
        self._key = None if key is None else key.strip().encode()
        self._most_requests, self._most_bytes = most_requests, most_bytes
        self._running = 0
        metrics.running.set_function(lambda: self._running)

    def _check_key(self, request: Request) -> None:
        scheme, _, given = (
            request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        )
        if self._key and not (
            scheme.lower() == b"bearer" and hmac.compare_digest(given, self._key)
        ):
            raise Refusal("send the server's key as `Authorization: Bearer KEY`", status=401)

    async def _content(self, request: Request) -> bytes:
        content = bytearray()
        size = int(request.headers.get("content-length", 0))
        if size <= self._most_bytes:
            async for chunk in request.stream():
                content += chunk
                if (size := len(content)) > self._most_bytes:
                    break
        if size > self._most_bytes:
            raise Refusal(f"the body has over {self._most_bytes:,} bytes; split it", status=413)
        return bytes(content)

    async def _answer(self, request: Request, send: Send) -> None:
        """Runs the route until it ends or its client leaves."""
        try:
            request.state.content = await asyncio.wait_for(
                self._content(request), _SECONDS_FOR_A_BODY
            )
        except asyncio.TimeoutError:
            raise Refusal("the body took too long to arrive", status=408) from None
        request.state.is_over = threading.Event()
        never = asyncio.get_running_loop().create_future
        route = asyncio.ensure_future(self._app(request.scope, never, send))
        hang_up = asyncio.ensure_future(request.receive())
        hang_up.add_done_callback(lambda _: route.cancel())
        try:
            await route
        except asyncio.CancelledError:
            if not hang_up.done():
                raise
        finally:
            request.state.is_over.set()
            hang_up.cancel()

    async def _admit(self, request: Request, send: Send) -> None:
        self._check_key(request)
        if request.method != "POST":
            return await self._app(request.scope, request.receive, send)
        if self._running >= self._most_requests:
            raise Refusal(f"{self._running} requests are waiting; try again soon", status=429)
        self._running += 1
        try:
            await self._answer(request, send)
        finally:
            self._running -= 1

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or (scope["method"], scope["path"]) == ("GET", HEALTH):
            return await self._app(scope, receive, send)
        start, status = time.monotonic(), _HUNG_UP

        async def send_and_note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._admit(Request(scope, receive), send_and_note)
        except Refusal as refusal:
            await refusal_response(refusal)(scope, receive, send_and_note)
        except ClientDisconnect:
            pass
        finally:
            # The route's own path, so that no client can add labels.
            route = getattr(scope.get("route"), "path", "none")
            self._metrics.requests.labels(route, status).inc()
            self._metrics.seconds.labels(route).observe(time.monotonic() - start)
