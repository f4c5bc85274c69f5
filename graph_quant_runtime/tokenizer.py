"""A folder's tokenizer, over the tokenizers library before or after its version 1."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from graph_quant_runtime.errors import GraphQuantError, require
from graph_quant_runtime.folder import TOKENIZER_FILE, unchanged_text
from graph_quant_runtime.heap import trim_heap
from graph_quant_runtime.program import Interface

# One text, or a pair.
Sample = str | tuple[str, str]
# Fewer are not worth waking the library's own threads for.
_LEAST_SAMPLES_IN_PARALLEL = 16


class Encoding(Protocol):
    ids: list[int]
    type_ids: list[int]

    def __len__(self) -> int: ...


def check_texts(texts: Iterable[object]) -> None:
    for text in texts:
        if not isinstance(text, str):
            raise GraphQuantError(f"a text must be a str, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeError as error:
            raise GraphQuantError(
                f"a text is not valid Unicode ({error}); decode it with errors='replace'"
            ) from None


class _Version0:
    def __init__(self, library: Any, source: str, interface: Interface) -> None:
        self._backend = library.Tokenizer.from_str(source)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = interface["splits_special_tokens"]
        if limit := interface.get("max_length"):
            self._backend.enable_truncation(limit, direction=interface["truncation_side"])
        self.encode_batch, self.decode = self._backend.encode_batch_fast, self._backend.decode

    def encode(self, sample: Sample, *, add_special_tokens: bool = True) -> Any:
        texts = (sample,) if isinstance(sample, str) else sample
        return self._backend.encode(*texts, add_special_tokens=add_special_tokens)

    def is_truncated(self, sample: Sample) -> bool:
        return bool(self.encode(sample).overflowing)


class _Version1:
    def __init__(self, library: Any, source: str, interface: Interface) -> None:
        editable = library.Tokenizer.from_str(source)
        editable.padding = editable.truncation = None
        if limit := interface.get("max_length"):
            editable.truncation = library.Truncation(limit, direction=interface["truncation_side"])
        self._backend = backend = editable.compile()
        special = {"encode_special_tokens": interface["splits_special_tokens"]}
        self.encode = functools.partial(backend.encode, **special)
        self.encode_batch = functools.partial(backend.encode_batch, **special)
        self.decode = backend.decode

    def is_truncated(self, sample: Sample) -> bool:
        return len(self.encode(sample, truncation=None)) > len(self.encode(sample))


def tokenizer_json(folder: Path, interface: Interface) -> str:
    require(
        "tokenizer" in interface,
        f"{folder} had no {TOKENIZER_FILE} when its program was written; save a tokenizer there, "
        "and run graph-quant export on it",
    )
    # The program holds a tokenizer of its own if the libraries build one that the file lacks.
    own_text, file = interface["tokenizer"], folder / TOKENIZER_FILE
    needs_file = own_text is None or file.is_file()
    file_text = unchanged_text(file, interface["settings"][TOKENIZER_FILE]) if needs_file else ""
    return str(own_text or file_text)


class Tokenizer:
    """It pads nothing, and truncates at the interface's `max_length` if that has one."""

    def __init__(self, folder: Path, interface: Interface) -> None:
        import tokenizers

        source, version = tokenizer_json(folder, interface), tokenizers.__version__
        kind = _Version0 if version.startswith("0.") else _Version1
        problem = "gives other tokens than the library that the program was checked with"
        way_out = f"install tokenizers {interface['tokenizers_version']}"
        try:
            self._backend = kind(tokenizers, source, interface)
            is_alike = all(self.encode(text).ids == ids for text, ids in interface["trial_texts"])
        except Exception as error:
            problem, is_alike = f"cannot run the tokenizer of {folder} ({error})", False
        require(is_alike, f"tokenizers {version} {problem}; {way_out}")
        # Parsing takes more memory than the tokenizer keeps.
        del source
        trim_heap()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> Encoding:
        check_texts([text])
        encoding: Encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        return encoding

    def encode_all(self, samples: Sequence[Sample], *, in_parallel: bool) -> list[Encoding]:
        """Encodes samples whose texts `check_texts` has passed."""
        if in_parallel and len(samples) >= _LEAST_SAMPLES_IN_PARALLEL:
            return list(self._backend.encode_batch(samples))
        return [*map(self._backend.encode, samples)]

    def is_truncated(self, sample: Sample) -> bool:
        return self._backend.is_truncated(sample)

    def decode(self, tokens: Sequence[int], skips_special_tokens: bool = True) -> str:
        return str(self._backend.decode(tokens, skip_special_tokens=skips_special_tokens))

    def pieces(self, tokens: Iterable[int]) -> Iterator[str]:
        """Yields the tokens' text as it comes, in whole characters."""
        stream = TextStream(self.decode)
        yield from filter(None, map(stream.add, tokens))
        if rest := stream.rest():
            yield rest


class TextStream:
    """Turns tokens into text one at a time. A token's text can depend on the tokens around it."""

    def __init__(self, decode: Callable[[list[int]], str], before: Sequence[int] = ()) -> None:
        self._decode = decode
        # The tokens of the last piece, and then those whose text is not out yet.
        self._window = [*before]
        self._known = len(before)

    def rest(self) -> str:
        """Returns the text that is not out yet, which may be an unfinished character."""
        return self._decode(self._window)[len(self._decode(self._window[: self._known])) :]

    def add(self, token: int) -> str:
        self._window.append(token)
        piece = self.rest()
        if not piece or piece.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        del self._window[: self._known]
        self._known = len(self._window)
        return piece
