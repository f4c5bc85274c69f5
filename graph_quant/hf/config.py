"""What `from_pretrained` takes, and what `config.json` holds."""

import json
from typing import Any, SupportsIndex

from transformers.quantizers.auto import register_quantization_config
from transformers.utils.quantization_config import QuantizationConfigMixin

from graph_quant._support.pickling import Reduced, class_pickled_as, reduced
from graph_quant._support.version import FORMAT_VERSION, check_format_version
from graph_quant.config import Config, config_or_default
from graph_quant.files.storage.ownership import STAMP_KEY

METHOD = "graph_quant"


def is_ours(saved: object) -> bool:
    """Whether what a `config.json` holds is that of a model with our weights."""
    quantization = saved.get("quantization_config") if isinstance(saved, dict) else None
    return isinstance(quantization, dict) and quantization.get("quant_method") == METHOD


@class_pickled_as("hf.QuantizationConfig")
@register_quantization_config(METHOD)
class QuantizationConfig(QuantizationConfigMixin):
    """Quantizes as `quantize_dynamic(model, config)` does; by default, with `Config()`."""

    # That of the config.json which it was read from, until the model has loaded.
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
