"""Generates with the program of a decoder-only language model."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from graph_quant_runtime.errors import GraphQuantError, require
from graph_quant_runtime.folder import GENERATION_CONFIG, read_text
from graph_quant_runtime.generation_options import Generation
from graph_quant_runtime.kept_prompts import KeptPrompts
from graph_quant_runtime.locks import cached_property
from graph_quant_runtime.program import Array, Interface, SavedProgram
from graph_quant_runtime.sequence import (
    NO_DISTRIBUTION,
    PAGE,
    Picking,
    Status,
    Tokens,
    TokenSequence,
)
from graph_quant_runtime.sharing import SharedSteps
from graph_quant_runtime.tokenizer import Tokenizer

if TYPE_CHECKING:
    from graph_quant_runtime.chat_template import ChatTemplate

Message = Mapping[str, object]


def _check_messages(messages: object) -> None:
    require(
        isinstance(messages, list | tuple)
        and messages
        and all(isinstance(x, Mapping) and isinstance(x.get("role"), str) for x in messages)
        and all(isinstance(x.get("content"), str | list) or x.get("tool_calls") for x in messages),
        'messages must be a list such as [{"role": "user", "content": "Hello"}]',
    )


class LanguageModel:
    def __init__(self, program: SavedProgram, interface: Interface) -> None:
        self._folder, self._interface = program.file.parent.absolute(), interface
        self.context: int = interface["context"]
        self._defaults = self._generation_config()
        self._prompts = KeptPrompts(interface["reuse_prompts"])

        def take_steps(sequences: Sequence[TokenSequence], signal: Array, seconds: float) -> None:
            arrays = [x for sequence in sequences for x in sequence.arrays()]
            program.decode(arrays, [len(x.pages) for x in sequences], signal, seconds)

        self._steps = SharedSteps(take_steps)

    def _generation_config(self) -> dict[str, object]:
        file = self._folder / GENERATION_CONFIG
        if not file.exists():
            return dict(self._interface["generation_config"])
        try:
            return dict(json.loads(read_text(file)))
        except (ValueError, TypeError) as error:
            raise GraphQuantError(f"{file} is no JSON object ({error}); correct it") from error

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._folder, self._interface)

    @cached_property
    def template(self) -> "ChatTemplate":
        from graph_quant_runtime.chat_template import ChatTemplate

        require(
            self._interface.get("chat_templates"),
            f"{self._folder} has no chat template; pass the ids from tokenize to generate",
        )
        return ChatTemplate(self._interface["chat_templates"], self._interface["special_tokens"])

    def _too_long(self, size: str) -> GraphQuantError:
        return GraphQuantError(
            f"the prompt has {size}, which leaves no room in the program's context of "
            f"{self.context} tokens; {self._interface['context_advice']}"
        )

    def chat_prompt(
        self, messages: Sequence[Message], variables: Mapping[str, object]
    ) -> list[int]:
        _check_messages(messages)
        text = self.template.render(messages, variables)
        if len(text) > self.context * self._interface["longest_token"]:
            raise self._too_long(f"{len(text)} characters")
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def _checked_prompt(self, token_ids: object) -> Tokens:
        try:
            prompt = np.asarray(token_ids)
        except (TypeError, ValueError, RuntimeError):
            prompt = np.empty(0)
        require(
            prompt.ndim == 1 and prompt.size and prompt.dtype.kind in "iu",
            "the prompt must be one list of token ids, with at least one in it",
        )
        if len(prompt) >= self.context:
            raise self._too_long(f"{len(prompt)} tokens")
        count = self._interface["readable_tokens"]
        require(
            prompt.min() >= 0 and prompt.max() < count,
            f"the prompt has a token outside the vocabulary, whose ids are 0 to {count - 1}",
        )
        return prompt.astype(np.int64).reshape(-1)

    def generate(self, token_ids: object, options: Mapping[str, object]) -> Iterator[int]:
        """Checks the request at once, and returns an iterator that does the work."""
        prompt, generation = self._checked_prompt(token_ids), Generation(options, self._defaults)
        final_length = generation.final_length(len(prompt), self.context)
        return self._new_tokens(prompt, generation.picking(len(prompt)), final_length)

    def _new_tokens(self, prompt: Tokens, picking: Picking, final_length: int) -> Iterator[int]:
        sizes = self._interface["page_bytes"], self._interface["memory_size"]
        sequence = self._prompts.beginning_of(prompt) or TokenSequence(*sizes)
        sequence.set_tokens(prompt)
        with self._steps.joined() as caller:
            caller.is_streaming = True
            while sequence.status == Status.RUNNING and sequence.length < final_length:
                seen = sequence.length
                end = min(seen + PAGE, final_length)
                # The first token goes out as soon as it is there.
                sequence.ask_for_tokens(picking, seen + 1 if seen == len(prompt) else end, end)
                self._steps.run(caller, [sequence])
                require(sequence.status != Status.NO_DISTRIBUTION, NO_DISTRIBUTION)
                yield from sequence.tokens[seen:].tolist()
        self._prompts.keep([sequence])
