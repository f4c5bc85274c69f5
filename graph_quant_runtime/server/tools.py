"""A chat request's messages and tools, as a template takes them, and the calls in an answer."""

import json
import re
import uuid

from graph_quant_runtime.language_model import Message
from graph_quant_runtime.server.choice import open_end
from graph_quant_runtime.server.requests import ChatMessage, ChatRequest, Json, Refusal, TextPart

# The form in which the templates of Qwen, Hermes and many others ask for a call.
_OPENING = "<tool_call>"
_MARKED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
# transformers would read these as its own arguments, and the first as a template to run.
_NO_VARIABLES = ("chat_template", "tokenize", "conversation", "messages", "tools", "padding")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


def _as_message(message: ChatMessage, template: str) -> Json:
    content: object = message.content or ""
    if message.content is None and not message.tool_calls:
        raise Refusal("each message needs content", "messages")
    if isinstance(parts := message.content, list):
        texts = [part.text for part in parts if isinstance(part, TextPart)]
        content = "\n".join(texts) if len(texts) == len(parts) else [x.model_dump() for x in parts]
    role = "system" if message.role == "developer" else message.role
    named = message.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
    result: Json = {"role": role, "content": content, **named}
    try:
        calls = [
            {"name": x.function.name, "arguments": json.loads(x.function.arguments)}
            for x in message.tool_calls
        ]
    except (ValueError, RecursionError):
        raise Refusal("a tool call's arguments must be JSON", "messages") from None
    if calls and "tool_calls" in template:
        pairs = zip(message.tool_calls, calls, strict=True)
        result["tool_calls"] = [{"id": x.id, "type": x.type, "function": y} for x, y in pairs]
    elif calls:
        _append(result, "\n".join(json.dumps(call, ensure_ascii=False) for call in calls))
    return result


def _append(message: Json, text: str) -> None:
    content = message["content"]
    if isinstance(content, list):
        content.append({"type": "text", "text": text})
    else:
        message["content"] = f"{content}\n\n{text}" if content else text


def _tool_call(name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}


class Tools:
    """The tools that an answer may call, or must."""

    def __init__(self, body: ChatRequest, template: str) -> None:
        self._body, self._template = body, template
        choice = body.tool_choice
        tools = [] if choice == "none" else body.tools
        if not isinstance(choice, str):
            tools = [x for x in tools if x.function.name == choice.function.name]
        self._functions = {tool.function.name: tool.function for tool in tools}
        self.is_forced = choice not in ("none", "auto")
        if self.is_forced and not tools:
            raise Refusal("it asks for a tool that `tools` lacks", "tool_choice")
        if tools and body.response_format.type != "text":
            raise Refusal("it cannot be combined with tools", "response_format")
        can_choose = _OPENING in template and "<function=" not in template
        if tools and not self.is_forced and not (can_choose and "tools" in template):
            message = 'this model has no known way to choose; pass "required", "none" or a function'
            raise Refusal(message, "tool_choice")
        if not self.is_forced and any(tool.function.strict for tool in tools):
            raise Refusal('`strict` needs a tool_choice of "required" or a function', "tools")

    def template_input(self) -> tuple[list[Message], Json]:
        """Returns the messages, and the template's other variables."""
        messages = [_as_message(message, self._template) for message in self._body.messages]
        functions = [
            x.model_dump(exclude={"strict"}, exclude_none=True) for x in self._functions.values()
        ]
        variables = dict(self._body.chat_template_kwargs)
        for name, value in variables.items():
            is_read = name.isidentifier() and re.search(rf"\b{name}\b", self._template)
            if name in _NO_VARIABLES or not is_read or isinstance(value, dict | list):
                message = "it is no plain variable of this model's template"
                raise Refusal(message, f"chat_template_kwargs.{name[:100]}")
        if functions and "tools" in self._template:
            variables["tools"] = [{"type": "function", "function": x} for x in functions]
        elif functions:
            listed = json.dumps(functions, ensure_ascii=False)
            _append(
                messages[-1], f"Answer in JSON, with a call of one of these functions: {listed}"
            )
        return [*messages], variables

    def schemas(self) -> dict[str, Json]:
        """Returns the schema of each function's arguments, if the answer must be a call."""
        functions = self._functions.values() if self.is_forced else ()
        return {x.name: {"type": "object"} | (x.parameters or _NO_PARAMETERS) for x in functions}

    def content_end(self, text: str) -> int:
        """Returns how much of an unfinished answer is sure to be no part of a call."""
        if self.is_forced or not self._functions:
            return 0 if self.is_forced else len(text)
        return text.index(_OPENING) if _OPENING in text else len(text) - open_end(text, [_OPENING])

    def split(self, text: str) -> tuple[str, list[Json]]:
        """Returns a finished answer's content and calls. What is no whole call stays content."""
        if not self._functions:
            return text, []
        sources = [text] if self.is_forced else _MARKED_CALL.findall(text)
        try:
            calls = [(x["name"], x["arguments"]) for x in map(json.loads, sources)]
            are_valid = all(name in self._functions and isinstance(x, dict) for name, x in calls)
        except (ValueError, KeyError, TypeError, RecursionError):
            are_valid = False
        if not are_valid:
            return text, []
        content = "" if self.is_forced else _MARKED_CALL.sub("", text)
        calls = calls if self._body.parallel_tool_calls else calls[:1]
        return content, [_tool_call(name, json.dumps(x, ensure_ascii=False)) for name, x in calls]
