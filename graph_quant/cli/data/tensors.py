"""Reads saved tensors as calls of a model. Nothing in the file is run."""

import inspect
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from graph_quant._support.calls import Function
from graph_quant._support.compat import torch_dynamo
from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.quiet import quietly
from graph_quant.capture.call import Arguments, split_batch

SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".safetensors")


def _load(path: Path) -> Any:
    """Loads the file, mapped where its format allows, so that only the used samples are read."""
    match path.suffix.lower():
        case ".safetensors":
            return safetensors.torch.load_file(path)
        case ".npy":
            return torch.from_numpy(np.load(path, mmap_mode="c"))
        case ".npz":
            with np.load(path) as arrays:
                tensors = {name: torch.from_numpy(x) for name, x in arrays.items()}
            return tuple(tensors.values()) if "arr_0" in tensors else tensors
    return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))


def _as_example(call: Arguments, example: Arguments, model: nn.Module) -> Arguments:
    """Gives a call the example's positions and keywords, where the names or the count tell."""
    names = [*map(str, range(len(example.args))), *example.kwargs]
    parameters = torch_dynamo.signature_of(model).parameters.values()
    declared = [x.name for x in parameters if x.kind == inspect.Parameter.POSITIONAL_OR_KEYWORD]
    positional = declared[: len(example.args)]
    names[: len(positional)] = positional
    given = dict(zip(names, call.args, strict=False)) | call.kwargs
    if len(given) == len(names) == 1:
        given = dict(zip(names, given.values(), strict=True))
    wanted = dict(zip(names, (*example.args, *example.kwargs.values()), strict=True))
    if len(call.args) > len(names) or not given.keys() & wanted.keys():
        raise GraphQuantError(f"its tensors are not the model's inputs, {', '.join(names)}")
    values = {}
    for name, like in wanted.items():
        x = given.get(name, None if isinstance(like, Tensor) else like)
        if isinstance(x, Tensor) and isinstance(like, Tensor):
            if x.is_floating_point() != like.is_floating_point() and like.dtype != torch.bool:
                raise GraphQuantError(f"its {name} is {x.dtype}, and the model takes {like.dtype}")
            x = x[None] if x.dim() == like.dim() - 1 else x
        if x is not None or like is None:
            values[name] = x
    args = tuple(values.pop(name, None) for name in names[: len(example.args)])
    # With labels, a transformers model would return a loss too.
    others = {name: given[name] for name in declared if name in given.keys() - {*wanted, "labels"}}
    return Arguments(args, values | others)


def _cast(call: Arguments, example: Arguments) -> Arguments:
    def like(x: object, other: object) -> object:
        return x.to(other.dtype) if isinstance(x, Tensor) and isinstance(other, Tensor) else x

    kwargs = {name: like(x, example.kwargs.get(name)) for name, x in call.kwargs.items()}
    return Arguments(tuple(map(like, call.args, example.args)), kwargs)


def read_calls(
    path: Path, model: nn.Module, example: Arguments | None, pick: Function
) -> list[Arguments]:
    """Reads a file as calls, of which `pick` chooses some.

    A list holds batches. Anything else is cut along its first axis, if the example's is shorter.
    """
    try:
        with quietly():
            loaded = _load(path)
    except Exception as error:
        raise GraphQuantError(
            f"cannot read {path} as tensors ({first_line(error)[:80]}); save a tensor, a tuple or "
            "a plain dict of them, or a list of such batches"
        ) from error
    try:
        calls = [*map(split_batch, pick(loaded) if isinstance(loaded, list) else [loaded])]
        if not calls or not all(call.tensors() for call in calls):
            raise GraphQuantError("it holds no tensor")
        calls = [_as_example(call, example, model) for call in calls] if example else calls
    except GraphQuantError as error:
        raise GraphQuantError(f"cannot use {path}: {error}") from None
    lengths = {x.shape[:1] for x in calls[0].tensors()}
    sizes = {x.shape[:1] for x in example.tensors()} if example else set()
    if not isinstance(loaded, list) and len(lengths) == len(sizes) == 1 and () not in lengths:
        whole = calls[0]
        length, size = lengths.pop()[0], sizes.pop()[0]
        starts = pick(range(0, max(length - size + 1, 1), max(size, 1)))
        calls = [whole.changed(lambda x, i=i: x[i : i + size]) for i in starts]
    return [(_cast(call, example) if example else call).changed(torch.clone) for call in calls]
