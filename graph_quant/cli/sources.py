"""Turns the command line's MODEL into a model and its example batches."""

import importlib
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.quiet import quietly
from graph_quant.capture.call import Arguments, split_batch
from graph_quant.cli import hugging_face

_FACTORY = re.compile(r"([\w.]+):(\w+)")


def _from_program(program: torch.export.ExportedProgram) -> tuple[nn.Module, list[Arguments]]:
    if not program.example_inputs:
        raise GraphQuantError("the exported program has no example inputs; export it with some")
    with quietly():
        return program.module(), [Arguments(*program.example_inputs)]


def _from_file(path: Path) -> tuple[nn.Module, list[Arguments]]:
    if not path.is_file():
        raise GraphQuantError(f"cannot read {path}: there is no such file")
    try:
        with quietly():
            program = torch.export.load(path)
    except Exception as error:
        raise GraphQuantError(
            f"{path} is not a program that torch.export.load can read: {first_line(error)}"
        ) from error
    return _from_program(program)


def _from_factory(module: str, function: str) -> tuple[nn.Module, list[Arguments]]:
    # As with `python -m`, modules in the current folder can be named.
    sys.path.insert(0, os.getcwd())
    try:
        made = getattr(importlib.import_module(module), function)()
    except Exception as error:
        raise GraphQuantError(
            f"{module}:{function} failed: {type(error).__name__}: {first_line(error)}"
        ) from error
    match made:
        case torch.export.ExportedProgram():
            return _from_program(made)
        case (nn.Module() as model, example):
            return model, [split_batch(example)]
        case (nn.Module() as model, example, Mapping() as keywords):
            return model, [Arguments(split_batch(example).args, dict(keywords))]
    raise GraphQuantError(
        f"{module}:{function} must return (model, example_args) or (model, example_args, "
        f"example_kwargs), not {type(made).__name__}"
    )


def load_source(name: str, samples: list[str] | None) -> tuple[Any, list[Arguments]]:
    factory = None if Path(name).exists() else _FACTORY.fullmatch(name)
    if not factory and not name.lower().endswith(".pt2"):
        model = hugging_face.load_model(name)
        return model, [*map(split_batch, hugging_face.example_batches(name, model, samples))]
    if samples:
        raise GraphQuantError(
            "--data gives text, so it needs a Hugging Face model and its tokenizer"
        )
    return _from_factory(*factory.groups()) if factory else _from_file(Path(name))
