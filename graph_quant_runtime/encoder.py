"""Tokenizes, sorts and batches texts for the program of an embedder, a reranker or a classifier."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from graph_quant_runtime.errors import GraphQuantError, require
from graph_quant_runtime.program import Array, Interface, SavedProgram
from graph_quant_runtime.tokenizer import Encoding, Sample, Tokenizer, check_texts

# One text, or a pair.
Texts = Sequence[str]
# The input that is like the attention mask, but has zeros for a prompt's tokens too.
POOLING_MASK = "pooling_mask"
# With their padding. A larger batch is no faster, and its values leave the cache.
_BATCH_TOKENS_OF_A_THREAD = 512


def as_list(items: object, what: str) -> list[object]:
    if isinstance(items, bytes | Mapping) or not isinstance(items, Iterable):
        raise GraphQuantError(f"expected {what}, not {type(items).__name__}")
    return list(items)


def _prompted(sample: Texts, prompt: str) -> Sample:
    return (prompt + sample[0], sample[1]) if len(sample) > 1 else prompt + sample[0]


class Encoder:
    def __init__(self, program: SavedProgram, interface: Interface) -> None:
        self._program, self._interface = program, interface
        self._tokenizer = Tokenizer(program.file.parent, interface)
        self._input_names = [one["name"] for one in interface["inputs"]]
        self._batch_tokens = _BATCH_TOKENS_OF_A_THREAD * program.threads
        # How many of an embedder's values `encode` keeps by default.
        self.truncate_dim: int | None = interface.get("truncate_dim")
        self.max_length: int | None = interface["max_length"]

    def prompt(self, prompt: str | None, prompt_name: str | None) -> str:
        """Returns the text to put first, chosen as sentence-transformers does."""
        prompts = self._interface["prompts"]
        if prompt is not None:
            if prompt_name is not None:
                logging.getLogger("graph_quant").warning("prompt_name is ignored beside prompt.")
            check_texts([prompt])
            return prompt
        if prompt_name is None:
            return prompts.get(self._interface["default_prompt_name"]) or ""
        require(
            isinstance(prompt_name, str) and prompt_name in prompts,
            f"the model has no prompt named {prompt_name!r}; it has {[*prompts]}",
        )
        return prompts[prompt_name] or ""

    def tokenize(self, samples: Sequence[Texts], prompt: str) -> list[Encoding]:
        check_texts(text for sample in samples for text in sample)
        prompted = [_prompted(sample, prompt) for sample in samples]
        return self._tokenizer.encode_all(prompted, in_parallel=self._program.threads > 1)

    def is_cut(self, sample: Texts, prompt: str, encoding: Encoding) -> bool:
        """Whether the sample is longer than its encoding."""
        is_full = len(encoding) == self.max_length
        return is_full and self._tokenizer.is_truncated(_prompted(sample, prompt))

    def _prompt_length(self, prompt: str) -> int:
        if not prompt or POOLING_MASK not in self._input_names:
            return 0
        ids = self._tokenizer.encode(prompt).ids
        return len(ids) - (bool(ids) and ids[-1] in self._interface["special_ids"])

    def _batches(self, lengths: list[int], batch_size: int | None) -> Iterator[list[int]]:
        """Yields the indices of each batch's texts, the longest first."""
        order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
        first = 0
        while first < len(order):
            count = max(1, self._batch_tokens // max(lengths[order[first]], 1))
            count = min(count, batch_size or count)
            yield order[first : first + count]
            first += count

    def _run_batch(self, encodings: list[Encoding], prompt_length: int) -> Array:
        interface = self._interface
        width = max(len(encodings[0]), 1)
        ids, types, mask, pooled = np.zeros((4, len(encodings), width), np.int64)
        ids[:], types[:] = interface["pad_id"], interface["pad_type_id"]
        for row, encoding in enumerate(encodings):
            first = width - len(encoding) if interface["padding_side"] == "left" else 0
            end = first + len(encoding)
            ids[row, first:end], types[row, first:end] = encoding.ids, encoding.type_ids
            mask[row, first:end] = pooled[row, first + prompt_length : end] = 1
        arrays = {
            "input_ids": ids,
            "token_type_ids": types,
            "attention_mask": mask,
            POOLING_MASK: pooled,
        }
        (rows,) = self._program.run([arrays[name] for name in self._input_names], 1)
        if rows.shape != (len(encodings), *interface["row_shape"]):
            raise GraphQuantError(f"{self._program.file} is damaged: it gives shape {rows.shape}")
        return rows

    def run(
        self, samples: Sequence[Texts], prompt: str, batch_size: int | None, *, truncation: bool
    ) -> Array:
        """Returns a row of float32 values for each sample."""
        require(
            batch_size is None or (isinstance(batch_size, int) and batch_size > 0),
            f"batch_size must be a positive integer, not {batch_size!r}",
        )
        encodings = self.tokenize(samples, prompt)
        for index, sample in enumerate(() if truncation else samples):
            if self.is_cut(sample, prompt, encodings[index]):
                raise GraphQuantError(
                    f"text {index} is longer than the model's limit of {self.max_length} tokens; "
                    "split it, or pass truncation=True"
                )
        return self.run_encodings(encodings, prompt, batch_size)

    def run_encodings(
        self, encodings: list[Encoding], prompt: str, batch_size: int | None = None
    ) -> Array:
        prompt_length = self._prompt_length(prompt)
        results = np.empty((len(encodings), *self._interface["row_shape"]), np.float32)
        for batch in self._batches([*map(len, encodings)], batch_size):
            results[batch] = self._run_batch([encodings[index] for index in batch], prompt_length)
        return results
