"""The `quantize` command."""

import argparse
import dataclasses
import functools
import os
import sys
from pathlib import Path
from typing import Any

import torch

import graph_quant as gq
from graph_quant._support.errors import GraphQuantError
from graph_quant._support.tensors import identity
from graph_quant._support.timing import median_seconds
from graph_quant.capture import runnable_copy
from graph_quant.cli.sources import load_source
from graph_quant.cli.text import read_samples, read_text
from graph_quant.export.streams import write_atomically
from graph_quant.record import byte_count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a Hugging Face name or folder, a .pt2 file, or package.module:factory",
    )
    add(
        "-o", "--output", metavar="FILE", type=Path, required=True, help=".pt, .pt2 or .safetensors"
    )
    add("--weights", help="int8 (the default), uint8, int4 or uint4")
    add("--activations", help="auto (the default), group, token or tensor")
    add("--skip", metavar="GLOB", action="append", default=[], help="modules to leave in float")
    add("--config", metavar="FILE", type=Path, help="a Config as JSON; the flags above change it")
    add("--min-sqnr", metavar="DB", type=float, help="raise precision until the outputs reach this")
    add("--data", metavar="FILE", type=Path, help="text to measure and tune on, one sample a line")
    add("--report", metavar="FILE", type=Path, help="write each layer's error as HTML, or as .json")
    add("--portable", action="store_true", help="use stock ops only: slower, but needs only torch")


def _config(options: argparse.Namespace) -> gq.Config:
    config = gq.Config.from_json(read_text(options.config)) if options.config else gq.Config()
    changes = {
        name: value for name in ("weights", "activations") if (value := getattr(options, name))
    }
    return dataclasses.replace(config, skip=(*config.skip, *options.skip), **changes)


def _check_destinations(options: argparse.Namespace) -> None:
    """Before the slow work."""
    taken = {Path(path).resolve() for path in (options.model, options.config, options.data) if path}
    for path in filter(None, (options.output, options.report)):
        if path.resolve() in taken:
            raise GraphQuantError(
                f"{path} is named twice, and would be overwritten; choose another"
            )
        if path.is_dir():
            raise GraphQuantError(f"cannot write {path}: it is a folder; name a file")
        if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
            raise GraphQuantError(f"cannot write {path}: its folder is missing or read-only")
        taken.add(path.resolve())


def _progress(message: str) -> None:
    print(f"{message} ...", file=sys.stderr, flush=True)


def _float_bytes(model: Any) -> int:
    return byte_count({identity(x): x for x in (*model.parameters(), *model.buffers())}.values())


def _describe_error(row: Any) -> str:
    agreement = "" if row.top1_agreement is None else f", top-1 agreement {row.top1_agreement:.1%}"
    return f"  {row.name}: {row.sqnr_db:.1f} dB SQNR, cosine {row.cosine:.5f}{agreement}"


def run(options: argparse.Namespace) -> None:
    _check_destinations(options)
    config = _config(options)
    samples = read_samples(options.data) if options.data else None
    source, batches = load_source(options.model, samples)
    model = runnable_copy(source, *batches[0])
    if options.min_sqnr is not None:
        config = gq.tune(model, batches, min_sqnr_db=options.min_sqnr, config=config)
    _progress("capturing and quantizing")
    args, kwargs = batches[0]
    q = gq.quantize(model, args, kwargs, config=config)
    report = gq.compare(model, q, batches) if options.report else None
    _progress(f"saving {options.output}")
    gq.save(q, options.output, portable=options.portable)
    if report:
        text = report.to_json() if options.report.suffix.lower() == ".json" else report.to_html()
        write_atomically(options.report, lambda stream: stream.write(text.encode()))

    _progress("measuring the saved file")
    is_tensors = options.output.suffix.lower() == ".safetensors"
    saved = gq.load(options.output, model=model if is_tensors else None)
    outputs = gq.compare(model, saved, batches).outputs
    contenders = {"float": model, "saved": saved}
    with torch.no_grad():
        seconds = median_seconds(
            {n: functools.partial(m, *args, **kwargs) for n, m in contenders.items()}
        )
    before, after = _float_bytes(model), options.output.stat().st_size
    print(gq.summary(q))
    share = after / max(before, 1)
    print(f"size: {before / 1e6:.2f} MB before, {after / 1e6:.2f} MB after ({share:.0%})")
    print(
        f"error against float, on {len(batches)} sample(s):",
        *map(_describe_error, outputs),
        sep="\n",
    )
    print(
        f"speed-up: {seconds['float'] / seconds['saved']:.2f}x ({seconds['float'] * 1e3:.3g} ms to "
        f"{seconds['saved'] * 1e3:.3g} ms on the first sample, {torch.get_num_threads()} threads)"
    )
