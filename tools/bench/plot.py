"""Plots the jobs' speed, and below it speed against error for the encoders."""

import json
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure, SubFigure

from tools.bench.contenders import CONTENDERS, FLOAT, OURS

_OUR_COLOUR, _OTHER_COLOUR = "tab:blue", "darkgrey"


def _jobs(figure: SubFigure, results: dict[str, Any]) -> None:
    whole = {label: found for label, found in results.items() if label.startswith("`")}
    for axes, (label, found) in zip(figure.subplots(1, len(whole)), whole.items(), strict=True):
        names = list(found)
        speeds = [found["torch.ao"]["ms"] / found[name]["ms"] for name in names]
        ours = [name.startswith(("compiled", "drop-in")) for name in names]
        colours = [_OUR_COLOUR if is_ours else _OTHER_COLOUR for is_ours in ours]
        bars = axes.barh([name.replace(", ", ",\n") for name in names], speeds, color=colours)
        axes.bar_label(bars, fmt="%.1f", padding=2)
        axes.invert_yaxis()
        axes.margins(x=0.2)
        axes.set(
            title=", ".join(label.replace("`", "").split(", ")[:2]), xlabel="times torch.ao's speed"
        )


def _encoders(figure: SubFigure, results: dict[str, Any]) -> None:
    families = list(dict.fromkeys(one.family for one in CONTENDERS if one.family != FLOAT))
    for axes, (label, by_threads) in zip(figure.subplots(1, 2), results.items(), strict=True):
        threads = max(by_threads)
        measured = by_threads[threads]
        workloads = [key for key in measured[FLOAT] if key.endswith(" ms")]
        for family, marker in zip(families, "*sDo^v", strict=True):
            rows = [measured[one.name] for one in CONTENDERS if one.family == family]
            speeds = [
                statistics.geometric_mean(measured[FLOAT][key] / row[key] for key in workloads)
                for row in rows
            ]
            size = 260 if family == OURS else 50
            axes.scatter(
                [row["sqnr_db"] for row in rows], speeds, size, marker=marker, label=family
            )
        axes.axhline(1, color="grey", linewidth=0.8, linestyle="--")
        axes.margins(0.1)
        axes.set(title=f"{label}, {threads} threads", xlabel="dB against float (higher is closer)")
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.25)
    figure.axes[0].set_ylabel("speed-up over fp32")
    figure.legend(
        *figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False
    )


def plot(source: Path, path: Path) -> None:
    """From whichever of the two sections the benchmark's JSON has."""
    sections = json.loads(source.read_text())
    rows = {
        name: draw for name, draw in (("jobs", _jobs), ("models", _encoders)) if name in sections
    }
    figure = Figure(figsize=(11, 3.6 * len(rows)), layout="constrained")
    for part, (name, draw) in zip(
        figure.subfigures(len(rows), squeeze=False).flat, rows.items(), strict=True
    ):
        draw(part, sections[name]["results"])
    figure.savefig(path, dpi=100)
