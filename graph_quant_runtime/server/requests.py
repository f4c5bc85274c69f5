"""The bodies of requests. A field that is not listed here, or has another value, is refused."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from graph_quant_runtime.errors import GraphQuantError

MOST_CHOICES, MOST_TEXTS, MOST_CHARACTERS = 16, 2048, 100_000
_SHOWN_CHARACTERS = 300

Count = Annotated[int, Field(ge=1, lt=2**31)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Alternatives = Annotated[int, Field(ge=0, le=20)]
Stop = Annotated[str, Field(min_length=1, max_length=1000)]
Text = Annotated[str, Field(min_length=1)]
Json = dict[str, Any]


class Refusal(Exception):
    """An error for the client. `field` names the part of its request that is at fault."""

    def __init__(self, message: str, field: str | None = None, status: int = 400) -> None:
        message = message[: 2 * _SHOWN_CHARACTERS]
        super().__init__(f"{field}: {message}" if field else message)
        self.field, self.status = field, status

    def body(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        codes = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
        code = "model_not_found" if self.status == 404 and self.field else codes.get(self.status)
        return {"error": {"message": str(self), "type": kind, "param": self.field, "code": code}}


@contextlib.contextmanager
def blaming(field: str) -> Iterator[None]:
    try:
        yield
    except GraphQuantError as error:
        raise Refusal(str(error), field) from None


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        """Clients send null for what they leave out, also in fields that we lack."""
        if not isinstance(given, dict):
            return given
        return {name: x for name, x in given.items() if x is not None or name == "max_tokens"}


class Body(_Strict):
    model: str | None = None
    # A label for the client's own records, which changes no answer.
    user: str | None = None


class StreamOptions(_Strict):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class JsonSchema(_Strict):
    name: str | None = None
    description: str | None = None
    json_schema: Json = Field(default={}, alias="schema")
    # The answer fits the schema either way.
    strict: bool = True


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Writing(Body):
    """What chat and completion requests share."""

    max_tokens: Count | None = None
    n: Count = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Share | None = None
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    # OpenAI lacks these, and other open servers have them.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Share | None = None
    min_tokens: Annotated[int, Field(ge=0, lt=2**31)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None


class CompletionRequest(Writing):
    prompt: Text | list[Text] | list[int] | list[list[int]]
    max_tokens: Count | None = 16
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class TextPart(_Strict):
    type: Literal["text"]
    text: str


class ImageUrl(_Strict):
    # The server fetches nothing.
    url: Annotated[str, Field(pattern=r"^data:image/[a-z]+;base64,")]
    detail: Literal["auto"] = "auto"


class ImagePart(_Strict):
    type: Literal["image_url"]
    image_url: ImageUrl


class Call(_Strict):
    name: str
    arguments: str
    # The openai client adds this to the messages that it has parsed.
    parsed_arguments: Any = None


class ToolCall(_Strict):
    id: str
    type: Literal["function"] = "function"
    function: Call
    index: int | None = None


class ChatMessage(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    # A client sends these back as it got or parsed them.
    annotations: Annotated[list[Any], Field(max_length=0)] = []
    parsed: Any = None


class Function(_Strict):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Tool(_Strict):
    type: Literal["function"]
    function: Function


class ChatRequest(Writing):
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=4096)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives | None = None
    tools: Annotated[list[Tool], Field(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = {}
    safety_identifier: str | None = None
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    modalities: list[Literal["text"]] = ["text"]


class EmbeddingRequest(Body):
    # Token ids are refused, since clients make those with OpenAI's tokenizer.
    input: Text | Annotated[list[Text], Field(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    truncate: bool = False


class Document(_Strict):
    text: str


class RerankRequest(Body):
    query: Text
    documents: Annotated[list[str | Document], Field(min_length=1)]
    top_n: Count | None = None
    return_documents: bool = False
    rank_fields: list[Literal["text"]] = ["text"]


_Body = TypeVar("_Body", bound=Body)


def parsed(kind: type[_Body], content: bytes) -> _Body:
    try:
        return kind.model_validate_json(content)
    except ValidationError as invalid:
        errors = invalid.errors(include_input=False, include_url=False)
    # Of a union's alternatives, the one that got furthest is the one that was meant.
    first = errors[0]["loc"][:1]
    error = max((x for x in errors[:50] if x["loc"][:1] == first), key=lambda x: len(x["loc"]))
    path = [
        str(x) for x in error["loc"] if "[" not in str(x) and x not in ("str", "constrained-str")
    ]
    message = (
        "this server does not support it" if error["type"] == "extra_forbidden" else error["msg"]
    )
    raise Refusal(message, ".".join(path)[:_SHOWN_CHARACTERS] or None)
