"""What the server needs of a model, and how a folder's program provides it."""

import argparse
import contextlib
import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from graph_quant_runtime.encoder import Encoder, Texts
from graph_quant_runtime.errors import require
from graph_quant_runtime.kept_prompts import KeptPrompts
from graph_quant_runtime.language_model import LanguageModel, Message, PromptLimits
from graph_quant_runtime.model import load
from graph_quant_runtime.program import FOLDER_PROGRAM, Array
from graph_quant_runtime.sequence import Picking, Tokens
from graph_quant_runtime.tokenizer import tokenizer_json

LANGUAGE_MODEL, EMBEDDER, RERANKER = "language model", "embedder", "reranker"


@dataclass(frozen=True)
class Prompt:
    tokens: Tokens
    # How many of the tokens are the client's, before those that open the assistant's turn.
    private_length: int
    # The model's other inputs, such as images.
    extras: Mapping[str, object] = field(default_factory=dict)


class Reader(Protocol):
    """The receiver of one answer's tokens."""

    picking: Picking
    final_length: int
    # Whether `choose` must pick the tokens, since `picking` alone does not say how.
    needs_logits: bool

    def choose(self, logits: Array) -> int: ...

    def add(self, tokens: list[int]) -> bool:
        """Takes new tokens, which may be none, and returns whether it wants more."""


class Writer(Protocol):
    """A language model. Several threads may call `write` at once."""

    kind: str
    limits: PromptLimits
    # How many logits it gives.
    vocabulary: int
    # Its generation config, and the source of its chat template.
    defaults: Mapping[str, object]
    template: str

    def tokenize(self, text: str) -> list[int]: ...
    def decode(self, tokens: Sequence[int], skips_special_tokens: bool = True) -> str: ...
    def tokenizer_json(self) -> str: ...
    def chat_prompt(self, messages: list[Message], variables: Mapping[str, object]) -> Prompt: ...
    def write(self, prompt: Prompt, reader: Reader) -> None: ...


class Encoded(NamedTuple):
    """An embedder's or a reranker's result for one sample."""

    values: Array
    token_count: int
    is_cut: bool


class Scorer(Protocol):
    """An embedder or a reranker. One thread calls it."""

    kind: str
    max_length: int | None

    def run(self, samples: Sequence[Texts]) -> list[Encoded]: ...


class _ProgramWriter:
    kind = LANGUAGE_MODEL

    def __init__(self, model: LanguageModel, kept_tokens: int) -> None:
        self._model, interface = model, model.interface
        self.limits, self.vocabulary = model.limits, interface["vocabulary"]
        self.defaults: Mapping[str, object] = model.defaults
        self.decode = model.tokenizer.decode
        self.template = " ".join(interface["chat_templates"].values())
        # Otherwise the time of an answer would tell how other clients' prompts begin.
        self._may_share_any_prefix = bool(interface["reuse_prompts"])
        if not interface["memory_size"]:
            model.prompts = KeptPrompts(max(kept_tokens, interface["reuse_prompts"]))

    def tokenize(self, text: str) -> list[int]:
        return self._model.tokenizer.encode(text).ids

    def tokenizer_json(self) -> str:
        return tokenizer_json(self._model.folder, self._model.interface)

    def chat_prompt(self, messages: list[Message], variables: Mapping[str, object]) -> Prompt:
        require(
            all(isinstance(message["content"], str) for message in messages),
            "this model reads only text",
        )
        model = self._model
        tokens = self.limits.checked_tokens(model.chat_prompt(messages, variables))
        own_part = model.chat_prompt(messages, {**variables, "add_generation_prompt": False})
        return Prompt(tokens, min(len(own_part), len(tokens) - 1))

    def write(self, prompt: Prompt, reader: Reader) -> None:
        choose = reader.choose if reader.needs_logits else None
        private_length = 0 if self._may_share_any_prefix else prompt.private_length
        rules = reader.picking, reader.final_length, choose, private_length
        with contextlib.closing(self._model.steps(prompt.tokens, *rules)) as steps:
            for tokens in steps:
                if not reader.add(tokens):
                    break


class _ProgramScorer:
    def __init__(self, encoder: Encoder, kind: str) -> None:
        self._encoder, self.kind, self.max_length = encoder, kind, encoder.max_length

    def run(self, samples: Sequence[Texts]) -> list[Encoded]:
        encoder = self._encoder
        prompt = encoder.prompt(None, None)
        encodings = encoder.tokenize(samples, prompt)
        rows = encoder.run_encodings(encodings, prompt).reshape(len(samples), -1)
        return [
            Encoded(row[: encoder.truncate_dim], len(x), encoder.is_cut(sample, prompt, x))
            for sample, x, row in zip(samples, encodings, rows, strict=True)
        ]


def open_backend(folder: str, options: argparse.Namespace) -> Writer | Scorer:
    require(
        Path(folder).is_dir(),
        f"{folder} is not a folder; write one with `graph-quant quantize MODEL -o FOLDER/`",
    )
    if not Path(folder, FOLDER_PROGRAM).exists() and importlib.util.find_spec("graph_quant"):
        through_transformers = importlib.import_module("graph_quant.cli.serve")
        backend: Writer | Scorer = through_transformers.open_backend(folder, options)
        return backend
    model = load(folder, options.threads)
    if model.kind == LANGUAGE_MODEL:
        return _ProgramWriter(model.part(LanguageModel), options.kept_tokens)
    require(
        model.kind in (EMBEDDER, RERANKER),
        f"{folder} is a {model.kind}, and the server has routes only for language models, "
        "embedders and rerankers",
    )
    return _ProgramScorer(model.part(Encoder), model.kind)
