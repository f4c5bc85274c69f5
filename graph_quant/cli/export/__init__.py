"""The `export` command: adds a program to a folder, once it is checked against the libraries."""

import argparse
import gc
import importlib
import logging
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

import graph_quant_runtime as runtime
from graph_quant._support.errors import GraphQuantError, first_line, naming_write_errors
from graph_quant.cli.conversions import ADAPTER_CONFIG
from graph_quant.cli.export.draft_table import draft_table
from graph_quant.cli.export.encoders import encoder_export
from graph_quant.cli.export.language_models import language_model_export
from graph_quant.cli.hugging_face import imported_transformers, naming_load_errors
from graph_quant.cli.options import add_program_options
from graph_quant.cli.repository import Repository
from graph_quant.files.programs import write_program
from graph_quant.files.storage import folders
from graph_quant.files.storage.ownership import MANIFEST
from graph_quant.files.tensor_files import Shards, examine_folder
from graph_quant.quantized_graph.standalone import NoProgram, Standalone
from graph_quant_runtime.folder import GENERATION_CONFIG, TOKENIZER_FILE, read_text, text_checksum
from graph_quant_runtime.language_model import LanguageModel
from graph_quant_runtime.library import required_library
from graph_quant_runtime.program import FOLDER_PROGRAM

# A program, and a function that raises `NoProgram` if the runtime differs from the libraries.
Export = tuple[Standalone, Callable[[runtime.Model], None]]

_WEIGHT_FILES = ("model.safetensors", "model-*-of-*.safetensors")
# The libraries' results depend on these, in the folder or in that of one of its modules.
_SETTINGS = ("config*.json", "*_config.json", "modules.json", "*token*.json", "*.jinja")
# They would also change if one of these appeared.
_OPTIONAL_SETTINGS = (ADAPTER_CONFIG, TOKENIZER_FILE, "chat_template.jinja", "modules.json")


def _files(repository: Repository, patterns: tuple[str, ...]) -> dict[str, Path]:
    folder = Path(repository.name)
    modules = repository.json("modules.json") or ()
    places = {folder, *(folder / module["path"] for module in modules)}
    found = sorted(x for place in places for pattern in patterns for x in place.glob(pattern))
    return {file.relative_to(folder).as_posix(): file for file in found}


def _settings(repository: Repository) -> dict[str, int | None]:
    files = _files(repository, _SETTINGS)
    checksums = {name: text_checksum(read_text(file)) for name, file in files.items()}
    for name in (GENERATION_CONFIG, MANIFEST):
        checksums.pop(name, None)
    return dict.fromkeys(_OPTIONAL_SETTINGS) | checksums


def _weights(repository: Repository) -> dict[str, dict[str, torch.Tensor]]:
    shards = {name: Shards([file]) for name, file in _files(repository, _WEIGHT_FILES).items()}
    return {name: {key: one.tensor(key) for key in one.files} for name, one in shards.items()}


def _export_of(repository: Repository, context: int | None) -> Export:
    transformers = imported_transformers()
    importlib.import_module("graph_quant.hf")
    if repository.file(ADAPTER_CONFIG):
        raise NoProgram("it holds an adapter; merge that into its model")
    if repository.file("modules.json"):
        return encoder_export(repository, None)
    with naming_load_errors(repository.name):
        config = transformers.AutoConfig.from_pretrained(repository.name, **repository.options)
    name = next(iter(config.architectures or ()), "model of no named class")
    if name.endswith("ForSequenceClassification"):
        return encoder_export(repository, config)
    if name.endswith(("ForCausalLM", "LMHeadModel")) and not config.is_encoder_decoder:
        return language_model_export(repository, context)
    raise NoProgram(
        f"a {name} is no embedder, reranker, classifier of texts or decoder-only language model; "
        "quantizing it with -o model.gq gives a program of its forward"
    )


def _drafts_of(folder: Path, seconds: float) -> torch.Tensor:
    print(f"letting it write for up to {seconds:g} s, to learn its drafts ...", file=sys.stderr)
    return draft_table(runtime.load(folder, torch.get_num_threads()).part(LanguageModel), seconds)


def _link_files(folder: Path, staged: Path) -> None:
    """Makes `staged` look like the folder without its program, so that a new one can be tried."""
    for source in folder.absolute().glob("[!.]*"):
        link = staged / source.name
        if source.name == FOLDER_PROGRAM:
            continue
        if sys.platform == "win32":
            # Few users may make links there.
            (shutil.copytree if source.is_dir() else shutil.copyfile)(source, link)
        else:
            link.symlink_to(source)


def _leave_only_the_program(staged: Path) -> None:
    # Windows moves and removes no file that a model still maps.
    gc.collect()
    for path in staged.iterdir():
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        elif path.name != FOLDER_PROGRAM:
            path.unlink()


def add_program(
    folder: Path, context: int | None, *, trust_code: bool, draft_seconds: float = 0
) -> str:
    """Writes a program into a quantized folder and returns its kind, or raises `NoProgram`."""
    repository = Repository(str(folder), trust_code=trust_code)
    record, _ = examine_folder(folder)
    if record is None:
        raise GraphQuantError(
            f"{folder} holds no quantized model; write one with graph-quant quantize, or with "
            "save_pretrained"
        )
    # Before the model loads, so that a save meanwhile cannot get this model's program.
    settings, weights = _settings(repository), _weights(repository)
    with naming_write_errors(folder), folders.staging(folder) as staged:
        _link_files(folder, staged)
        try:
            required_library()
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                saved, check = _export_of(repository, context)
                saved = replace(saved, interface=saved.interface | {"settings": settings})
                write_program(staged / FOLDER_PROGRAM, saved, record, weights)
                can_draft = saved.interface.get("memory_size") == 0
                if can_draft and draft_seconds:
                    saved = replace(saved, drafts=_drafts_of(staged, draft_seconds))
                    # Windows removes no file that a model still maps.
                    gc.collect()
                    (staged / FOLDER_PROGRAM).unlink()
                    write_program(staged / FOLDER_PROGRAM, saved, record, weights)
                check(runtime.load(staged, torch.get_num_threads()))
        except (NoProgram, OSError):
            raise
        except Exception as error:
            logging.getLogger("graph_quant").debug("The export failed here:", exc_info=True)
            raise NoProgram(f"making or checking it failed ({first_line(error)[:300]})") from error
        _leave_only_the_program(staged)
        folders.commit(staged, folder, is_superseded=lambda _: False)
    return str(saved.interface["kind"])


def note_on_loading(folder: Path, kind: str) -> str:
    return f"graph_quant_runtime.load({str(folder)!r}) runs this {kind} without torch"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="FOLDER", type=Path, help="a folder that holds a quantized model")
    add_program_options(add)
    add("--trust-code", action="store_true", help="run the model's own code")


def run(options: argparse.Namespace) -> None:
    folder = options.folder
    if not folder.is_dir():
        raise GraphQuantError(f"{folder} is no folder; name one that holds a quantized model")
    try:
        kind = add_program(
            folder,
            options.context,
            trust_code=options.trust_code,
            draft_seconds=options.draft_seconds,
        )
    except NoProgram as error:
        raise GraphQuantError(f"{folder} can have no program, since {error}") from error
    print(note_on_loading(folder, kind))
