"""The result of `compare`, as text, JSON and HTML."""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any

from tabulate import tabulate

from graph_quant.accuracy import page


@dataclass
class OutputRow:
    name: str
    sqnr_db: float
    cosine: float
    top1_agreement: float | None
    kl: float | None = None

    def cells(self) -> list[str]:
        agreement = _format(self.top1_agreement, ".1%")
        return [
            self.name,
            _format(self.sqnr_db),
            _format(self.cosine, ".5f"),
            agreement,
            _format(self.kl, ".2g"),
        ]


@dataclass
class LayerRow:
    """A figure is None where the layer could not be watched, and infinite where it is exact."""

    name: str
    kind: str
    scheme: str | None
    reason: str | None
    bytes: int
    own_sqnr_db: float | None = None
    carried_sqnr_db: float | None = None
    outlier_ratio: float | None = None
    outlier_channel: int | None = None

    def cells(self) -> list[str]:
        outliers = (
            f"{self.outlier_ratio:.1f}x at {self.outlier_channel}" if self.outlier_ratio else "-"
        )
        errors = (_format(self.own_sqnr_db), _format(self.carried_sqnr_db))
        outcome = self.scheme or f"float: {self.reason}"
        return [self.name or "(the model)", *errors, outliers, f"{self.bytes:,}", outcome]


def _format(value: float | None, form: str = ".1f") -> str:
    return "-" if value is None else "exact" if value == math.inf else format(value, form)


def _text_table(rows: list[list[str]]) -> str:
    return tabulate(rows, tablefmt="plain", disable_numparse=True)


def plain_row(row: OutputRow | LayerRow) -> dict[str, Any]:
    """JSON has no infinity, so those figures are the strings "inf" and "-inf"."""
    return {
        name: str(value) if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in asdict(row).items()
    }


class Report:
    """`layers` has the worst first, by their own error."""

    def __init__(self, outputs: list[OutputRow], layers: list[LayerRow]) -> None:
        self.outputs, self._in_model_order = outputs, layers
        self.layers = sorted(
            layers, key=lambda x: math.inf if x.own_sqnr_db is None else x.own_sqnr_db
        )

    def _tables(self) -> list[list[list[str]]]:
        return [
            [
                ["output", "SQNR dB", "cosine", "top-1", "KL"],
                *(row.cells() for row in self.outputs),
            ],
            [
                ["layer", "own dB", "carried dB", "input outliers", "bytes", "scheme"],
                *(row.cells() for row in self.layers),
            ],
        ]

    def __str__(self) -> str:
        return "\n\n".join(map(_text_table, self._tables()))

    __repr__ = __str__

    def to_json(self) -> str:
        content = {
            "outputs": [*map(plain_row, self.outputs)],
            "layers": [*map(plain_row, self.layers)],
        }
        return json.dumps(content, indent=2)

    def _repr_html_(self) -> str:
        points = [(x.name, x.own_sqnr_db, x.carried_sqnr_db) for x in self._in_model_order]
        outputs, layers = self._tables()
        return page.body(outputs, layers, points)

    def to_html(self) -> str:
        """One page that needs no other file."""
        return page.document(self._repr_html_())
