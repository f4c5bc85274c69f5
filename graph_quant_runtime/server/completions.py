"""Chat and text completions: from a request to its choices, and from those to a response."""

import asyncio
import contextlib
import json
import logging
import threading
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import Response
from fastapi.responses import JSONResponse, StreamingResponse

from graph_quant_runtime.errors import GraphQuantError
from graph_quant_runtime.generation_options import UNSUPPORTED, Generation
from graph_quant_runtime.server.backends import Prompt, Writer
from graph_quant_runtime.server.choice import Choice, Piece, Steering
from graph_quant_runtime.server.forms import ChatForm, CompletionForm
from graph_quant_runtime.server.gate import Metrics
from graph_quant_runtime.server.requests import (
    MOST_CHOICES,
    ChatRequest,
    CompletionRequest,
    Json,
    Refusal,
    Writing,
    blaming,
)
from graph_quant_runtime.server.tools import Tools
from graph_quant_runtime.server.vocabulary import Vocabulary
from graph_quant_runtime.tokenizer import TextStream

# The answers that are written at once. Each has a KV cache, and the others wait.
_MOST_WRITTEN = 16
# Under this, dividing the logits could overflow, and the likeliest token wins anyway.
_LEAST_TEMPERATURE = 1e-5
# Enough of a prompt's end to decide how the next token's text begins.
_TOKENS_BEFORE = 4
_log = logging.getLogger("graph_quant")

_Form = ChatForm | CompletionForm
_Job = tuple[Prompt, Choice, _Form]


def _generation_options(body: Writing) -> Json:
    """Returns the options that the request sets, by transformers' names."""
    options: Json = body.model_dump(
        include={"temperature", "top_p", "top_k", "min_p"}, exclude_none=True
    )
    if options.get("temperature", 1) < _LEAST_TEMPERATURE:
        options = {"do_sample": False}
    elif options:
        options["do_sample"] = True
    if "top_k" in options:
        options["top_k"] = max(options["top_k"], 0)
    others = {"repetition_penalty": body.repetition_penalty, "min_new_tokens": body.min_tokens}
    return options | {name: x for name, x in others.items() if x is not None}


def _listed(texts: Any) -> list[str]:
    return [texts] if isinstance(texts, str) else [*(texts or ())]


class Completions:
    def __init__(self, name: str, model: Writer, metrics: Metrics) -> None:
        self._name, self._model, self._metrics = name, model, metrics
        self._workers = ThreadPoolExecutor(_MOST_WRITTEN)
        config = {key: x for key, x in model.defaults.items() if x is not None}
        self._stops = _listed(config.pop("stop_strings", None))
        for key in sorted(config.keys() & UNSUPPORTED.keys()):
            if config.pop(key) != UNSUPPORTED[key]:
                _log.warning("The server does not apply the setting %s of %s.", key, name)
        # OpenAI's sampling has no top-k, where transformers' has one by default.
        self._defaults: Json = {"top_k": 0, **config}
        end_tokens = Generation({}, self._defaults).picking(0).stops.tolist()
        self._vocabulary = Vocabulary(model, end_tokens)

    def _prompts(self, body: CompletionRequest) -> list[Prompt]:
        given: Any = body.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        if body.n * (1 if is_one else len(given)) > MOST_CHOICES:
            raise Refusal(f"a request may have {MOST_CHOICES} choices in all", "prompt", 413)
        limits, prompts = self._model.limits, []
        for one in [given] if is_one else given:
            ids = self._model.tokenize(limits.checked_text(one)) if isinstance(one, str) else one
            tokens = limits.checked_tokens(ids)
            prompts.append(Prompt(tokens, len(tokens) - 1))
        return prompts

    def _steering(self, body: Writing, alternatives: int | None, tools: Tools | None) -> Steering:
        bias = {int(token): value for token, value in body.logit_bias.items()}
        if max(bias, default=0) >= self._model.vocabulary:
            raise Refusal(f"the tokens' ids are under {self._model.vocabulary}", "logit_bias")
        form, matcher = body.response_format, None
        if (form.type == "json_schema") != (form.json_schema is not None):
            raise Refusal("the type json_schema and a json_schema go together", "response_format")
        if tools and tools.is_forced:
            with blaming("tools"):
                matcher = self._vocabulary.call_matcher(tools.schemas())
        elif form.type != "text":
            with blaming("response_format"):
                schema = form.json_schema.json_schema if form.json_schema else {"type": "object"}
                matcher = self._vocabulary.matcher(schema)
        return Steering(bias, body.frequency_penalty, body.presence_penalty, alternatives, matcher)

    def _jobs(self, body: Writing, is_over: threading.Event) -> list[_Job]:
        """Checks a request, and returns what each of its choices needs."""
        if body.n > MOST_CHOICES:
            raise Refusal(f"a request may have {MOST_CHOICES} choices", "n")
        model, most_tokens, tools = self._model, body.max_tokens, None
        if isinstance(body, ChatRequest):
            if body.top_logprobs and not body.logprobs:
                raise Refusal("it needs logprobs to be true", "top_logprobs")
            alternatives = (body.top_logprobs or 0) if body.logprobs else None
            most_tokens = min(filter(None, (most_tokens, body.max_completion_tokens)), default=None)
            tools = Tools(body, model.template)
            with blaming("messages"):
                prompts = [model.chat_prompt(*tools.template_input())]
        else:
            assert isinstance(body, CompletionRequest)
            if body.echo and body.logprobs is not None:
                raise Refusal("the prompt's tokens have no logprobs here", "echo")
            alternatives = body.logprobs
            with blaming("prompt"):
                prompts = self._prompts(body)
        steering, stops = (
            self._steering(body, alternatives, tools),
            _listed(body.stop) + self._stops,
        )
        options = _generation_options(body)
        jobs: list[_Job] = []
        for prompt in prompts:
            length = len(prompt.tokens)
            most = most_tokens or self._defaults.get("max_new_tokens") or model.limits.context
            final_length = min(length + most, model.limits.context)
            before = [] if tools else prompt.tokens[-_TOKENS_BEFORE:].tolist()
            for index in range(body.n):
                seed = None if body.seed is None else body.seed + index
                picking = Generation(options | {"seed": seed}, self._defaults).picking(length)
                rules = picking, final_length, steering, stops, TextStream(model.decode, before)
                form = self._form(body, prompt, len(jobs), tools)
                jobs.append((prompt, Choice(prompt.tokens, *rules, is_over), form))
        return jobs

    def _form(self, body: Any, prompt: Prompt, index: int, tools: Tools | None) -> _Form:
        if tools:
            return ChatForm(index, self._vocabulary if body.logprobs else None, tools)
        echo = self._model.decode(prompt.tokens.tolist()) if body.echo else ""
        return CompletionForm(index, None if body.logprobs is None else self._vocabulary, echo)

    def _write(self, prompt: Prompt, choice: Choice) -> None:
        # Its client may have left while it waited.
        if choice.add([]):
            self._model.write(prompt, choice)
            self._metrics.tokens.labels(self._name, "prompt").inc(len(prompt.tokens))
            self._metrics.tokens.labels(self._name, "completion").inc(choice.token_count)

    async def _pieces(self, jobs: list[_Job]) -> AsyncGenerator[tuple[_Form, Piece], None]:
        """Yields the choices' pieces as they come."""
        loop = asyncio.get_running_loop()
        arrivals: asyncio.Queue[tuple[_Form, Piece] | asyncio.Future[None]] = asyncio.Queue()
        running = []
        for prompt, choice, form in jobs:
            choice.send = lambda piece, form=form: loop.call_soon_threadsafe(  # type: ignore[misc]
                arrivals.put_nowait, (form, piece)
            )
            running.append(loop.run_in_executor(self._workers, self._write, prompt, choice))
            running[-1].add_done_callback(arrivals.put_nowait)
        try:
            while running:
                arrival = await arrivals.get()
                if isinstance(arrival, tuple):
                    yield arrival
                else:
                    running.remove(arrival)
                    arrival.result()
        except GraphQuantError as error:
            raise Refusal(str(error)) from None
        finally:
            for unfinished in running:
                unfinished.cancel()

    async def answer(self, body: Writing, is_over: threading.Event) -> Response:
        jobs = await asyncio.to_thread(self._jobs, body, is_over)
        first = jobs[0][2]
        head = {
            "id": f"{first.id_prefix}-{uuid.uuid4().hex}",
            "object": first.chunk_object if body.stream else first.whole_object,
            "created": int(time.time()),
            "model": self._name,
        }

        def usage() -> Json:
            read = sum(len(prompt.tokens) for prompt, _, _ in jobs[:: body.n])
            written = sum(choice.token_count for _, choice, _ in jobs)
            return {
                "prompt_tokens": read,
                "completion_tokens": written,
                "total_tokens": read + written,
            }

        async def events() -> AsyncIterator[str]:
            has_usage = body.stream_options.include_usage
            chunk = head | ({"usage": None} if has_usage else {})
            try:
                async with contextlib.aclosing(self._pieces(jobs)) as pieces:
                    async for form, piece in pieces:
                        yield _event(chunk | {"choices": [form.chunk(piece)]})
            except Refusal as refusal:
                yield _event(refusal.body())
                return
            if has_usage:
                yield _event(head | {"choices": [], "usage": usage()})
            yield "data: [DONE]\n\n"

        if body.stream:
            return StreamingResponse(events(), media_type="text/event-stream")
        async for form, piece in self._pieces(jobs):
            form.pieces.append(piece)
        return JSONResponse(head | {"choices": [x.whole() for _, _, x in jobs], "usage": usage()})


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"
