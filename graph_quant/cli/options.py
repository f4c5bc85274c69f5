"""The flags of the `quantize` command."""

import argparse
import dataclasses
import json
import math
from collections.abc import Callable
from pathlib import Path

from graph_quant._support.errors import GraphQuantError
from graph_quant.cli.data import Data
from graph_quant.cli.data.tables import Columns, read_text
from graph_quant.cli.result import EIGHT_BIT_LIMITS, FOUR_BIT_LIMITS, Limits
from graph_quant.config import Config
from graph_quant_runtime.server.command import count

# A program has tables for each position, which take time to compute and room to store.
DEFAULT_CONTEXT = 8192


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise argparse.ArgumentTypeError("must be a finite number")
    return value


def _seconds(text: str) -> float:
    if (value := _finite(text)) < 0:
        raise argparse.ArgumentTypeError("must not be negative")
    return value


def _value(text: str) -> object:
    try:
        return json.loads(text.lower().replace("none", "null"))
    except ValueError:
        return text


def _override(text: str) -> tuple[str, dict[str, object]]:
    pattern, _, changes = text.rpartition(":")
    settings = [change.partition("=") for change in changes.split(",")]
    if not pattern or not all(sign for _, sign, _ in settings):
        raise argparse.ArgumentTypeError(f"{text!r} is not like '*.down_proj:weights=int8'")
    return pattern, {name.strip().replace("-", "_"): _value(x.strip()) for name, _, x in settings}


def _add_settings(add: Callable[..., object]) -> None:
    switch = argparse.BooleanOptionalAction
    add("--config", metavar="FILE", type=Path, help="a Config as JSON; the flags below change it")
    add("--weights", help="int8 (the default), uint8, int4 or uint4")
    add("--activations", help="auto (the default), group, token or tensor")
    add("--group-size", metavar="N", type=int, help="activations that share a range")
    add("--weight-group-size", metavar="N", type=int, help="weights that share a scale")
    add("--rotate", action=switch, help="spread outliers before quantizing (on)")
    add("--embeddings", action=switch, help="quantize embedding tables (on)")
    add("--fuse", action=switch, help="fuse the graph (on)")
    add("--attention", help="auto (the default), float32, bfloat16 or int8")
    add("--skip-padding", action=switch, help="do not compute padded tokens (off)")
    add("--probe", action=switch, help="measure the channels on synthetic input (on)")
    add("--int8-share", metavar="X", type=float, help="of 4-bit weights that data may keep in 8")
    add("--reuse-prompts", metavar="N", type=int, help="tokens of earlier prompts to keep (0)")
    add("--skip", metavar="GLOB", action="append", default=[], help="modules to leave in float")
    add(
        "--override",
        metavar="GLOB:NAME=VALUE,...",
        dest="overrides",
        type=_override,
        action="append",
        default=[],
        help="other settings for some modules",
    )


def _add_data(add: Callable[..., object]) -> None:
    add(
        "--data",
        metavar="PATH",
        type=Path,
        help="real inputs: lines of text, CSV, TSV, JSONL, a folder of images or audio, or tensors",
    )
    add("--text-column", metavar="NAME", default="text", help="or a number, if there is no header")
    add("--pair-column", metavar="NAME", help="the second text (text_pair, if there is one)")
    add("--label-column", metavar="NAME", help="print the task's accuracy before and after")
    add("--samples", metavar="N", type=count, help="how many to take from the data")
    add(
        "--fit",
        action=argparse.BooleanOptionalAction,
        help="use the data for smoothing and rounding too; by default, a language model in 4 bits "
        "uses text of its own",
    )
    add("--min-sqnr", metavar="DB", type=float, help="raise precision until the outputs reach this")


def _add_limits(add: Callable[..., object]) -> None:
    for flag, name, metavar, what in (
        ("--max-kl", "max_kl", "NATS", "for logits"),
        ("--min-cosine", "min_cosine", "X", "for embeddings and hidden states"),
        ("--floor", "floor_db", "DB", "for other outputs; if given, for all without a limit given"),
    ):
        defaults = f"{getattr(EIGHT_BIT_LIMITS, name)}; at 4 bits {getattr(FOUR_BIT_LIMITS, name)}"
        add(flag, metavar=metavar, type=_finite, help=f"{what} ({defaults})")


def add_program_options(add: Callable[..., object]) -> None:
    add(
        "--context",
        metavar="N",
        type=count,
        help=f"the most tokens that a language model's program takes ({DEFAULT_CONTEXT})",
    )
    add(
        "--draft-seconds",
        metavar="S",
        type=_seconds,
        default=45,
        help="how long a language model may write text to learn its drafts from (%(default)s)",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a Hugging Face name or folder, a TorchScript or .pt2 file, package.module:factory "
        "or path/file.py:factory",
    )
    add(
        "-o",
        "--output",
        metavar="PATH",
        required=True,
        help="FOLDER/, or a .gq, .pt, .pt2, .onnx or .safetensors file",
    )
    add("--revision", metavar="REV", help="the branch, tag or commit of a model on the Hub")
    add(
        "--trust-code",
        action="store_true",
        help="run a Hugging Face model's own code, or open a file that fails the screening",
    )
    add(
        "--portable",
        action="store_true",
        help="use stock ops only: slower than ours, but needs only torch",
    )
    add("--no-program", action="store_true", help="write no program for the runtime into a folder")
    add_program_options(add)
    add("--report", metavar="FILE", type=Path, help="each layer's error, as .html, .json or .txt")
    add("--json", action="store_true", help="print the result as JSON")
    _add_limits(parser.add_argument_group("limits, past which nothing is written").add_argument)
    _add_data(parser.add_argument_group("data").add_argument)
    _add_settings(parser.add_argument_group("settings of Config").add_argument)


def config_from(options: argparse.Namespace) -> Config:
    config = Config.from_json(read_text(options.config)) if options.config else Config()
    given = {one.name: getattr(options, one.name) for one in dataclasses.fields(Config)}
    overrides = dict(config.overrides)
    for pattern, changes in given["overrides"]:
        # Last, so that it wins.
        overrides[pattern] = {**overrides.pop(pattern, {}), **changes}
    given |= {"skip": (*config.skip, *given["skip"]), "overrides": overrides}
    return dataclasses.replace(config, **{k: x for k, x in given.items() if x is not None})


def limits_from(options: argparse.Namespace, config: Config) -> Limits:
    usual = FOUR_BIT_LIMITS if config.has_four_bits else EIGHT_BIT_LIMITS
    if options.floor is not None:
        usual = Limits(options.floor, max_kl=None, min_cosine=None)
    given = {"max_kl": options.max_kl, "min_cosine": options.min_cosine}
    return dataclasses.replace(usual, **{k: x for k, x in given.items() if x is not None})


def data_from(options: argparse.Namespace) -> Data | None:
    columns = Columns(options.text_column, options.pair_column, options.label_column)
    if options.data is None:
        if options.fit or options.samples or columns != Columns():
            raise GraphQuantError("--fit, --samples and the column flags need --data")
        return None
    data = Data(options.data, columns, options.samples, is_for_fitting=bool(options.fit))
    if data.kinds == ["text"]:
        # So that a fault in it shows before the model loads.
        _ = data.samples
    elif options.label_column:
        raise GraphQuantError("--label-column needs --data to be a table of texts")
    return data
