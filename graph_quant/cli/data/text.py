"""Reads text files however they were saved, and only stretches of a large one."""

import codecs
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from graph_quant._support.errors import GraphQuantError

LONGEST_LINE = 100_000
STRETCHES, STRETCH_BYTES = 16, 2**20
_LINE_END = re.compile(r"\r\n|[\r\n]")
# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


@dataclass
class Stretch:
    """Whole lines of a file, from about the byte `start`."""

    path: Path
    start: int
    text: str = ""

    def refusal(self, line: int, why: str) -> GraphQuantError:
        place = f"after byte {self.start:,}" if self.start else f"line {line}"
        return GraphQuantError(f"{self.path}, {place}: {why}")

    def lines(self) -> Iterator[tuple[int, str]]:
        """Those that are not blank, with their numbers."""
        for number, line in enumerate(self.text.split("\n"), 1):
            if len(line) > LONGEST_LINE:
                raise self.too_long(number)
            if line.strip():
                yield number, line.strip()

    def too_long(self, line: int) -> GraphQuantError:
        return self.refusal(line, f"over {LONGEST_LINE:,} characters; give one sample a line")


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


def _decoded(stretch: Stretch, data: bytes, encoding: str, is_last: bool) -> str:
    decoder = codecs.getincrementaldecoder(encoding)
    # A later stretch may start inside a character.
    for skipped in range(0, 4 * bool(stretch.start), len("\n".encode(encoding))):
        with contextlib.suppress(UnicodeDecodeError):
            return decoder().decode(data[skipped:], is_last)
    try:
        return decoder().decode(data, is_last)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise stretch.refusal(line, "this is not UTF-8 or UTF-16 text; save it as UTF-8") from None


def _stretch(path: Path, start: int, data: bytes, encoding: str, is_last: bool) -> Stretch:
    stretch = Stretch(path, start)
    text = _LINE_END.sub("\n", _decoded(stretch, data, encoding, is_last))
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise stretch.refusal(line, "a NUL byte, so this is not a text file; save it as UTF-8 text")
    first, end = text.find("\n") + 1 if start else 0, len(text) if is_last else text.rfind("\n")
    if end < first:
        raise stretch.too_long(1)
    # Files that were joined have marks inside, and DOS tools end a file with Ctrl-Z.
    stretch.text = text[first:end].replace("\ufeff", "").removesuffix("\x1a")
    return stretch


def read_stretches(path: Path) -> list[Stretch]:
    """One that is the whole file, or several that are spread over it."""
    most = STRETCHES * STRETCH_BYTES
    try:
        with path.open("rb") as file:
            if (size := path.stat().st_size) <= most:
                # A pipe has no size, and may have no end.
                data = file.read(most + 4)
                return [_stretch(path, 0, data, _encoding(data), len(data) <= most)]
            encoding, stretches = _encoding(file.read(STRETCH_BYTES)), []
            for index in range(STRETCHES):
                start = file.seek(size * index // STRETCHES // 4 * 4)
                stretches.append(_stretch(path, start, file.read(STRETCH_BYTES), encoding, False))
            return stretches
    except OSError as error:
        raise GraphQuantError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    first, *others = read_stretches(path)
    if others:
        raise GraphQuantError(f"{path} is too large to be a config")
    return first.text
