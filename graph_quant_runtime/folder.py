"""Reads the files beside a folder's program, and sees that they are those it was checked with."""

import zlib
from pathlib import Path

from graph_quant_runtime.errors import GraphQuantError, require
from graph_quant_runtime.program import Interface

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


def unchanged_text(file: Path, checksum: int) -> str:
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
            unchanged_text(folder / name, checksum)
