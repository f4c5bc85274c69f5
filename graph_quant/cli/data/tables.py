"""Takes texts, or pairs of them, from the columns of CSV, TSV and JSON."""

import contextlib
import csv
import io
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from graph_quant._support.errors import GraphQuantError
from graph_quant.cli.data.text import LONGEST_LINE, Stretch

# A text, or a pair. It is empty where the row has no text.
Texts = tuple[str, ...]
Row = tuple[int, list[str]]

_DELIMITERS = ",\t;|"
# For a file of one column, whose commas need no quotes.
_NO_DELIMITER = "\x1f"
_MOST_TITLE_ROWS = 50
_LONGEST_FIRST_ROWS = 4 * LONGEST_LINE


def _plain(name: str) -> str:
    return "_".join(name.casefold().replace("-", " ").split())


@dataclass(frozen=True)
class Columns:
    """Each is a name, or for a file without a header a number from 1."""

    text: str = "text"
    pair: str | None = None

    @property
    def are_numbers(self) -> bool:
        return all(x.isdecimal() and int(x) > 0 for x in (self.text, self.pair) if x)

    def is_header(self, cells: Sequence[str]) -> bool:
        return _plain(self.text) in map(_plain, cells)

    def places(self, names: Sequence[str], stretch: Stretch, line: int) -> list[int]:
        plain, places = [*map(_plain, names)], []
        for wanted, flag in ((self.text, "--text-column"), (self.pair, "--pair-column")):
            name = _plain(wanted or "text_pair")
            if plain.count(name) > 1:
                raise stretch.refusal(line, f"two columns are named {name!r}; rename one")
            if wanted and name not in plain:
                seen = ", ".join(repr(x[:30]) for x in names[:12])
                raise stretch.refusal(
                    line,
                    f"there is no column {wanted!r} among {seen}; give {flag} the column's name, "
                    "or its number if the file has no header",
                )
            places += [plain.index(name)] if name in plain else []
        return places


def _texts(cells: Sequence[str]) -> Texts:
    stripped = [cell.strip() for cell in cells]
    return tuple(filter(None, stripped)) if stripped[0] else ()


def _rows(stretch: Stretch, delimiter: str, quoting: Any = csv.QUOTE_MINIMAL) -> Iterator[Row]:
    reader = csv.reader(
        io.StringIO(stretch.text),
        delimiter=delimiter,
        quoting=quoting,
        skipinitialspace=True,
        strict=True,
    )
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise stretch.too_long(line) from None
        raise stretch.refusal(
            line, "a quote is not closed, or has text after it; double the quotes inside a cell"
        ) from None


def _candidates(stretch: Stretch) -> Iterator[tuple[str, Row]]:
    """The first lines, as each delimiter would split them."""
    lines = stretch.text[:_LONGEST_FIRST_ROWS].split("\n")
    filled = (x for x in enumerate(lines, 1) if x[1].strip(f'{_DELIMITERS} "'))
    for number, line in itertools.islice(filled, _MOST_TITLE_ROWS):
        for delimiter in _DELIMITERS:
            with contextlib.suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                yield delimiter, (number, cells)


def has_tabbed_header(stretch: Stretch, columns: Columns) -> bool:
    """A spreadsheet saves "text" with tabs."""
    rows = (cells for delimiter, (_, cells) in _candidates(stretch) if delimiter == "\t")
    return any(len(cells) > 1 and columns.is_header(cells) for cells in rows)


def _layout(stretch: Stretch, columns: Columns) -> tuple[str, Row]:
    """The delimiter and the header; without a header, the first row of the commonest width."""
    candidates = [*_candidates(stretch)]
    if not columns.are_numbers and (found := [x for x in candidates if columns.is_header(x[1][1])]):
        return max(found, key=lambda x: (sum(map(bool, x[1][1])), len(x[1][1])))
    shapes = [(delimiter, len(cells)) for delimiter, (_, cells) in candidates]
    lines = len({line for _, (line, _) in candidates})
    best = max(
        shapes, key=lambda x: (x[1] > 1 and 2 * shapes.count(x) > lines, shapes.count(x), x[1])
    )
    return candidates[shapes.index(best)]


def _parsed(stretch: Stretch, delimiter: str) -> list[Row]:
    """Tab-separated data sets often have bare quotes, where a spreadsheet would escape them."""
    if delimiter != "\t":
        return [*_rows(stretch, delimiter)]
    with contextlib.suppress(GraphQuantError):
        rows = [*_rows(stretch, delimiter)]
        if not any("\t" in cell and "\n" in cell for _, cells in rows for cell in cells):
            return rows
    return [*_rows(stretch, delimiter, csv.QUOTE_NONE)]


def _whole_rows(stretch: Stretch, delimiter: str, width: int) -> list[Row]:
    """Of a stretch that may start or end inside a cell of several lines."""
    lines, rows = stretch.text.split("\n"), list[Row]()
    for skipped in range(min(len(lines), _MOST_TITLE_ROWS)):
        rest, rows = Stretch(stretch.path, stretch.start, "\n".join(lines[skipped:])), []
        with contextlib.suppress(GraphQuantError):
            for row in _rows(rest, delimiter):
                if len(row[1]) != width:
                    break
                rows.append(row)
        if len(rows) > _MOST_TITLE_ROWS or (rows and 2 * rows[-1][0] > len(lines)):
            break
    return rows


def read_delimited(stretches: list[Stretch], columns: Columns) -> Iterator[Texts]:
    head = stretches[0]
    if not any(_candidates(head)):
        return
    delimiter, (first, header) = _layout(head, columns)
    width = len(header)
    if columns.are_numbers:
        places = [int(x) - 1 for x in (columns.text, columns.pair) if x]
        if max(places) >= width:
            raise head.refusal(first, f"there are only {width} column(s)")
    else:
        places = columns.places(header, head, first)
    delimiter = delimiter if width > 1 else _NO_DELIMITER
    # The titles go, and the lines keep their numbers.
    head.text = "\n" * (first - 1) + head.text.split("\n", first - 1)[-1]
    for stretch in stretches:
        is_whole = len(stretches) == 1
        rows = _parsed(stretch, delimiter) if is_whole else _whole_rows(stretch, delimiter, width)
        for line, cells in rows:
            if any(map(str.strip, cells[width:])):
                raise stretch.refusal(
                    line,
                    f"{len(cells)} cells where there are {width} columns; put quotes around a "
                    f"text that holds {delimiter!r}",
                )
            if columns.are_numbers or cells != header:
                yield _texts([(cells + [""] * width)[place] for place in places])


def _from_json(value: Any, columns: Columns, stretch: Stretch, line: int) -> Texts:
    if isinstance(value, dict):
        value = [[*value.values()][place] for place in columns.places([*value], stretch, line)]
    cells = value if isinstance(value, list) else [value]
    if not 0 < len(cells) <= 2 or any(isinstance(x, list | dict) for x in cells):
        raise stretch.refusal(line, 'a sample must be like {"text": "..."}')
    return _texts(["" if x is None else str(x) for x in cells])


def read_json(stretches: list[Stretch], columns: Columns) -> Iterator[Texts]:
    """A value to a line, or in a small file one array of them."""
    with contextlib.suppress(ValueError, RecursionError):
        whole = json.loads(stretches[0].text)
        values = whole if isinstance(whole, list) else [whole]
        yield from (_from_json(value, columns, stretches[0], 1) for value in values)
        return
    for stretch in stretches:
        for line, text in stretch.lines():
            try:
                value = json.loads(text)
            except (ValueError, RecursionError):
                raise stretch.refusal(line, "this is not JSON; give one object a line") from None
            yield _from_json(value, columns, stretch, line)
