"""Renders a chat template in Jinja's sandbox, with the names that transformers gives it."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from graph_quant_runtime.errors import GraphQuantError


class _GenerationBlocks(Extension):
    """Accepts the tags that mark an assistant's words for training. They change no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Returns plain JSON. Jinja's own filter escapes it for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        """Takes the template named "default", and one named "tool_use" if the model has that."""
        self._sources, self._special_tokens = sources, special_tokens
        self._environment = ImmutableSandboxedEnvironment(
            loader=jinja2.DictLoader(sources),
            extensions=[_GenerationBlocks, loopcontrols],
            trim_blocks=True,
            lstrip_blocks=True,
        )
        self._environment.filters["tojson"] = _to_json
        self._environment.globals["raise_exception"] = _raise_exception
        self._environment.globals["strftime_now"] = lambda x: datetime.datetime.now().strftime(x)

    def render(self, messages: Sequence[object], variables: Mapping[str, object]) -> str:
        """Returns the prompt for the assistant's next message."""
        uses_tools = variables.get("tools") is not None and "tool_use" in self._sources
        usual = {"tools": None, "documents": None, "add_generation_prompt": True}
        try:
            template = self._environment.get_template("tool_use" if uses_tools else "default")
            return template.render(
                {**self._special_tokens, **usual, **variables}, messages=messages
            )
        except Exception as error:
            raise GraphQuantError(
                f"the model's chat template refuses these messages: {error}"
            ) from error
