"""Turns the command line's MODEL into a model and its inputs."""

import importlib.util
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.quiet import quietly
from graph_quant.capture.call import Arguments, split_batch
from graph_quant.cli.conversions import ADAPTER_CONFIG, AdaptedModel, GgufModel
from graph_quant.cli.data import Data
from graph_quant.cli.embedders import SentenceModel, is_embedder
from graph_quant.cli.hugging_face import Pretrained, naming_load_errors
from graph_quant.cli.model_inputs import Inputs, inputs_for
from graph_quant.cli.repository import Repository
from graph_quant.files.archives import load_float_program, load_float_script

_FACTORY = re.compile(r"([\w.]+|.+\.py):(\w+)")
_FILES = (".pt2", ".pt", ".pth", ".ts", ".jit", ".torchscript")

# A TorchScript file has no example.
_Loaded = tuple[nn.Module, Arguments | None]


@dataclass
class Source:
    model: nn.Module
    inputs: Inputs
    pretrained: Pretrained | None = None
    # For the record, where the model has no name of its own.
    name: str | None = None
    # Whether it keeps its class, and so goes through `quantize_dynamic`.
    keeps_class: bool = False


def _from_program(program: torch.export.ExportedProgram) -> _Loaded:
    if not program.example_inputs:
        raise GraphQuantError("the exported program has no example inputs; export it with some")
    with quietly():
        return program.module(), Arguments(*program.example_inputs)


def _from_file(path: Path, *, trust_code: bool) -> _Loaded:
    if not path.is_file():
        raise GraphQuantError(f"cannot read {path}: there is no such file")
    if path.suffix.lower() == ".pt2":
        return _from_program(load_float_program(path, trust_code=trust_code))
    return load_float_script(path, trust_code=trust_code), None


def _imported(location: str) -> ModuleType:
    """Imports a file or a module, which may import its neighbours as under `python` itself."""
    if not location.endswith(".py"):
        sys.path.insert(0, os.getcwd())
        return importlib.import_module(location)
    sys.path.insert(0, str(Path(location).resolve().parent))
    # Its own name may be that of a module which is in use.
    spec: Any = importlib.util.spec_from_file_location("graph_quant_factory", location)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _from_factory(location: str, function: str) -> _Loaded:
    try:
        made = getattr(_imported(location), function)()
    except Exception as error:
        raise GraphQuantError(
            f"{location}:{function} failed: {type(error).__name__}: {first_line(error)}"
        ) from error
    match made:
        case torch.export.ExportedProgram():
            return _from_program(made)
        case (nn.Module() as model, example):
            return model, split_batch(example)
        case (nn.Module() as model, example, Mapping() as keywords):
            return model, Arguments(split_batch(example).args, dict(keywords))
    raise GraphQuantError(
        f"{location}:{function} must return (model, example_args) or (model, example_args, "
        f"example_kwargs), not {type(made).__name__}"
    )


def _loader_for(repository: Repository, form: str) -> type[Pretrained]:
    if repository.gguf_file:
        return GgufModel
    if form == "folder" and is_embedder(repository):
        return SentenceModel
    return AdaptedModel if repository.file(ADAPTER_CONFIG) else Pretrained


def _from_hub(repository: Repository, data: Data | None, form: str) -> Source:
    with naming_load_errors(repository.gguf_file or repository.name):
        pretrained = _loader_for(repository, form)(repository)
    keeps_class = form == "folder" or (form == ".safetensors" and pretrained.model.can_generate())
    if not keeps_class:
        pretrained.drop_cache()
    inputs = inputs_for(pretrained, data)
    return Source(
        pretrained.model, inputs, pretrained, repository.gguf_file, keeps_class=keeps_class
    )


def factory_file(name: str) -> Path | None:
    factory = None if Path(name).exists() else _FACTORY.fullmatch(name)
    return Path(factory[1]) if factory and factory[1].endswith(".py") else None


def load_source(
    name: str, data: Data | None, form: str, revision: str | None, *, trust_code: bool
) -> Source:
    """Loads MODEL and makes its inputs. `form` is the output's: "folder", or a file's ending."""
    path = Path(name)
    factory = None if path.exists() else _FACTORY.fullmatch(name)
    if not factory and name.endswith(".py"):
        raise GraphQuantError(f"name the function that makes the model, as in {name}:factory")
    if revision and (factory or path.exists()):
        raise GraphQuantError(f"--revision is for a name on the Hub, and {name} is on this machine")
    if path.suffix.lower() == ".gguf" and not path.is_dir():
        if not path.is_file():
            raise GraphQuantError(f"cannot read {path}: there is no such file")
        repository = Repository(str(path.parent), trust_code=trust_code, gguf_file=path.name)
        return _from_hub(repository, data, form)
    if not (factory or path.is_file() or (name.lower().endswith(_FILES) and not path.is_dir())):
        return _from_hub(Repository(name, revision, trust_code=trust_code), data, form)
    if form == "folder":
        raise GraphQuantError("a folder needs a Hugging Face model; name a file, such as model.pt")
    if data and data.kinds != ["tensors"]:
        raise GraphQuantError(
            f"--data gives {' or '.join(data.kinds)}, so it needs a Hugging Face model and its "
            "tokenizer or processor; for this model, give saved tensors"
        )
    if factory:
        model, example = _from_factory(*factory.groups())
    else:
        model, example = _from_file(path, trust_code=trust_code)
    if data:
        return Source(model, Inputs(data.calls(model, example)), name=path.name)
    if example is None:
        raise GraphQuantError(
            f"{path} holds no example, so the result could not be checked; give --data saved "
            "tensors, such as an .npy file of inputs"
        )
    return Source(model, Inputs([example]), name=path.name)
