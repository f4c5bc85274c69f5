"""The program of an embedder, a reranker or a classifier, from the libraries' own modules."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

import graph_quant_runtime as runtime
from graph_quant._support.errors import required
from graph_quant.capture import capture
from graph_quant.cli.export.tokenizing import TRIAL_TEXTS, describe_tokenizer
from graph_quant.cli.hugging_face import imported_transformers, load_in_float32
from graph_quant.cli.repository import Repository
from graph_quant.config import Config
from graph_quant.passes.pipeline import fuse_quantized_layers
from graph_quant.quantized_graph.standalone import NoProgram, standalone
from graph_quant.record import attach_summary, own_summary, summary
from graph_quant_runtime.encoder import POOLING_MASK, Encoder, Texts
from graph_quant_runtime.program import Interface

if TYPE_CHECKING:
    from transformers import PretrainedConfig

    from graph_quant.cli.export import Export

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
# A tokenizer without a limit gives a huge number.
_NO_LIMIT = 10**9
# A longer text is only tokenized in the check, since the libraries would take minutes on it.
_MOST_CHECKED_TOKENS = 1024
# Relative to the libraries' results. Rounding moves some integer codes, which gives a few percent.
_LARGEST_ERROR = 0.1
_TRIAL_PROMPT = "Find a text that answers this: "


class _Encoder(nn.Module):
    """A library's model as a function of the runtime's inputs, which gives a row for each text."""

    kind = "classifier"

    def __init__(self, model: Any, tokenizer: Any, max_length: int | None) -> None:
        super().__init__()
        self.model, self.tokenizer = model, tokenizer
        self.max_length = max_length if max_length and max_length < _NO_LIMIT else None
        self.names: list[str] = []

    def tokenized(self, samples: Sequence[Texts], prompt: str = "") -> dict[str, Any]:
        columns = [[*column] for column in zip(*samples, strict=True)]
        limit = {"truncation": bool(self.max_length), "max_length": self.max_length}
        return dict(self.tokenizer(*columns, padding=True, return_tensors="pt", **limit))

    def rows(self, features: dict[str, Any]) -> Tensor:
        logits: Tensor = self.model(**features, return_dict=True).logits
        return logits

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.rows(dict(zip(self.names, tensors, strict=True)))

    def expected(self, samples: Sequence[Texts], prompt: str | None) -> np.ndarray:
        """Returns what the library gives its own users."""
        return self.rows(self.tokenized(samples)).numpy()

    def found(
        self, model: runtime.Model, samples: Sequence[Texts], prompt: str | None
    ) -> np.ndarray:
        return model.predict(samples, prompt=prompt)

    def trial_samples(self, texts: list[str]) -> list[list[Texts]]:
        return [[(x,) for x in texts], [*zip(texts, reversed(texts), strict=True)]]

    def trial_prompts(self) -> list[str | None]:
        return [None]

    def settings(self) -> Interface:
        return {"prompts": {}, "default_prompt_name": None}


class _Reranker(_Encoder):
    kind = "reranker"

    def _plain(self, samples: Sequence[Texts]) -> list[Any]:
        return [sample[0] if len(sample) == 1 else sample for sample in samples]

    def tokenized(self, samples: Sequence[Texts], prompt: str = "") -> dict[str, Any]:
        return dict(self.model.preprocess(self._plain(samples), prompt=prompt))

    def rows(self, features: dict[str, Any]) -> Tensor:
        scores: Tensor = self.model.activation_fn(self.model(features)["scores"])
        return scores.squeeze(-1) if self.model.num_labels == 1 else scores

    def expected(self, samples: Sequence[Texts], prompt: str | None) -> np.ndarray:
        return np.asarray(self.model.predict(samples, prompt=prompt, show_progress_bar=False))

    def trial_samples(self, texts: list[str]) -> list[list[Texts]]:
        return super().trial_samples(texts)[1:]

    def trial_prompts(self) -> list[str | None]:
        return [None, _TRIAL_PROMPT]

    def settings(self) -> Interface:
        return {name: getattr(self.model, name) for name in ("prompts", "default_prompt_name")}


class _Embedder(_Reranker):
    kind = "embedder"

    @property
    def pools_without_prompt(self) -> bool:
        return not all(getattr(module, "include_prompt", True) for module in self.model)

    def rows(self, features: dict[str, Any]) -> Tensor:
        pooling_mask = features.pop(POOLING_MASK, None)
        for module in self.model:
            if not getattr(module, "include_prompt", True):
                features["attention_mask"] = pooling_mask
            features = module(features)
        vectors: Tensor = features["sentence_embedding"]
        return vectors

    def expected(self, samples: Sequence[Texts], prompt: str | None) -> np.ndarray:
        texts = self._plain(samples)
        return np.asarray(self.model.encode(texts, prompt=prompt, show_progress_bar=False))

    def found(
        self, model: runtime.Model, samples: Sequence[Texts], prompt: str | None
    ) -> np.ndarray:
        return model.encode(self._plain(samples), prompt=prompt)

    def trial_samples(self, texts: list[str]) -> list[list[Texts]]:
        return [[(x,) for x in texts]]

    def settings(self) -> Interface:
        return super().settings() | {"truncate_dim": self.model.truncate_dim}


def _of_sentence_transformers(repository: Repository, class_name: str) -> _Encoder:
    kinds = {"SentenceTransformer": _Embedder, "CrossEncoder": _Reranker}
    if class_name not in kinds:
        raise NoProgram(f"it is a {class_name}, and the runtime has only dense embedders")
    library = required("sentence_transformers", f"the program of {repository.name}", "hf")
    options = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}, **repository.options}
    model = getattr(library, class_name)(repository.name, **options).eval()
    if hasattr(model[0], "sub_modules"):
        raise NoProgram("it routes its texts to several models")
    # The runtime has one limit for all its texts.
    return kinds[class_name](model, model.tokenizer, model.max_seq_length)


def _is_reranker(config: "PretrainedConfig") -> bool:
    marks = ("sentence_transformers", "sbert_ce_default_activation_function")
    gives_a_score = config.num_labels == 1 and config.problem_type != "regression"
    return gives_a_score or any(hasattr(config, mark) for mark in marks)


def _open(repository: Repository, config: "PretrainedConfig | None") -> _Encoder:
    if config is None:
        settings = repository.json("config_sentence_transformers.json") or {}
        class_name = settings.get("model_type") or "SentenceTransformer"
        return _of_sentence_transformers(repository, class_name)
    if not repository.has_any(("tokenizer*", "vocab*")):
        raise NoProgram("it has no tokenizer; save one there")
    if _is_reranker(config):
        return _of_sentence_transformers(repository, "CrossEncoder")
    transformers = imported_transformers()
    model, _ = load_in_float32(transformers.AutoModelForSequenceClassification, repository)
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository.name, **repository.options)
    limits = (getattr(config, "max_position_embeddings", None), tokenizer.model_max_length)
    return _Encoder(model, tokenizer, min(x for x in limits if x and x > 0))


def _check_tokens(
    encoder: _Encoder, ours: Encoder, samples: list[Texts], prompt: str | None
) -> None:
    prefix = ours.prompt(prompt, None)
    theirs = encoder.tokenized(samples, prefix)
    for row, encoding in enumerate(ours.tokenize(samples, prefix)):
        is_real = theirs["attention_mask"][row] == 1
        for name, found in (("input_ids", encoding.ids), ("token_type_ids", encoding.type_ids)):
            if name in theirs and theirs[name][row, is_real].tolist() != found:
                raise NoProgram("its library prepares a text in a way that tokenizers does not")


def _check(encoder: _Encoder, model: runtime.Model) -> None:
    """Compares tokens exactly, and results within rounding: in a batch, alone and truncated."""
    too_long = "far " * (encoder.max_length or 0) + "end"
    checked_length = min(encoder.max_length or _MOST_CHECKED_TOKENS, _MOST_CHECKED_TOKENS)
    long = "far " * checked_length + "end"
    for prompt in encoder.trial_prompts():
        for samples in encoder.trial_samples([*TRIAL_TEXTS, "", too_long]):
            _check_tokens(encoder, model.part(Encoder), samples, prompt)
        calls = encoder.trial_samples(TRIAL_TEXTS) + encoder.trial_samples(TRIAL_TEXTS[1:2])
        calls += [] if prompt else encoder.trial_samples([long])[:1]
        expected = np.concatenate([encoder.expected(samples, prompt) for samples in calls])
        found = np.concatenate([encoder.found(model, samples, prompt) for samples in calls])
        is_close = found.shape == expected.shape and bool(
            np.linalg.norm(found - expected) <= _LARGEST_ERROR * np.linalg.norm(expected)
        )
        if not is_close:
            raise NoProgram("its program gives other results than its library")


def encoder_export(repository: Repository, config: "PretrainedConfig | None") -> "Export":
    """Exports a classifier that has this config, or else a model of sentence-transformers."""
    encoder = _open(repository, config).eval()
    tokenizer = encoder.tokenizer
    described = describe_tokenizer(tokenizer, Path(repository.name), encoder.max_length)
    if not described:
        raise NoProgram("the tokenizers library cannot run its tokenizer")
    features = encoder.tokenized(encoder.trial_samples(TRIAL_TEXTS[:3])[0])
    example = {name: x for name, x in features.items() if isinstance(x, Tensor)}
    if unknown := sorted(example.keys() - {*_INPUTS}):
        raise NoProgram(f"it takes {unknown[0]}, which a tokenizer does not give")
    if isinstance(encoder, _Embedder) and encoder.pools_without_prompt:
        example[POOLING_MASK] = example["attention_mask"].clone()
    encoder.names = [*example]

    recorded = next(filter(None, (own_summary(part).config for part in encoder.modules())))
    settings = dataclasses.replace(Config(**recorded), skip_padding=True)
    graph = fuse_quantized_layers(capture(encoder, (*example.values(),), {}), settings)
    record = summary(graph)
    record.config = dataclasses.asdict(settings)
    attach_summary(graph, record)
    saved = standalone(graph)
    inputs = zip(saved.interface["inputs"], example, strict=True)
    interface = {
        "kind": encoder.kind,
        "labels": record.labels,
        "inputs": [known | {"name": name} for known, name in inputs],
        "row_shape": [*encoder(*example.values()).shape[1:]],
        "max_length": encoder.max_length,
        "truncation_side": tokenizer.truncation_side,
        "padding_side": tokenizer.padding_side,
        "pad_id": tokenizer.pad_token_id,
        "pad_type_id": tokenizer.pad_token_type_id,
        "special_ids": tokenizer.all_special_ids,
        **described,
        **encoder.settings(),
    }
    return dataclasses.replace(saved, interface=interface), lambda model: _check(encoder, model)
