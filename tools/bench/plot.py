"""Plots speed against error."""

import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from tools.bench.contenders import CONTENDERS, FLOAT, OURS


def plot(results: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(9.5, 3.9), layout="constrained")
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
    figure.savefig(path, dpi=110)
