"""The report's HTML: two tables and an SVG plot, with no script and no outside file."""

import math
from collections.abc import Sequence
from html import escape

# (layer name, own dB, carried dB)
Point = tuple[str, float | None, float | None]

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


def _table(rows: Sequence[Sequence[str]]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    lines = [row(rows[0], "th"), *(row(cells, "td") for cells in rows[1:])]
    return f'<div class="scroll"><table>{"".join(lines)}</table></div>'


def _plot(points: Sequence[Point]) -> str:
    own = [(index, name, db) for index, (name, db, _) in enumerate(points)]
    carried = [(index, name, db) for index, (name, _, db) in enumerate(points)]
    series = [
        [(index, name, db) for index, name, db in one if db is not None and math.isfinite(db)]
        for one in (own, carried)
    ]
    values = [db for one in series for _, _, db in one]
    if not values:
        return "<p>No layer was measured.</p>"
    step = 10 * math.ceil((max(values) - min(values) + 1) / 80)
    low, high = step * math.floor(min(values) / step), step * (math.floor(max(values) / step) + 1)

    def x(index: int) -> float:
        return round(_LEFT + (index + 0.5) / len(points) * (_WIDTH - _LEFT), 1)

    def y(db: float) -> float:
        return round(_TOP + (high - db) / (high - low) * (_HEIGHT - _TOP - _BOTTOM), 1)

    parts = []
    for db in range(low, high + 1, step):
        parts.append(f'<path d="M{_LEFT} {y(db)}H{_WIDTH}" stroke="#8884"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(db) + 4}" text-anchor="end">{db} dB</text>')
    line = " ".join(f"{x(index)},{y(db)}" for index, _, db in series[1])
    parts.append(f'<polyline points="{line}" fill="none" stroke="{_CARRIED}"/>')
    labels = ("own error", "carried so far")
    for place, (one, colour, label) in enumerate(
        zip(series, (_OWN, _CARRIED), labels, strict=True)
    ):
        parts.append(
            f'<text x="{_LEFT + 110 * place}" y="14" fill="{colour}">&#9679; {label}</text>'
        )
        parts += [
            f'<circle cx="{x(index)}" cy="{y(db)}" r="3.5" fill="{colour}">'
            f"<title>{escape(name)}: {label} {db:.1f} dB</title></circle>"
            for index, name, db in one
        ]
    parts.append(
        f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 10}" text-anchor="middle">'
        "layers in order; point at one for its name</text>"
    )
    about = 'role="img" aria-label="Signal-to-noise ratio of each layer"'
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" {about}>{"".join(parts)}</svg>'


def body(
    outputs: Sequence[Sequence[str]], layers: Sequence[Sequence[str]], points: Sequence[Point]
) -> str:
    return (
        f'<div class="graph-quant"><style>{_STYLE}</style>'
        f"<h2>Outputs against float</h2>{_table(outputs)}"
        "<h2>Layers</h2><p>Higher is better. <b>Own</b> is a layer's signal-to-noise ratio on the "
        "float model's input, and <b>carried</b> its ratio inside the quantized model. "
        "<b>Input outliers</b> is the largest channel's peak over the median channel's.</p>"
        f"{_plot(points)}<h3>Worst first</h3>{_table(layers)}</div>"
    )


def document(content: str) -> str:
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta name="color-scheme" content="light dark"><title>graph-quant report</title></head>'
        f"<body>{content}</body></html>\n"
    )
