"""A choice as the JSON of a chat completion or a text completion, whole or in chunks."""

from graph_quant_runtime.server.choice import Logprobs, Piece
from graph_quant_runtime.server.requests import Json
from graph_quant_runtime.server.tools import Tools
from graph_quant_runtime.server.vocabulary import Vocabulary


class _Form:
    def __init__(self, index: int, vocabulary: Vocabulary | None) -> None:
        """Takes a vocabulary if the request asks for log-probabilities."""
        self._index, self._vocabulary = index, vocabulary
        self.pieces: list[Piece] = []

    def _joined(self) -> Piece:
        text = "".join(piece.text for piece in self.pieces)
        logprobs = [x for piece in self.pieces for x in piece.logprobs]
        return Piece(text, logprobs, self.pieces[-1].finish_reason)

    def _token(self, token: int, value: float) -> Json:
        assert self._vocabulary is not None
        content = self._vocabulary.bytes_of(token)
        text = content.decode(errors="backslashreplace")
        return {"token": text, "logprob": value, "bytes": [*content]}


class CompletionForm(_Form):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, index: int, vocabulary: Vocabulary | None, echo: str) -> None:
        super().__init__(index, vocabulary)
        self._echo = echo

    def _logprobs(self, found: list[Logprobs]) -> Json:
        def with_best(one: Logprobs) -> dict[str, float]:
            return {self._token(*x)["token"]: x[1] for x in (*one.best, one[:2])}

        return {
            "tokens": [self._token(*x[:2])["token"] for x in found],
            "token_logprobs": [x.value for x in found],
            "top_logprobs": [*map(with_best, found)],
            "text_offset": [x.offset for x in found],
        }

    def chunk(self, piece: Piece) -> Json:
        text, self._echo = self._echo + piece.text, ""
        logprobs = self._vocabulary and self._logprobs(piece.logprobs)
        reason = piece.finish_reason
        return {"index": self._index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def whole(self) -> Json:
        return self.chunk(self._joined())


class ChatForm(_Form):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, index: int, vocabulary: Vocabulary | None, tools: Tools) -> None:
        super().__init__(index, vocabulary)
        self._tools = tools
        # The text that may be a part of a tool call.
        self._held = ""
        self._has_begun = False

    def _logprobs(self, found: list[Logprobs]) -> Json:
        content = [
            self._token(*one[:2]) | {"top_logprobs": [self._token(*x) for x in one.best]}
            for one in found
        ]
        return {"content": content, "refusal": None}

    def chunk(self, piece: Piece) -> Json:
        text, reason = self._held + piece.text, piece.finish_reason
        end = self._tools.content_end(text)
        content, self._held = text[:end], text[end:]
        delta: Json = {} if self._has_begun else {"role": "assistant"}
        self._has_begun = True
        if reason:
            content, calls = self._tools.split(text)
            if calls:
                delta["tool_calls"] = [{"index": i, **call} for i, call in enumerate(calls)]
                reason = "tool_calls" if reason == "stop" else reason
        delta["content"] = None if "tool_calls" in delta and not content.strip() else content
        logprobs = self._vocabulary and self._logprobs(piece.logprobs)
        return {"index": self._index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}

    def whole(self) -> Json:
        choice = self.chunk(self._joined())
        message = choice.pop("delta") | {"refusal": None}
        for call in message.get("tool_calls", ()):
            del call["index"]
        return choice | {"message": message}
