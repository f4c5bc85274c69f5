"""What `--data` names: text, a table, images, audio or tensors."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from torch import nn

from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant.capture.call import Arguments
from graph_quant.cli.data import media, tables, tensors
from graph_quant.cli.data.tables import Columns, Sample, TextFile, open_text
from graph_quant_runtime.locks import cached_property

if TYPE_CHECKING:
    from PIL.Image import Image

Item = TypeVar("Item")

_COUNTS = {"text": 64, "tensors": 32, "images": 32, "audio": 8}
_MORE_FOR_FITTING = 4
# Fewer labelled samples would not show a change of one point in accuracy.
_LABELLED = 1000
_HELD_FOR_EACH_SAMPLE = 64
_NOT_READ = ".7z .arrow .bz2 .doc .docx .gz .ods .parquet .pdf .tar .tgz .xls .xlsx .xz .zip .zst"


@dataclass
class Data:
    path: Path
    columns: Columns = field(default_factory=Columns)
    count: int | None = None
    is_for_fitting: bool = False
    # What was passed over or left unread.
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._suffix = self.path.suffix.lower()
        if not self.path.exists():
            raise GraphQuantError(f"cannot read {self.path}: there is no such file or folder")
        if self._suffix in _NOT_READ.split() and not self.path.is_dir():
            raise GraphQuantError(
                f"--data cannot read a {self._suffix} file; unpack it, or save it as CSV or JSONL"
            )

    @property
    def kinds(self) -> list[str]:
        """The kinds of sample that it may hold."""
        if self.path.is_dir():
            return [*media.SUFFIXES]
        known: dict[str, Sequence[str]] = {**media.SUFFIXES, "tensors": tensors.SUFFIXES}
        return [kind for kind, suffixes in known.items() if self._suffix in suffixes] or ["text"]

    def _most(self, kind: str) -> int:
        usual = _COUNTS[kind] * (_MORE_FOR_FITTING if self.is_for_fitting else 1)
        return self.count or (_LABELLED if self.columns.label else usual)

    def _picked(self, kind: str, items: Sequence[Item]) -> list[Item]:
        """Picks evenly spread items, since a file may be sorted."""
        count = min(self._most(kind), len(items))
        return [items[index * len(items) // count] for index in range(count)]

    def _rows(self, file: TextFile) -> Iterator[Sample]:
        is_table = self._suffix in (".csv", ".tsv", ".tab") or self.columns != Columns()
        if self._suffix in (".json", ".jsonl", ".ndjson"):
            return tables.read_json(file, self.columns)
        if is_table or tables.has_tabbed_header(file, self.columns):
            return tables.read_delimited(file, self.columns)
        return (Sample((line,)) for _, line in file.filled_lines())

    @cached_property
    def samples(self) -> list[Sample]:
        """The picked texts. Every row is read; when too many are held, every other is dropped."""
        held: list[Sample] = []
        most_held = _HELD_FOR_EACH_SAMPLE * self._most("text")
        step = 1
        filled = empty = 0
        with open_text(self.path) as file:
            for row in self._rows(file):
                if not row.texts or row.label == "":
                    empty += 1
                    continue
                if filled % step == 0:
                    held.append(row)
                filled += 1
                if len(held) == most_held:
                    held = held[::2]
                    step *= 2
        if not held and self.columns.label:
            raise GraphQuantError(f"{self.path} has no row with both a text and a label")
        if not held:
            raise GraphQuantError(f"{self.path} holds no text; give one sample a line")
        if empty:
            lack = "text or without a label" if self.columns.label else "text"
            self.notes.append(f"passed over {empty} row(s) without {lack}")
        return self._picked("text", held)

    def _media(self, kind: str, read: Callable[[Path], Item]) -> list[Item]:
        walked = os.walk(self.path, followlinks=False)
        files = sorted(Path(top, name) for top, _, names in walked for name in names)
        wanted, others = [], Counter[str]()
        for file in files if self.path.is_dir() else [self.path]:
            is_hidden = any(x.startswith(".") for x in file.relative_to(self.path).parts)
            if file.suffix.lower() in media.SUFFIXES[kind] and not is_hidden:
                wanted.append(file)
            else:
                others["hidden" if is_hidden else file.suffix.lower() or "no ending"] += 1
        if others:
            counts = ", ".join(f"{name}: {count}" for name, count in others.most_common(5))
            self.notes.append(f"passed over {others.total()} other file(s) ({counts})")
        samples = []
        for file in self._picked(kind, wanted):
            try:
                samples.append(read(file))
            except GraphQuantError:
                raise
            except Exception as error:
                why = getattr(error, "error_string", None) or first_line(error)
                self.notes.append(f"passed over {file}, which cannot be read: {why}")
        if not samples:
            known = " ".join(media.SUFFIXES[kind])
            lack = f"{self.path} holds no {kind} that can be read ({known})"
            raise GraphQuantError("; ".join([lack, *self.notes[:3]]))
        return samples

    def images(self) -> "list[Image]":
        return self._media("images", media.read_image)

    def audio(self, rate: int) -> list[np.ndarray]:
        return self._media("audio", functools.partial(media.read_audio, rate=rate))

    def calls(self, model: nn.Module, example: Arguments | None) -> list[Arguments]:
        pick = functools.partial(self._picked, "tensors")
        return tensors.read_calls(self.path, model, example, pick)
