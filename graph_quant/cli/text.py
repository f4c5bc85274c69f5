"""Reads text files however they were saved."""

import codecs
import re
from pathlib import Path

from graph_quant._support.errors import GraphQuantError

_LONGEST_LINE = 100_000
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
    # Without a mark, UTF-16 shows by the zero half of its spaces and line ends, or of all its text.
    evens, odds = data[::2], data[1::2]
    for encoding, low, high in (("utf-16-le", evens, odds), ("utf-16-be", odds, evens)):
        zeros = high.count(0)
        is_often = zeros >= max(sum(map(low.count, b" \r\n")) // 2, 2, 2 * low.count(0) + 1)
        if len(low) == len(high) and is_often and zeros * 100 > len(high):
            return encoding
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
        line = text.count("\n", 0, text.index("\0")) + 1
        raise GraphQuantError(
            f"{path}, line {line}: a NUL byte, so this is not a text file; save it as UTF-8 text"
        )
    # Files that were joined have marks inside, and DOS tools end a file with Ctrl-Z.
    return text.replace("\ufeff", "").removesuffix("\x1a")


def read_samples(path: Path) -> list[str]:
    lines = re.split(r"\r\n|[\r\n]", read_text(path))
    samples = [line.strip() for line in lines if line.strip()]
    if too_long := [n for n, line in enumerate(lines, 1) if len(line) > _LONGEST_LINE]:
        raise GraphQuantError(
            f"{path}, line {too_long[0]}: over {_LONGEST_LINE:,} characters; give one sample a line"
        )
    if not samples:
        raise GraphQuantError(f"{path} holds no text; give one sample a line")
    return samples
