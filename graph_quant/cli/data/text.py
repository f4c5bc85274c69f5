"""Reads a text file as a stream of lines, however it was saved."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import charset_normalizer

from graph_quant._support.errors import GraphQuantError

LONGEST_LINE = 100_000
# The most that is held at once: all of a pipe, of a config, or of one JSON array.
MOST_BYTES_AT_ONCE = 2**26
_SAMPLE_BYTES = 2**20
# Among all code pages, the guess for a few accents is often wrong. Others are refused.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# Any few bytes pass for these. Real text has NULs in its spaces and line ends.
_UNMARKED_WIDE = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]


def _sample_of(stream: IO[bytes]) -> bytes:
    """The first lines that are not all ASCII, since ASCII says nothing of the encoding."""
    sample = stream.read(_SAMPLE_BYTES)
    while sample.isascii() and b"\0" not in sample and (more := stream.read(_SAMPLE_BYTES)):
        sample = more
    # To a line's end, so that the last character is whole. A wide one has more bytes after that.
    sample += stream.readline(4 * LONGEST_LINE)
    return sample + stream.read(-len(sample) % 4) if b"\0" in sample else sample


class TextFile:
    def __init__(self, path: Path, stream: IO[bytes]) -> None:
        self.path = path
        sample = _sample_of(stream)
        encodings = _ENCODINGS + _UNMARKED_WIDE if b"\0" in sample else _ENCODINGS
        match = charset_normalizer.from_bytes(sample, cp_isolation=encodings).best()
        if match is None:
            raise GraphQuantError(
                f"{path} is not a text file in UTF-8, UTF-16, UTF-32 or cp1252; save it as UTF-8"
            )
        self.encoding = match.encoding
        self._text = io.TextIOWrapper(stream, self.encoding)

    def refusal(self, line: int, why: str) -> GraphQuantError:
        return GraphQuantError(f"{self.path}, line {line}: {why}")

    def too_long(self, line: int) -> GraphQuantError:
        return self.refusal(line, f"over {LONGEST_LINE:,} characters; give one sample a line")

    def _read(self, longest: int, line: int) -> str:
        try:
            text = self._text.readline(longest + 2)
        except UnicodeError:
            raise GraphQuantError(
                f"{self.path} starts as {self.encoding} text, and after line {line - 1} is not; "
                "save it as UTF-8"
            ) from None
        if "\0" in text:
            raise self.refusal(line, "a NUL byte, so this is not a text file; save it as UTF-8")
        if len(text.rstrip("\n")) > longest:
            raise self.too_long(line)
        return text

    def lines(self, longest: int = LONGEST_LINE) -> Iterator[str]:
        """From the start, each with its end."""
        self._text.seek(0)
        number = 1
        while text := self._read(longest, number):
            # Files that were joined have marks inside, and DOS tools end a file with Ctrl-Z.
            yield text.replace("\ufeff", "").removesuffix("\x1a")
            number += 1

    def filled_lines(self) -> Iterator[tuple[int, str]]:
        """Those that are not blank, stripped and with their numbers."""
        stripped = enumerate(map(str.strip, self.lines()), 1)
        return ((number, line) for number, line in stripped if line)

    def whole(self) -> str | None:
        """None if it is too large to hold."""
        if self._text.seek(0, io.SEEK_END) > MOST_BYTES_AT_ONCE:
            return None
        return "".join(self.lines(MOST_BYTES_AT_ONCE))


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[TextFile]:
    try:
        with path.open("rb") as stream:
            if path.is_file():
                yield TextFile(path, stream)
                return
            # A pipe cannot be read twice, and may have no end.
            start = stream.read(MOST_BYTES_AT_ONCE) + stream.readline(4 * LONGEST_LINE)
            yield TextFile(path, io.BytesIO(start))
    except OSError as error:
        raise GraphQuantError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    with open_text(path) as file:
        text = file.whole()
    if text is None:
        raise GraphQuantError(f"{path} is too large to be a config")
    return text
