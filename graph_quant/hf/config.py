"""The quantization config that `from_pretrained` takes, and that `config.json` holds."""

import json
import zlib
from pathlib import Path
from typing import Any, SupportsIndex

from transformers import PretrainedConfig
from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from graph_quant._support.pickling import Reduced, class_pickled_as, reduced
from graph_quant._support.version import FORMAT_VERSION, check_format_version
from graph_quant.config import Config, config_or_default
from graph_quant.files.storage.ownership import NOTICE_KEY, STAMP_KEY

METHOD = "graph_quant"
_NOTICE = "this model needs graph-quant; install it, and run `import graph_quant.hf` before loading"


def is_ours(saved: object) -> bool:
    """Whether the contents of a `config.json` are those of a model with our weights."""
    quantization = saved.get("quantization_config") if isinstance(saved, dict) else None
    return isinstance(quantization, dict) and quantization.get("quant_method") == METHOD


@class_pickled_as("hf.QuantizationConfig")
@register_quantization_config(METHOD)
class QuantizationConfig(QuantizationConfigMixin):
    """The settings with which to quantize as `quantize_dynamic` does; by default, `Config()`."""

    # The stamp of the config.json that this was read from, until the model has loaded.
    stamp: object = None

    def __init__(self, config: Config | None = None) -> None:
        self.quant_method = METHOD
        self.config = config_or_default(config)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Reduced:
        return reduced(self, vars(self))

    def to_dict(self) -> dict[str, Any]:
        settings = json.loads(self.config.to_json())
        return {"quant_method": METHOD, "format_version": FORMAT_VERSION, "config": settings}

    @classmethod
    def from_dict(
        cls, saved: dict[str, Any], return_unused_kwargs: bool = False, **unused: object
    ) -> Any:
        check_format_version(saved.get("format_version", FORMAT_VERSION))
        made = cls(Config.from_json(json.dumps(saved.get("config", {}))))
        made.stamp = saved.get(STAMP_KEY)
        return (made, unused) if return_unused_kwargs else made


def _read(config_file: Path) -> dict[str, Any]:
    """Returns the file's settings, or none for an adapter, which has no such file."""
    return dict(json.loads(config_file.read_bytes())) if config_file.exists() else {}


def add_notice(config_file: Path) -> None:
    """Adds a stamp and a notice to a quantized model's config that transformers has just saved.

    The stamp is a checksum of the config, by which a load tells that a save has replaced it since.

    The notice names the package that the folder needs, to a process that has not imported it.
    transformers only warns of a quantization method that it does not know. But it refuses a config
    that names something other than a weights file as its weights, and quotes that name.
    """
    saved = _read(config_file)
    if is_ours(saved):
        saved["quantization_config"][STAMP_KEY] = zlib.crc32(config_file.read_bytes())
        text = json.dumps(saved | {NOTICE_KEY: _NOTICE}, indent=2, sort_keys=True)
        config_file.write_text(f"{text}\n", encoding="utf-8")


def stamp_in(config_file: Path) -> object:
    return _read(config_file).get("quantization_config", {}).get(STAMP_KEY)


def without_notice(config: PretrainedConfig) -> PretrainedConfig:
    if "graph_quant.hf" in str(getattr(config, NOTICE_KEY, "")):
        delattr(config, NOTICE_KEY)
    return config
