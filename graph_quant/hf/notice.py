"""The two keys that a save adds to a folder's config.json.

The stamp is a checksum of the config, by which a load tells that a save has replaced it since.

The notice names the package that the folder needs, in a process that has not imported it.
transformers only warns of a quantization method that it does not know. But it refuses a config
that names something other than a weights file as its weights, and quotes that name.
"""

import json
import zlib
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig

from graph_quant.files.storage.ownership import NOTICE_KEY, STAMP_KEY
from graph_quant.hf.config import is_ours

_NOTICE = "this model needs graph-quant; install it, and run `import graph_quant.hf` before loading"


def _read(config_file: Path) -> dict[str, Any]:
    """An adapter has no such file."""
    return dict(json.loads(config_file.read_bytes())) if config_file.exists() else {}


def add_notice(config_file: Path) -> None:
    """Adds both keys to a config that transformers has just saved, if it is a quantized model's."""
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
