"""`save_pretrained` on a quantized model, and `save` on one of sentence-transformers."""

import contextlib
import copy
import inspect
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors
import transformers
from transformers import PreTrainedModel

from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.pickling import pickled_as
from graph_quant.config import Config
from graph_quant.eager.layers import QuantizedLayer, saves_adapter_alone
from graph_quant.files.storage import folders
from graph_quant.hf.config import QuantizationConfig, add_notice
from graph_quant.hf.quantizer import Quantizer
from graph_quant.record import summary
from graph_quant_runtime.program import FOLDER_PROGRAM


@contextlib.contextmanager
def _writing(
    directory: str | os.PathLike[str], is_superseded: Callable[[str], bool] | None = None
) -> Iterator[Path]:
    """Yields a folder to save into, whose files then replace those in `directory`."""
    folder = Path(os.path.abspath(directory))
    try:
        if folder.is_file():
            raise NotADirectoryError("it is a file, and this needs a folder")
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folders.staging(folder) as staged:
            yield staged
            # Of several processes, only the main one writes.
            if any(staged.iterdir()):
                folders.commit(staged, folder, is_superseded)
    except (OSError, safetensors.SafetensorError) as error:
        raise GraphQuantError(f"cannot write {directory}: {first_line(error)}") from error


def _as_saved(model: PreTrainedModel) -> PreTrainedModel:
    """Returns a shallow copy with a config of its own, and a quantizer if it needs one."""
    saved = copy.copy(model)
    saved.config = copy.copy(model.config)
    vars(saved.config).pop("quantization_config", None)
    saved.hf_quantizer = None
    if any(isinstance(module, QuantizedLayer) for module in model.modules()):
        config = QuantizationConfig(Config(**summary(model).config or {}))
        saved.config.quantization_config, saved.hf_quantizer = config, Quantizer(config)
        # Packed weights cannot go back into the layouts of the original checkpoint.
        saved._weight_conversions = []
        # transformers computes these again as it loads, but in float.
        saved._keys_to_ignore_on_save = None
    return saved


def _save(
    model: PreTrainedModel, directory: str | os.PathLike[str], options: dict[str, Any]
) -> None:
    """Replaces the folder's model in one step. A tokenizer and other variants' weights stay."""
    variant = re.escape(f".{options['variant']}") if options.get("variant") else ""
    weights = re.compile(
        rf"model{variant}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{variant}\.json"
    )

    def is_superseded(name: str) -> bool:
        is_old_weights = not saves_adapter_alone(model) and bool(weights.fullmatch(name))
        return is_old_weights or name == FOLDER_PROGRAM

    with _writing(directory, is_superseded) as staged:
        type(model).save_pretrained(_as_saved(model), staged, **options)
        add_notice(staged / "config.json")


def _upload(model: PreTrainedModel, options: dict[str, Any]) -> None:
    """Lets transformers save once more and upload, so that it alone reads the Hub's options."""
    saved = _as_saved(model)

    def upload_with_notice(directory: str, *args: object, **kwargs: object) -> object:
        add_notice(Path(directory, "config.json"))
        return model._upload_modified_files(directory, *args, **kwargs)

    vars(saved)["_upload_modified_files"] = upload_with_notice
    with tempfile.TemporaryDirectory() as directory:
        type(model).save_pretrained(saved, directory, push_to_hub=True, **options)


@pickled_as("hf.save_pretrained")
def save_pretrained(
    model: PreTrainedModel,
    /,
    save_directory: str | os.PathLike[str],
    *args: object,
    **kwargs: object,
) -> None:
    """Saves in one step, and only then uploads."""
    names = [*inspect.signature(transformers.PreTrainedModel.save_pretrained).parameters][2:]
    options = dict(zip(names, args, strict=False)) | kwargs
    uploads = options.pop("push_to_hub", False) and options.get("is_main_process", True)
    _save(model, save_directory, options)
    if not uploads:
        return
    try:
        _upload(model, {"repo_id": os.path.basename(os.path.abspath(save_directory)), **options})
    except Exception as error:
        raise GraphQuantError(
            f"the model is saved in {save_directory}, but its upload failed ({first_line(error)}); "
            "make the same call to try again"
        ) from error


@pickled_as("hf.save_embedder")
def save_embedder(
    model: Any, /, path: str | os.PathLike[str] | None, *args: object, **kwargs: object
) -> None:
    """Saves all the modules in one step."""
    if path is not None:
        with _writing(path) as staged:
            type(model).save(model, str(staged), *args, **kwargs)


# By the name of the method that each replaces.
SAVERS = {"save_pretrained": save_pretrained, "save": save_embedder}
