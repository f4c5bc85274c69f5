"""Single linears against the peers, and against the limit of the multiply ports."""

import functools
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch

import graph_quant as gq
from graph_quant._support.timing import median_seconds
from graph_quant.ops import native
from tools.bench.contenders import CONTENDERS, FLOAT, OURS, Source
from tools.bench.turns import in_turns
from tools.common import markdown_table
from tools.native_build import Toolchain

_SHAPES = [(32, 32), (128, 128), (384, 384), (768, 3072), (4096, 4096)]
_ROWS = [1, 4, 16, 128, 1024]
_PATHS_WITH_A_LIMIT = {"avx2", "avx_vnni", "avx512_vnni", "neon_dot"}
_NAMES = (OURS, FLOAT, "torch.ao", "torchao", "ONNX Runtime, plain", "OpenVINO, dynamic")


def sweep(threads: list[int], rounds: int) -> dict[str, Any]:
    """Microseconds, as results[threads][rows x in x out][contender]."""
    contenders = [one for one in CONTENDERS if one.name in _NAMES]
    results: dict[str, Any] = {str(count): {} for count in threads}
    for width, out in _SHAPES:
        with tempfile.TemporaryDirectory() as scratch:
            model = torch.nn.Sequential(torch.nn.Linear(width, out)).eval()
            source = Source(model, {"x": torch.randn(2, width)}, [], Path(scratch))
            for contender in contenders:
                contender.build(source, Path(scratch, contender.family))
            for count in threads:
                loaded = {c.family: c.read(Path(scratch, c.family), count) for c in contenders}
                for rows in _ROWS:
                    inputs = {"x": torch.randn(rows, width).numpy()}
                    runs = {name: bind(inputs) for name, bind in loaded.items()}
                    seconds = median_seconds(runs, rounds=rounds, seconds_each=0.02, pause=0.06)
                    times = {name: value * 1e6 for name, value in seconds.items()}
                    results[str(count)][f"{rows}x{width}x{out}"] = times
    return results


def sweep_table(results: dict[str, Any]) -> str:
    counts = sorted(results)
    shapes = results[counts[0]]
    names = list(next(iter(shapes.values())))

    def cell(shape: str, name: str) -> str:
        times = (results[count][shape][name] for count in counts)
        return " / ".join(f"{us:.1f}" if us < 100 else f"{us:.0f}" for us in times)

    rows = [[shape, *(cell(shape, name) for name in names)] for shape in shapes]
    return markdown_table([f"us on {' / '.join(counts)} threads", *names], rows)


def port_share(rounds: int) -> dict[str, Any]:
    """The saved 128 x 768 x 3072 linear on one thread, on each SIMD path."""
    torch.set_num_threads(1)
    x, results = torch.randn(128, 768), {}
    run = functools.partial(gq.to_torchscript(gq.quantize(torch.nn.Linear(768, 3072), (x,))), x)

    def limit_gmacs(program: Path, path: str) -> float:
        return float(subprocess.check_output([program, path]))

    def our_gmacs(path: str) -> float:
        with gq.use_kernels(path):
            return 128 * 768 * 3072 / median_seconds({path: run}, rounds=1)[path] / 1e9

    with tempfile.TemporaryDirectory() as scratch:
        program = Path(scratch, "port_limit")
        Toolchain().run(Path(__file__).with_name("port_limit.cpp"), "-o", program)
        for path in sorted(_PATHS_WITH_A_LIMIT.intersection(native.available_paths())):
            calls = {
                "limit": functools.partial(limit_gmacs, program, path),
                "ours": functools.partial(our_gmacs, path),
            }
            limits, rates = in_turns(calls, 3 * rounds, pause=0).values()
            results[path] = {
                "limit_gmacs": max(limits),
                "median_gmacs": statistics.median(rates),
                "best_turn_gmacs": max(rates),
            }
    return results


def port_table(results: dict[str, Any]) -> str:
    rows = []
    for path, measured in results.items():
        limit, *ours = measured.values()
        rows.append([f"`{path}`", f"{limit:.0f}", *(f"{x:.0f} ({x / limit:.0%})" for x in ours)])
    return markdown_table(["GMAC/s", "port limit", "ours, median turn", "ours, best turn"], rows)
