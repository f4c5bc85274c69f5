"""`save_pretrained` on a quantized model."""

import copy
import functools
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import safetensors

from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant.config import Config
from graph_quant.eager.layers import QuantizedLayer
from graph_quant.export.streams import move_in
from graph_quant.hf.config import QuantizationConfig
from graph_quant.hf.quantizer import Quantizer
from graph_quant.record import summary


def keep_quantized_when_saved(model: Any) -> None:
    vars(model)["save_pretrained"] = functools.partial(save_pretrained, model)


def _as_saved(model: Any) -> Any:
    """A shallow copy that has a quantizer if it needs one. The model's config is left alone."""
    saved = copy.copy(model)
    saved.config = copy.copy(model.config)
    vars(saved.config).pop("quantization_config", None)
    saved.hf_quantizer = None
    if any(isinstance(module, QuantizedLayer) for module in model.modules()):
        config = QuantizationConfig(Config(**summary(model).config or {}))
        saved.config.quantization_config, saved.hf_quantizer = config, Quantizer(config)
        # Packed weights cannot go back into the layouts of the original checkpoint.
        saved._weight_conversions = []
    return saved


def _move_in(staging: Path, folder: Path, variant: str | None) -> None:
    names = move_in(staging, folder, follow=False)
    tag = re.escape(f".{variant}" if variant else "")
    weights = re.compile(
        rf"model{tag}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{tag}\.json"
    )
    if any(weights.fullmatch(str(name)) for name in names):
        for path in folder.iterdir():
            if weights.fullmatch(path.name) and Path(path.name) not in names:
                path.unlink()


def save_pretrained(model: Any, /, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
    """Writes beside the old files and then replaces them. Saved pickles name this function."""
    folder = Path(os.path.abspath(save_directory))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".", folder) as scratch:
            # An upload takes its default name from the folder.
            staging = Path(scratch, folder.name)
            result = type(model).save_pretrained(_as_saved(model), staging, *args, **kwargs)
            _move_in(staging, folder, kwargs.get("variant"))
    except (OSError, safetensors.SafetensorError) as error:
        raise GraphQuantError(f"cannot write {save_directory}: {first_line(error)}") from error
    return result
