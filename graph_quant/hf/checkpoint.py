"""The quantized weights in a folder's safetensors files."""

from collections.abc import Iterator, Mapping
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from graph_quant._support.errors import GraphQuantError
from graph_quant.quant.weight import PARTS, QuantizedWeight
from graph_quant.record import RECORD_KEY, Summary, summary
from graph_quant.state.entries import Entries, owned

# Without graph-quant, transformers tries to cast a scheme to the weight's dtype. This one has no
# cast, so that the load fails even with `ignore_mismatched_sizes=True`.
_UNCASTABLE = torch.float4_e2m1fn_x2


def _quantized_keys(keys: Any) -> list[str]:
    owners = (key.rpartition(".") for key in keys)
    return list(dict.fromkeys(name for name, _, part in owners if part in PARTS and name in keys))


def state_and_metadata(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    state = model.state_dict()
    for key in _quantized_keys(state):
        state[key] = state[key].view(torch.uint8).view(_UNCASTABLE)
    return state, {RECORD_KEY: summary(model).to_json()}


class Checkpoint(Mapping[str, Tensor]):
    """Reads a tensor only when it is asked for."""

    def __init__(self, files: list[str] | None) -> None:
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            raise GraphQuantError(
                "a quantized model loads only from the safetensors files that save_pretrained wrote"
            )
        readers = [safetensors.safe_open(file, "pt") for file in files]
        self._readers = {key: reader for reader in readers for key in reader.keys()}  # noqa: SIM118
        text = (readers[0].metadata() or {}).get(RECORD_KEY)
        self.record = Summary.from_json(text) if text else Summary()
        schemes = [
            key for key, one in self._readers.items() if one.get_slice(key).get_dtype() == "F4"
        ]
        codes = [key.removesuffix(".codes") for key in self if key.endswith("weight.codes")]
        self.quantized = {*schemes, *codes, *_quantized_keys(self._readers)}

    def __getitem__(self, key: str) -> Tensor:
        tensor: Tensor = self._readers[key].get_tensor(key)
        return (
            tensor.view(torch.uint8).clone().view(torch.int32)
            if tensor.dtype == _UNCASTABLE
            else tensor
        )

    def __contains__(self, key: object) -> bool:
        return key in self._readers

    def __iter__(self) -> Iterator[str]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)

    def weight(self, key: str) -> QuantizedWeight:
        entries = Entries(self)
        weight = entries.get(key)
        if not isinstance(weight, QuantizedWeight):
            raise entries.refusal(key, "the checkpoint has its scheme and none of its tensors")
        # Off the file's mapping, which is not aligned and would follow a later write to the file.
        return owned(weight, assign=False)
