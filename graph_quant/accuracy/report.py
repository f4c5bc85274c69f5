"""The result of `compare`, as text, JSON and HTML."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from html import escape
from typing import Any

from tabulate import tabulate

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 900, 300, 56, 30, 36
_OWN, _CARRIED = "#d95f02", "#1f78b4"
# Scoped, since a notebook shares the page.
_STYLE = """
.graph-quant { font: 14px/1.45 system-ui, sans-serif; max-width: 1180px; margin: 0 auto; }
.graph-quant .scroll { overflow-x: auto; }
.graph-quant table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
.graph-quant th, .graph-quant td {
  padding: 3px 16px 3px 0; text-align: left; white-space: nowrap; border-bottom: 1px solid #8884;
}
.graph-quant svg { width: 100%; max-width: 900px; fill: currentColor; font-size: 12px; }
"""
_OUTPUT_HEADER = ["output", "SQNR dB", "cosine", "top-1", "KL"]
_LAYER_HEADER = ["layer", "own dB", "carried dB", "input outliers", "bytes", "scheme"]


def _format(value: float | None, form: str = ".1f") -> str:
    if value is None:
        return "-"
    return "exact" if value == math.inf else format(value, form)


def _html_table(rows: Sequence[Sequence[str]]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    lines = [row(rows[0], "th"), *(row(cells, "td") for cells in rows[1:])]
    return f'<div class="scroll"><table>{"".join(lines)}</table></div>'


def _plot(layers: Sequence["LayerRow"]) -> str:
    """Draws each layer's own and carried ratio as SVG."""

    def points(ratios: list[float | None]) -> list[tuple[int, float]]:
        return [(i, db) for i, db in enumerate(ratios) if db is not None and math.isfinite(db)]

    own = points([layer.own_sqnr_db for layer in layers])
    carried = points([layer.carried_sqnr_db for layer in layers])
    values = [db for _, db in own + carried]
    if not values:
        return "<p>No layer was measured.</p>"
    step = 10 * math.ceil((max(values) - min(values) + 1) / 80)
    low = step * math.floor(min(values) / step)
    high = step * (math.floor(max(values) / step) + 1)

    def x(index: int) -> float:
        return round(_LEFT + (index + 0.5) / len(layers) * (_WIDTH - _LEFT), 1)

    def y(db: float) -> float:
        return round(_TOP + (high - db) / (high - low) * (_HEIGHT - _TOP - _BOTTOM), 1)

    parts = []
    for db in range(low, high + 1, step):
        parts.append(f'<path d="M{_LEFT} {y(db)}H{_WIDTH}" stroke="#8884"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(db) + 4}" text-anchor="end">{db} dB</text>')
    line = " ".join(f"{x(index)},{y(db)}" for index, db in carried)
    parts.append(f'<polyline points="{line}" fill="none" stroke="{_CARRIED}"/>')
    series = [(own, _OWN, "own error"), (carried, _CARRIED, "carried so far")]
    for number, (one, colour, label) in enumerate(series):
        left = _LEFT + 110 * number
        parts.append(f'<text x="{left}" y="14" fill="{colour}">&#9679; {label}</text>')
        parts += [
            f'<circle cx="{x(index)}" cy="{y(db)}" r="3.5" fill="{colour}">'
            f"<title>{escape(layers[index].name)}: {label} {db:.1f} dB</title></circle>"
            for index, db in one
        ]
    parts.append(
        f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 10}" text-anchor="middle">'
        "layers in order; point at one for its name</text>"
    )
    about = 'role="img" aria-label="Signal-to-noise ratio of each layer"'
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" {about}>{"".join(parts)}</svg>'


@dataclass
class OutputRow:
    name: str
    sqnr_db: float
    cosine: float
    top1_agreement: float | None
    kl: float | None = None

    def cells(self) -> list[str]:
        errors = _format(self.sqnr_db), _format(self.cosine, ".5f")
        return [self.name, *errors, _format(self.top1_agreement, ".1%"), _format(self.kl, ".2g")]


@dataclass
class LayerRow:
    """One layer's figures: None where it could not be watched, and infinite where it is exact."""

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


def plain_row(row: OutputRow | LayerRow) -> dict[str, Any]:
    """Returns the row for JSON, which has no infinity: that becomes the string "inf" or "-inf"."""
    return {
        name: str(value) if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in asdict(row).items()
    }


class Report:
    """The errors of outputs and layers. `layers` has the worst first, by their own error."""

    def __init__(self, outputs: list[OutputRow], layers: list[LayerRow]) -> None:
        self.outputs, self._in_model_order = outputs, layers
        self.layers = sorted(
            layers, key=lambda x: math.inf if x.own_sqnr_db is None else x.own_sqnr_db
        )

    def _tables(self) -> list[list[list[str]]]:
        outputs = [_OUTPUT_HEADER, *(row.cells() for row in self.outputs)]
        layers = [_LAYER_HEADER, *(row.cells() for row in self.layers)]
        return [outputs, layers]

    def __str__(self) -> str:
        tables = (tabulate(x, tablefmt="plain", disable_numparse=True) for x in self._tables())
        return "\n\n".join(tables)

    __repr__ = __str__

    def to_json(self) -> str:
        content = {
            "outputs": [*map(plain_row, self.outputs)],
            "layers": [*map(plain_row, self.layers)],
        }
        return json.dumps(content, indent=2)

    def _repr_html_(self) -> str:
        outputs, layers = map(_html_table, self._tables())
        return (
            f'<div class="graph-quant"><style>{_STYLE}</style>'
            f"<h2>Outputs against float</h2>{outputs}"
            "<h2>Layers</h2><p>Higher is better. <b>Own</b> is a layer's signal-to-noise ratio on "
            "the float model's input, and <b>carried</b> its ratio inside the quantized model. "
            "<b>Input outliers</b> is the largest channel's peak over the median channel's.</p>"
            f"{_plot(self._in_model_order)}<h3>Worst first</h3>{layers}</div>"
        )

    def to_html(self) -> str:
        """Returns one page that needs no other file."""
        return (
            '<!doctype html><html lang="en"><head><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width, initial-scale=1">'
            '<meta name="color-scheme" content="light dark"><title>graph-quant report</title>'
            f"</head><body>{self._repr_html_()}</body></html>\n"
        )
