"""A model's tokens as bytes, and the JSON schemas that llguidance holds them to."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from graph_quant_runtime.errors import GraphQuantError, require
from graph_quant_runtime.locks import cached_property
from graph_quant_runtime.server.backends import Writer
from graph_quant_runtime.server.requests import Json

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_LAYOUT = {
    # With free white space, a small model may write nothing else.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # A keyword that llguidance cannot hold an answer to is then refused.
    "lenient": False,
    "coerce_one_of": False,
}


def _json_rule(schema: Json) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT})}"


class Vocabulary:
    def __init__(self, model: Writer, end_tokens: Sequence[int]) -> None:
        self._model = model
        self._end_tokens = [token for token in end_tokens if token < model.vocabulary]
        # Many tokenizers drop the space of a text's first token, so each is decoded after this.
        self._anchor = model.tokenize("a")

    @cached_property
    def _guide(self) -> "LLTokenizer":
        """It takes up to a second to make, so only a request that needs it does that."""
        import llguidance

        source, ends = self._model.tokenizer_json(), self._end_tokens or None
        try:
            guide = llguidance.LLTokenizer(source, eos_token=ends)
            if guide.vocab_size < self._model.vocabulary:
                guide = llguidance.LLTokenizer(source, self._model.vocabulary, ends)
        except ValueError as error:
            raise GraphQuantError(f"llguidance cannot read this tokenizer ({error})") from error
        return guide

    def bytes_of(self, token: int) -> bytes:
        before, after = (
            self._model.decode(x, False) for x in (self._anchor, [*self._anchor, token])
        )
        text = after[len(before) :]
        return self._guide.decode_bytes([token]) if _UNFINISHED in text else text.encode()

    def _matcher(self, rules: Sequence[str]) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        grammar, limits = "\n".join(rules), LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._guide, grammar, log_level=0, limits=limits)
        problem = matcher.get_error().partition("\n")[0]
        require(not matcher.is_error(), f"the schema cannot be used: {problem}")
        return matcher

    def matcher(self, schema: Json) -> "LLMatcher":
        """Returns the state of a text that is to be JSON of that schema."""
        return self._matcher([f"start: {_json_rule(schema)}"])

    def call_matcher(self, schemas: Mapping[str, Json]) -> "LLMatcher":
        """Returns the state of a text that is to call one of these functions, by their names."""
        rules = [f"start: {' | '.join(f'call_{index}' for index in range(len(schemas)))}"]
        for index, (name, schema) in enumerate(schemas.items()):
            opening = json.dumps(f'{{"name": "{name}", "arguments": ')
            rules += [f'call_{index}: {opening} arguments_{index} "}}"']
            rules += [f"arguments_{index}: {_json_rule(schema)}"]
        return self._matcher(rules)
