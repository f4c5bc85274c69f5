"""The safetensors files of a Hugging Face folder: their checksums, and checking a whole folder.

The checksums are in each file's own header, since a download from the Hub fetches no other file.
"""

import json
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.tensors import identity
from graph_quant.files.storage.manifest import (
    check_listed_weights,
    has_changed,
    is_weight_file,
    read_manifest,
)
from graph_quant.files.storage.ownership import is_our_shard, tensor_metadata
from graph_quant.files.tensor_files import tensor_checksum
from graph_quant.record import RECORD_KEY, Summary, joined_summaries

_CHECKSUMS, _HEADER_CHECKSUM = "graph_quant_checksums", "graph_quant_header_crc32"


def _damaged(file: Path, why: str) -> GraphQuantError:
    return GraphQuantError(f"{file} is damaged: {why}; copy or save the folder again")


def _header_checksum(metadata: Mapping[str, str]) -> str:
    ours = sorted(key for key in metadata if key.startswith(RECORD_KEY) and key != _HEADER_CHECKSUM)
    return str(zlib.crc32(json.dumps([(key, metadata[key]) for key in ours]).encode()))


def with_checksums(metadata: dict[str, str], state: Mapping[str, Tensor]) -> dict[str, str]:
    """Each tensor is listed with all its names, since only one name of a tied tensor is saved."""
    names = defaultdict(list)
    for key, tensor in state.items():
        if isinstance(tensor, Tensor):
            names[identity(tensor)].append(key)
    table = [(keys, tensor_checksum(state[keys[0]].contiguous())) for keys in names.values()]
    metadata = {**metadata, _CHECKSUMS: json.dumps(table)}
    return {**metadata, _HEADER_CHECKSUM: _header_checksum(metadata)}


class Shards:
    """The files of one model. A tensor is read only when it is asked for."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._readers = {file: self._open(file) for file in files}
        self.files = {key: file for file, x in self._readers.items() for key in x.keys()}  # noqa: SIM118
        self.metadata: dict[str, str] = self._readers[files[0]].metadata() or {}

    @staticmethod
    def _open(file: Path) -> safetensors.safe_open:
        if not file.is_file():
            raise GraphQuantError(f"{file} is missing; copy or save the folder again")
        try:
            return safetensors.safe_open(file, "pt")
        except safetensors.SafetensorError as error:
            raise _damaged(file, f"it may be truncated ({first_line(error)})") from error

    def tensor(self, key: str) -> Tensor:
        tensor: Tensor = self._readers[self.files[key]].get_tensor(key)
        return tensor

    def dtype_name(self, key: str) -> str:
        return str(self._readers[self.files[key]].get_slice(key).get_dtype())

    def _check_headers(self) -> None:
        first, of_first = next(iter(self._readers)), _header_checksum(self.metadata)
        for file, reader in self._readers.items():
            metadata = reader.metadata() or {}
            checksum = _header_checksum(metadata)
            has_checksums = metadata.keys() & {_CHECKSUMS, _HEADER_CHECKSUM}
            if has_checksums and metadata.get(_HEADER_CHECKSUM) != checksum:
                raise _damaged(file, "the checksum of its record is wrong")
            if checksum != of_first:
                raise _damaged(file, f"it is not from the same save as {first.name}")

    def verify(self) -> None:
        """Files from before there were checksums need only belong together."""
        self._check_headers()
        if _CHECKSUMS not in self.metadata:
            return
        table = json.loads(self.metadata[_CHECKSUMS])
        for keys, _ in table:
            if not any(key in self.files for key in keys):
                raise _damaged(next(iter(self._readers)).parent, f"it lacks {keys[0]}")
        expected = {key: checksum for keys, checksum in table for key in keys}
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            found = [*pool.map(tensor_checksum, map(self.tensor, self.files))]
        for (key, file), checksum in zip(self.files.items(), found, strict=True):
            if checksum != expected.get(key):
                raise _damaged(file, f"the checksum of {key} is wrong")


def _indexed_files(index: Path) -> list[Path]:
    try:
        names = json.loads(index.read_bytes())["weight_map"].values()
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(index, "it does not list the shards") from error
    return [index.parent / name for name in sorted(set(names))]


def _models_in(place: Path) -> list[list[Path]]:
    """The files of each quantized model there. Variants are models of their own."""
    sharded = [*map(_indexed_files, sorted(place.glob("model.safetensors.index*.json")))]
    indexed = {file for files in sharded for file in files}
    whole = [[file] for file in sorted(place.glob("model*.safetensors")) if file not in indexed]

    def may_be_ours(file: Path) -> bool:
        return not file.is_file() or is_our_shard(file) or tensor_metadata(file) is None

    return [files for files in (*sharded, *whole) if any(map(may_be_ours, files))]


def examine_folder(folder: Path) -> tuple[Summary | None, list[str]]:
    """Checks all the weights. Gives their record, and the other files that have changed."""
    changed = []
    for name, checksum in read_manifest(folder).items():
        path = folder / name
        if is_weight_file(name) and not path.exists():
            raise GraphQuantError(f"{path} is missing; copy or save the folder again")
        if not path.exists() or has_changed(path, checksum):
            changed.append(name)
    check_listed_weights(folder)
    # sentence-transformers keeps each tower of a Router in a folder of its own.
    towers = sorted(folder.glob("[!.]*/**/")) if (folder / "modules.json").exists() else []
    records: dict[str, Summary] = {}
    for place in (folder, *towers):
        for files in _models_in(place):
            shards = Shards(files)
            shards.verify()
            if RECORD_KEY in shards.metadata:
                name = place.relative_to(folder).as_posix()
                records.setdefault(name, Summary.from_json(shards.metadata[RECORD_KEY]))
    return (joined_summaries(records) if records else None), changed
