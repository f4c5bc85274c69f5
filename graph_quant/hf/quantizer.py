"""graph-quant's implementation of transformers' quantizer interface."""

from pathlib import Path
from typing import Any, SupportsIndex

import torch
from transformers import PretrainedConfig, PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantizer

from graph_quant._support.errors import GraphQuantError
from graph_quant._support.pickling import Reduced, class_pickled_as, reduced
from graph_quant.eager.libraries import connect_libraries
from graph_quant.hf.checkpoint import Snapshot, check_again_in_an_embedder, state_and_metadata
from graph_quant.hf.config import METHOD, without_notice
from graph_quant.hf.loading import FromFloat, FromQuantized, Loading


@class_pickled_as("hf.Quantizer")
@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    _loading: Loading | None = None
    _snapshot: Snapshot | None = None
    # The folder that the config was read from, if the config says so.
    _config_source = ""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Reduced:
        return reduced(self, vars(self))

    def validate_environment(self, device_map: object = None, **_: object) -> None:
        devices = device_map.values() if isinstance(device_map, dict) else ()
        if any(device == "disk" or torch.device(device).type != "cpu" for device in devices):
            raise GraphQuantError(
                'graph-quant runs on the CPU; pass device="cpu" or device_map="cpu", '
                f"not {device_map!r}"
            )

    def update_device_map(self, device_map: object) -> object:
        return {"": "cpu"} if isinstance(device_map, str) else device_map

    def update_attn_implementation(self, config: PretrainedConfig) -> PretrainedConfig:
        """Removes the notice. No other hook sees the config before the weights are looked for."""
        self._config_source = config.name_or_path
        return without_notice(config)

    def update_tp_plan(self, config: PretrainedConfig) -> PretrainedConfig:
        """Removes the notice in an older transformers, where this hook comes first."""
        return self.update_attn_implementation(config)

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **given: Any) -> None:
        config = self.quantization_config.config
        if not self.pre_quantized:
            self._loading = FromFloat(model, config)
            return
        files = given.get("checkpoint_files")
        if files:
            stamp = self.quantization_config.__dict__.pop("stamp", None)
            # The caller may have passed another folder's config on purpose.
            is_own_config = Path(self._config_source) in Path(files[0]).parents
            checks_stamp = is_own_config or not self._config_source
            self._snapshot = Snapshot(files, stamp if checks_stamp else None)
        self._loading = FromQuantized(model, config, files)

    def update_weight_conversions(self, conversions: list[object], *_: object) -> list[object]:
        """Drops the conversions for a quantized folder, which has the model's own layouts."""
        return [] if self.pre_quantized and self._loading else conversions

    def param_needs_quantization(
        self, model: PreTrainedModel, param_name: str, **_: object
    ) -> bool:
        # An adapter that is loaded later comes through here too.
        return self._loading is not None and bool(self._loading.wants(param_name))

    def get_quantize_ops(self) -> Loading | None:
        return self._loading

    def _process_model_after_weight_loading(
        self, model: PreTrainedModel, **_: object
    ) -> PreTrainedModel:
        loading, self._loading = self._loading, None
        assert loading is not None
        snapshot, self._snapshot = self._snapshot, None
        if snapshot:
            snapshot.check()
            check_again_in_an_embedder(model, snapshot)
        loading.complete()
        for conversion in getattr(model, "_weight_conversions", None) or ():
            conversion.quantization_operation = None
        # With these marks transformers refuses casts, and some models take other code paths.
        model.is_quantized = False
        for part in model.modules():
            if hasattr(getattr(part, "config", None), "_is_quantized"):
                vars(part.config).pop("_is_quantized", None)
        return connect_libraries(model)

    def get_state_dict_and_metadata(
        self, model: PreTrainedModel
    ) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        return state_and_metadata(model)

    def is_serializable(self, **_: object) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        """Whether the model can be trained, as its adapters can."""
        return True
