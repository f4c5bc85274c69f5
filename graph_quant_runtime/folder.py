"""Reads the files beside a folder's program, and sees that they are those it was checked with."""

import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from graph_quant_runtime.errors import GraphQuantError, require
from graph_quant_runtime.program import Interface

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TOKENIZER_FILE = "tokenizer.json"
# It is read at each load, so it may be edited.
GENERATION_CONFIG = "generation_config.json"


def read_text(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise GraphQuantError(f"cannot read {file} ({error}); copy the folder again") from error


def text_checksum(text: str) -> int:
    return zlib.crc32(text.encode())


def _unchanged_text(file: Path, checksum: int) -> str:
    text = read_text(file)
    require(
        text_checksum(text) == checksum,
        f"{file} has changed since the folder's program was written, so the program may give "
        "other results than the libraries; copy the folder again, or run graph-quant export on it",
    )
    return text


def check_settings(folder: Path, interface: Interface) -> None:
    """Refuses a folder whose settings have changed. A copy may leave out those that go unread."""
    for name, checksum in interface.get("settings", {}).items():
        if name != TOKENIZER_FILE and (folder / name).is_file():
            _unchanged_text(folder / name, checksum)


def load_tokenizer(folder: Path, interface: Interface) -> "Tokenizer":
    """Returns the tokenizer, which neither pads nor truncates."""
    from tokenizers import Tokenizer

    require(
        "tokenizer" in interface,
        f"{folder} had no tokenizer.json when its program was written; save a tokenizer there, and "
        "run graph-quant export on it",
    )
    checksum, file = interface["settings"].get(TOKENIZER_FILE), folder / TOKENIZER_FILE
    # The program holds a tokenizer of its own if the libraries build one that the file lacks.
    own_text = interface["tokenizer"]
    file_text = _unchanged_text(file, checksum) if own_text is None or file.is_file() else ""
    tokenizer = Tokenizer.from_str(own_text or file_text)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = interface["splits_special_tokens"]
    return tokenizer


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
