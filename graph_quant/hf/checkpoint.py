"""The quantized weights in a folder's safetensors files: how they are written and read."""

import json
import os
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from graph_quant._support.errors import GraphQuantError
from graph_quant.config import TABLE
from graph_quant.eager.layers import saves_adapter_alone
from graph_quant.eager.libraries import is_embedder
from graph_quant.eager.matrices import Matrix
from graph_quant.eager.summary import current_summary
from graph_quant.files.storage.ownership import check_listed_weights
from graph_quant.files.tensor_files import Shards, with_checksums
from graph_quant.hf.config import stamp_in
from graph_quant.quant.state import StateReader, encode_form
from graph_quant.quant.weight import PARTS, Form, QuantizedWeight
from graph_quant.record import RECORD_KEY, Summary

# Without graph-quant, transformers tries to cast a scheme to the weight's dtype. This one has no
# cast, so that the load fails even with `ignore_mismatched_sizes=True`.
_UNCASTABLE = torch.float4_e2m1fn_x2
# The dtypes of the float buffers that no state holds, such as RoPE's frequencies.
_BUFFER_DTYPES = "graph_quant_buffer_dtypes"


def _quantized_keys(keys: Collection[str]) -> list[str]:
    owners = (key.rpartition(".") for key in keys)
    return list(dict.fromkeys(name for name, _, part in owners if part in PARTS and name in keys))


def state_and_metadata(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    state = model.state_dict()
    for key in _quantized_keys(state):
        state[key] = state[key].view(torch.uint8).view(_UNCASTABLE)
    metadata = {RECORD_KEY: current_summary(model).to_json()}
    if saves_adapter_alone(model):
        return state, metadata
    buffer_dtypes = {
        name: str(buffer.dtype)
        for name, buffer in model.named_buffers()
        if name not in state and buffer.is_floating_point()
        if not isinstance(model.get_submodule(name.rpartition(".")[0]), Matrix)
    }
    return state, with_checksums(metadata | {_BUFFER_DTYPES: json.dumps(buffer_dtypes)}, state)


class Checkpoint(Mapping[str, Tensor]):
    """A folder's tensors. It verifies all checksums first, and reads each tensor on demand."""

    def __init__(self, files: list[str] | None) -> None:
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            raise GraphQuantError(
                "a quantized model loads only from the safetensors files that save_pretrained wrote"
            )
        self._shards = shards = Shards([*map(Path, files)])
        shards.verify()
        folder = Path(files[0]).parent
        is_tower = (folder.parent / "router_config.json").exists()
        check_listed_weights(folder.parent if is_tower else folder)
        record = shards.metadata.get(RECORD_KEY)
        self.record = Summary.from_json(record) if record else Summary()
        dtype_names = json.loads(shards.metadata.get(_BUFFER_DTYPES, "{}"))
        self.buffer_dtypes: dict[str, torch.dtype] = {
            key: getattr(torch, name.removeprefix("torch.")) for key, name in dtype_names.items()
        }
        self._restored: dict[str, Tensor] = {}
        schemes = [key for key in shards.files if shards.dtype_name(key) == "F4"]
        codes = [key.removesuffix(".codes") for key in self if key.endswith("weight.codes")]
        self.quantized = {*schemes, *codes, *_quantized_keys(shards.files)}

    def __getitem__(self, key: str) -> Tensor:
        if key in self._restored:
            return self._restored[key]
        tensor = self._shards.tensor(key)
        is_scheme = tensor.dtype == _UNCASTABLE
        return tensor.view(torch.uint8).clone().view(torch.int32) if is_scheme else tensor

    def __contains__(self, key: object) -> bool:
        return key in self._shards.files or key in self._restored

    def __iter__(self) -> Iterator[str]:
        return iter([*self._shards.files, *self._restored])

    def __len__(self) -> int:
        return len(self._shards.files) + len(self._restored)

    def restore_dropped_scheme(self, key: str, dtype: torch.dtype) -> None:
        """Supplies a position table's scheme, which transformers dropped from older folders."""
        codes = f"{key}.codes"
        if key not in self and codes in self and self[codes].dim() == 2:
            rows, width = self[codes].shape
            numbers = encode_form(Form(TABLE, rows, width, dtype))
            self._restored[key] = torch.tensor(numbers, dtype=torch.int32, device="cpu")

    def weight(self, key: str) -> QuantizedWeight:
        entries = StateReader(self)
        weight = entries.get(key)
        if not isinstance(weight, QuantizedWeight):
            raise entries.refusal(key, "the checkpoint has its scheme and none of its tensors")
        # A copy, as the file's mapping is not aligned and would follow a later write to the file.
        return weight.clone()


def _version_of(file: str) -> tuple[int, int, int] | None:
    """Returns a value that differs after each save, since a save writes new files."""
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Snapshot:
    """The weight files as a load found them, checked against the stamp of the config it read.

    The libraries open a folder's files one after another, and so could read parts of two saves.
    """

    def __init__(self, files: Sequence[str], stamp: object) -> None:
        self._versions = {file: _version_of(file) for file in files}
        self._folder = Path(files[0]).parent
        if stamp is not None and stamp != stamp_in(self._folder / "config.json"):
            raise self._refusal()
        self.check()

    def _refusal(self) -> GraphQuantError:
        return GraphQuantError(
            f"{self._folder} was saved to while it was being loaded, which would mix two models; "
            "load it again, its config included"
        )

    def check(self) -> None:
        if any(_version_of(file) != version for file, version in self._versions.items()):
            raise self._refusal()


# sentence-transformers goes on to read its other modules after the transformer has loaded.
_of_loaded_models: weakref.WeakKeyDictionary[nn.Module, Snapshot] = weakref.WeakKeyDictionary()


def check_again_in_an_embedder(model: nn.Module, snapshot: Snapshot) -> None:
    _of_loaded_models[model] = snapshot


def _on_new_child(parent: nn.Module, _name: str, child: nn.Module | None) -> None:
    """Checks the snapshots again as an embedder takes its modules, having read them all."""
    if child is not None and _of_loaded_models and is_embedder(parent):
        for part in child.modules():
            if snapshot := _of_loaded_models.pop(part, None):
                snapshot.check()


nn.modules.module.register_module_module_registration_hook(_on_new_child)
