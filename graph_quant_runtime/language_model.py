"""Generates with the program of a decoder-only language model."""

import contextlib
import itertools
import json
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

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


class PromptLimits(NamedTuple):
    """What a model can read. The interface has entries of these names."""

    context: int
    context_advice: str
    readable_tokens: int
    # In characters.
    longest_token: int

    def _too_long(self, size: str) -> GraphQuantError:
        return GraphQuantError(
            f"the prompt has {size}, which leaves no room in the context of "
            f"{self.context} tokens; {self.context_advice}"
        )

    def checked_text(self, text: str) -> str:
        """Refuses a text that cannot fit, without the time that tokenizing it would take."""
        if len(text) > self.context * self.longest_token:
            raise self._too_long(f"{len(text)} characters")
        return text

    def checked_tokens(self, token_ids: object) -> Tokens:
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
        last = self.readable_tokens - 1
        require(
            prompt.min() >= 0 and prompt.max() <= last,
            f"the prompt has a token outside the vocabulary, whose ids are 0 to {last}",
        )
        return prompt.astype(np.int64).reshape(-1)


class LanguageModel:
    def __init__(self, program: SavedProgram, interface: Interface) -> None:
        self.folder, self.interface = program.file.parent.absolute(), interface
        self.limits = PromptLimits(*(interface[name] for name in PromptLimits._fields))
        self.defaults = self._generation_config()
        self.prompts = KeptPrompts(interface["reuse_prompts"])

        def take_steps(sequences: Sequence[TokenSequence], signal: Array, seconds: float) -> None:
            arrays = [x for sequence in sequences for x in sequence.arrays()]
            program.decode(arrays, [len(x.pages) for x in sequences], signal, seconds)

        self._steps = SharedSteps(take_steps)

    def _generation_config(self) -> dict[str, object]:
        file = self.folder / GENERATION_CONFIG
        if not file.exists():
            return dict(self.interface["generation_config"])
        try:
            return dict(json.loads(read_text(file)))
        except (ValueError, TypeError) as error:
            raise GraphQuantError(f"{file} is no JSON object ({error}); correct it") from error

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder, self.interface)

    @cached_property
    def template(self) -> "ChatTemplate":
        from graph_quant_runtime.chat_template import ChatTemplate

        require(
            self.interface.get("chat_templates"),
            "this model has no chat template; give it a plain prompt to continue",
        )
        return ChatTemplate(self.interface["chat_templates"], self.interface["special_tokens"])

    def chat_prompt(
        self, messages: Sequence[Message], variables: Mapping[str, object]
    ) -> list[int]:
        _check_messages(messages)
        text = self.limits.checked_text(self.template.render(messages, variables))
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def generate(self, token_ids: object, options: Mapping[str, object]) -> Iterator[int]:
        """Checks the request at once, and returns an iterator that does the work."""
        prompt = self.limits.checked_tokens(token_ids)
        generation = Generation(options, self.defaults)
        final_length = generation.final_length(len(prompt), self.limits.context)
        steps = self.steps(prompt, generation.picking(len(prompt)), final_length)
        return itertools.chain.from_iterable(steps)

    def steps(
        self,
        prompt: Tokens,
        picking: Picking,
        final_length: int,
        choose: Callable[[Array], int] | None = None,
        private_length: int = 0,
    ) -> Generator[list[int], None, None]:
        """Yields the new tokens every few hundredths of a second, and none during a long prompt.

        `choose` picks each token from its logits, in the place of `picking`.
        """
        sizes = self.interface["page_bytes"], self.interface["memory_size"]
        sequence = self.prompts.beginning_of(prompt) or TokenSequence(*sizes)
        sequence.set_tokens(prompt)
        sequence.private_length = max(sequence.private_length, private_length)
        sequence.window = self.interface["window"]
        logits = np.empty(self.interface["vocabulary"] if choose else 0, np.float32)
        # A reader that stops early leaves a sequence that is still worth keeping.
        with self._steps.joined() as caller, contextlib.suppress(GeneratorExit):
            caller.is_streaming = True
            while sequence.status == Status.RUNNING and sequence.length < final_length:
                seen = sequence.length
                end = min(seen + PAGE, final_length)
                if choose:
                    sequence.ask_for_logits(logits)
                else:
                    # The first token goes out as soon as it is there.
                    sequence.ask_for_tokens(picking, seen + 1 if seen == len(prompt) else end, end)
                self._steps.run(caller, [sequence])
                require(sequence.status != Status.NO_DISTRIBUTION, NO_DISTRIBUTION)
                if choose and not sequence.wants_a_step():
                    sequence.set_tokens(np.append(sequence.tokens, choose(logits)))
                yield sequence.tokens[seen:].tolist()
        self.prompts.keep([sequence])
