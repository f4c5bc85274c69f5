"""Makes a folder name the package that it needs, in a process that has not imported it.

transformers only warns of a quantization method that it does not know. But it refuses a config
that names something other than a weights file as its weights, and quotes that name.
"""

import json
from pathlib import Path

from transformers import PretrainedConfig

from graph_quant.hf.config import is_ours

_KEY = "transformers_weights"
_NOTICE = "this model needs graph-quant; install it, and run `import graph_quant.hf` before loading"


def add_notice(config_file: Path) -> None:
    """transformers leaves this key out when it saves a config. An adapter has no such file."""
    saved = json.loads(config_file.read_bytes()) if config_file.exists() else {}
    if is_ours(saved):
        text = json.dumps(saved | {_KEY: _NOTICE}, indent=2, sort_keys=True)
        config_file.write_text(f"{text}\n", encoding="utf-8")


def without_notice(config: PretrainedConfig) -> PretrainedConfig:
    if "graph_quant.hf" in str(getattr(config, _KEY, "")):
        delattr(config, _KEY)
    return config
