"""Times graph-quant against float and its peers. Needs the extra `peers`, and an idle machine."""

import argparse
from pathlib import Path

from graph_quant.ops import native
from tools.bench import (
    decoding,
    drafts,
    features,
    first_calls,
    interfaces,
    jobs,
    linears,
    loading,
    long_speech,
    models,
    only_avx2,
    other_forms,
    own_models,
    queries,
    runtime,
    saving,
    scaling,
    serving,
    shapes,
)
from tools.bench.plot import plot
from tools.common import DOCS, machine, publish, update_json

SECTIONS = (
    "jobs",
    "runtime",
    "decoding",
    "drafts",
    "shapes",
    "speech",
    "first_calls",
    "models",
    "interfaces",
    "own_models",
    "queries",
    "convolutions",
    "long_inputs",
    "conversions",
    "linears",
    "ports",
    "scaling",
    "features",
    "loading",
    "saving",
    "serving",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--data", type=Path, help="the evaluation folder, for real text")
    parser.add_argument("--out", type=Path, default=Path("build"), help="for the JSON and the plot")
    parser.add_argument("--write-docs", action="store_true", help="update the figures in docs/")
    parser.add_argument("--avx2", action="store_true", help="hide later instruction sets from all")
    options = parser.parse_args()
    if options.avx2 and native.current_path() != "avx2":
        raise SystemExit(only_avx2.run_again())
    folder = DOCS if options.write_docs else options.out
    folder.mkdir(parents=True, exist_ok=True)
    sections = {
        "jobs": (lambda: jobs.run(options.rounds, options.data), jobs.table),
        "runtime": (lambda: runtime.run(options.rounds, options.data), runtime.table),
        "decoding": (lambda: decoding.run(options.rounds, options.data), decoding.table),
        "drafts": (lambda: drafts.run(options.rounds), drafts.table),
        "shapes": (lambda: shapes.run(options.rounds), shapes.table),
        "speech": (lambda: long_speech.run(options.rounds), long_speech.table),
        "first_calls": (lambda: first_calls.run(options.rounds, options.data), first_calls.table),
        "models": (
            lambda: models.run(options.threads, options.rounds, options.data),
            models.speed_table if options.avx2 else models.tables,
        ),
        "interfaces": (lambda: interfaces.run(options.rounds), interfaces.table),
        "own_models": (lambda: own_models.run(options.rounds), own_models.table),
        "queries": (lambda: queries.run(options.rounds), queries.table),
        "convolutions": (lambda: other_forms.run_convolutions(options.rounds), other_forms.table),
        "long_inputs": (lambda: other_forms.run_long_inputs(options.rounds), other_forms.table),
        "conversions": (
            lambda: other_forms.run_conversions(options.rounds, options.data),
            other_forms.table,
        ),
        "linears": (lambda: linears.sweep(options.threads, options.rounds), linears.sweep_table),
        "ports": (lambda: linears.port_share(options.rounds), linears.port_table),
        "scaling": (scaling.run, scaling.table),
        "features": (lambda: features.run(options.rounds), features.table),
        "loading": (lambda: loading.run(options.rounds), loading.table),
        "saving": (saving.run, saving.table),
        "serving": (lambda: serving.run(options.rounds, options.data), serving.table),
    }
    for name in options.only:
        measure, describe = sections[name]
        results = measure()
        section = f"{name}_avx2" if options.avx2 else name
        update_json(folder / "benchmark.json", section, {"machine": machine(), "results": results})
        publish("speed.md", section, describe(results), options.write_docs)
        if section in ("jobs", "models"):
            plot(folder / "benchmark.json", folder / "speed.png")


if __name__ == "__main__":
    main()
