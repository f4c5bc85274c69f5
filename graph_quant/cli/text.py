"""Reads text files however they were saved."""

import codecs
import re
from pathlib import Path

from graph_quant._support.errors import GraphQuantError

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero half of its spaces and line ends.
    if b"\0" in data:
        return "utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"
    return "utf-8"


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        text = data.decode(_encoding(data))
    except OSError as error:
        raise GraphQuantError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise GraphQuantError(
            f"{path}, line {line}: this is not UTF-8 or UTF-16 text; save it as UTF-8"
        ) from None
    if "\0" in text:
        raise GraphQuantError(f"{path} is not a text file; save it as UTF-8 text")
    # Files that were joined have marks inside, and DOS tools end a file with Ctrl-Z.
    return text.replace("\ufeff", "").removesuffix("\x1a")


def read_samples(path: Path) -> list[str]:
    samples = [line.strip() for line in re.split(r"[\r\n]", read_text(path)) if line.strip()]
    if not samples:
        raise GraphQuantError(f"{path} holds no text; give one sample a line")
    return samples
