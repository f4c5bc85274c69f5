"""Reads text files, CSV, TSV and JSON as a stream of texts, pairs and labels."""

import contextlib
import csv
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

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
_DELIMITERS = ",\t;|"
# For a file of one column, whose commas need no quotes.
_NO_DELIMITER = "\x1f"
_MOST_TITLE_ROWS = 50

# A text, or a pair. It is empty where the row has no text.
Texts = tuple[str, ...]


def _sample_of(stream: IO[bytes]) -> bytes:
    """Reads the first lines that are not all ASCII, since ASCII says nothing of the encoding."""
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
        """Yields the lines from the file's start, each with its line end."""
        self._text.seek(0)
        number = 1
        while text := self._read(longest, number):
            # Files that were joined have marks inside, and DOS tools end a file with Ctrl-Z.
            yield text.replace("\ufeff", "").removesuffix("\x1a")
            number += 1

    def filled_lines(self) -> Iterator[tuple[int, str]]:
        """Returns the lines that are not blank, stripped and with their numbers."""
        stripped = enumerate(map(str.strip, self.lines()), 1)
        return ((number, line) for number, line in stripped if line)

    def whole(self) -> str | None:
        """Returns the whole text, or None if it is too large to hold."""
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


class Sample(NamedTuple):
    texts: Texts
    # None without `--label-column`, and empty where the row has no label.
    label: str | None = None


class _Row(NamedTuple):
    line: int
    cells: list[str]
    delimiter: str

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def _plain(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


@dataclass(frozen=True)
class Columns:
    """The columns to read. Each is a name, or for a file without a header a number from 1."""

    text: str = "text"
    pair: str | None = None
    label: str | None = None

    @property
    def _given(self) -> list[str]:
        return [column for column in (self.text, self.pair, self.label) if column]

    @property
    def are_numbers(self) -> bool:
        return all(x.isdecimal() and int(x) > 0 for x in self._given)

    @property
    def numbered_indices(self) -> list[int]:
        return [int(column) - 1 for column in self._given]

    def sample(self, cells: Sequence[str]) -> Sample:
        """Makes a sample from the cells of these columns."""
        if self.label:
            return Sample(_texts(cells[:-1]), cells[-1].strip())
        return Sample(_texts(cells))

    def is_header(self, cells: Sequence[str]) -> bool:
        return _plain(self.text) in map(_plain, cells)

    def indices(self, names: Sequence[str], file: TextFile, line: int) -> list[int]:
        plain = [*map(_plain, names)]
        indices = []
        flags = [(self.text, "--text-column"), (self.pair, "--pair-column")]
        if self.label:
            flags.append((self.label, "--label-column"))
        for wanted, flag in flags:
            name = _plain(wanted or "text_pair")
            if plain.count(name) > 1:
                raise file.refusal(line, f"two columns are named {name!r}; rename one")
            if wanted and name not in plain:
                seen = ", ".join(repr(x[:30]) for x in names[:12])
                raise file.refusal(
                    line,
                    f"there is no column {wanted!r} among {seen}; give {flag} the column's name, "
                    "or its number if the file has no header",
                )
            if name in plain:
                indices.append(plain.index(name))
        return indices


def _texts(cells: Sequence[str]) -> Texts:
    stripped = [cell.strip() for cell in cells]
    return tuple(filter(None, stripped)) if stripped[0] else ()


def _rows(file: TextFile, first: int, delimiter: str, *, has_quotes: bool = True) -> Iterator[_Row]:
    """Yields the rows that are not empty, from the line `first` on."""
    reader = csv.reader(
        itertools.islice(file.lines(), first - 1, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if has_quotes else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = first
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield _Row(line, cells, delimiter)
            line = first + reader.line_num
    except csv.Error as error:
        if "field limit" in str(error):
            raise file.too_long(line) from None
        raise file.refusal(
            line, "a quote is not closed, or has text after it; double the quotes inside a cell"
        ) from None


def _first_rows(file: TextFile) -> list[_Row]:
    """Returns the first lines, as each delimiter would split them."""
    filled = (x for x in enumerate(file.lines(), 1) if x[1].strip(f'{_DELIMITERS} "\n'))
    rows = []
    for number, line in itertools.islice(filled, _MOST_TITLE_ROWS):
        for delimiter in _DELIMITERS:
            with contextlib.suppress(csv.Error):
                reader = csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True)
                rows.append(_Row(number, next(reader), delimiter))
    return rows


def has_tabbed_header(file: TextFile, columns: Columns) -> bool:
    """Whether a text file is a table, as a spreadsheet saves one. A lone tab makes none."""
    rows = [row for row in _first_rows(file) if row.delimiter == "\t"]
    for index, row in enumerate(rows):
        if len(row.cells) > 1 and columns.is_header(row.cells):
            below = rows[index + 1 :]
            tabbed_count = sum(len(x.cells) > 1 for x in below)
            # Titles may stand above the header, but no more of them than the table has lines.
            return 2 * tabbed_count > len(below) and index <= tabbed_count + 1
    return False


def _heads_a_table(header: _Row, rows: Iterable[_Row]) -> bool:
    """Whether most of the rows below it have several cells too."""
    below = [row for row in rows if row.line > header.line and row.delimiter == header.delimiter]
    return header.filled > 1 and 2 * sum(len(row.cells) > 1 for row in below) > len(below)


def _header(rows: list[_Row], columns: Columns) -> _Row | None:
    """Returns the first row that names the column. A later one may just have the word in a cell."""
    named = [row for row in rows if columns.is_header(row.cells)]
    if not named:
        return None
    first = max((row for row in named if row.line == named[0].line), key=lambda x: len(x.cells))
    may_be_a_title = first.filled == 1 and bool(first.cells[0].strip())
    if may_be_a_title:
        return next((row for row in named if _heads_a_table(row, rows)), first)
    return first


def _first_of_the_commonest_width(rows: list[_Row]) -> _Row:
    shapes = [(row.delimiter, len(row.cells)) for row in rows]
    lines = len({row.line for row in rows})

    def rank(shape: tuple[str, int]) -> tuple[bool, int, int]:
        count, width = shapes.count(shape), shape[1]
        return width > 1 and 2 * count > lines, count, width

    return rows[shapes.index(max(shapes, key=rank))]


def _has_bare_quotes(file: TextFile, first: int) -> bool:
    """Whether quotes are unescaped, as they often are in tab-separated data sets."""
    try:
        cells = (cell for row in _rows(file, first, "\t") for cell in row.cells)
        return any("\t" in cell and "\n" in cell for cell in cells)
    except GraphQuantError:
        return True


def read_delimited(file: TextFile, columns: Columns) -> Iterator[Sample]:
    rows = _first_rows(file)
    if not rows:
        return
    header = None if columns.are_numbers else _header(rows, columns)
    first = header or _first_of_the_commonest_width(rows)
    width = len(first.cells)
    if columns.are_numbers:
        indices = columns.numbered_indices
        if max(indices) >= width:
            raise file.refusal(first.line, f"there are only {width} column(s)")
    else:
        indices = columns.indices(first.cells, file, first.line)
    delimiter = first.delimiter if width > 1 else _NO_DELIMITER
    has_quotes = not (delimiter == "\t" and _has_bare_quotes(file, first.line))
    for line, cells, _ in _rows(file, first.line, delimiter, has_quotes=has_quotes):
        if any(map(str.strip, cells[width:])):
            raise file.refusal(
                line,
                f"{len(cells)} cells where there are {width} columns; put quotes around a "
                f"text that holds {delimiter!r}",
            )
        # Files that were joined repeat the header.
        if columns.are_numbers or cells != first.cells:
            yield columns.sample([cells[index] if index < len(cells) else "" for index in indices])


def _from_json(value: object, columns: Columns, file: TextFile, line: int) -> Sample:
    if isinstance(value, dict):
        value = [[*value.values()][index] for index in columns.indices([*value], file, line)]
    elif columns.label:
        raise file.refusal(line, f'a sample must be like {{"text": "...", "{columns.label}": 0}}')
    cells = value if isinstance(value, list) else [value]
    most_cells = 3 if columns.label else 2
    if not 0 < len(cells) <= most_cells or any(isinstance(x, list | dict) for x in cells):
        raise file.refusal(line, 'a sample must be like {"text": "..."}')
    return columns.sample(["" if x is None else str(x) for x in cells])


def read_json(file: TextFile, columns: Columns) -> Iterator[Sample]:
    """Reads a value from each line, or from a small file one array of them."""
    with contextlib.suppress(ValueError, RecursionError):
        whole = json.loads(file.whole() or "")
        values = whole if isinstance(whole, list) else [whole]
        yield from (_from_json(value, columns, file, 1) for value in values)
        return
    for line, text in file.filled_lines():
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            raise file.refusal(
                line,
                "this is not JSON; give one object a line, or one array of under "
                f"{MOST_BYTES_AT_ONCE >> 20} MB",
            ) from None
        yield _from_json(value, columns, file, line)
