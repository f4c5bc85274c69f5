"""Safetensors files with a record and checksums, alone or as the shards of a folder."""

import json
import os
import zlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.tensors import identity, storage_of
from graph_quant.files.storage.files import replacing
from graph_quant.files.storage.ownership import (
    check_listed_weights,
    has_changed,
    is_our_shard,
    is_weight_file,
    read_manifest,
    tensor_metadata,
)
from graph_quant.files.streams import (
    File,
    is_path,
    is_replaceable,
    is_utf8,
    name_of,
    write_atomically,
)
from graph_quant.record import PROGRAM_KEY, RECORD_KEY, TENSOR_INDEX_KEY, Summary, joined_summaries

# Enough to tell a safetensors file from a zip archive.
START_BYTES = 9
# Metadata keys. The checksum of a whole model's record and index:
_FILE_HEADER_CHECKSUM = "graph_quant_crc32"
# A shard has those of all the model's tensors, since a download from the Hub fetches no other file.
_SHARD_CHECKSUMS = "graph_quant_checksums"
_SHARD_HEADER_CHECKSUM = "graph_quant_header_crc32"


def _tensor_checksum(tensor: Tensor) -> int:
    start = zlib.crc32(f"{tensor.dtype}{list(tensor.shape)}".encode())
    if not tensor.numel():
        return start
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, start)


def _file_header_checksum(metadata: dict[str, str]) -> str:
    return str(zlib.crc32((metadata[RECORD_KEY] + metadata[TENSOR_INDEX_KEY]).encode()))


def write(file: File, tensors: dict[str, Tensor], record: Summary) -> None:
    """Writes a whole model, with an index of its tensors' checksums, layouts and ties."""
    stored: dict[str, Tensor] = {}
    first_names: dict[Hashable, str] = {}
    storages = set()
    index: dict[str, dict[str, object]] = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or not tensor.is_cpu:
            raise GraphQuantError(f"safetensors cannot hold {name}, which is no dense CPU tensor")
        first = first_names.setdefault(identity(tensor), name)
        if first != name:
            index[name] = {"same_as": first}
            continue
        dense = tensor.detach().contiguous()
        stored[name] = dense.clone() if storage_of(dense) in storages else dense
        storages.add(storage_of(dense))
        # A product's last bits, and a convolution's layout, depend on the weight's strides.
        order = [] if tensor.is_contiguous() else list(tensor.dim_order())
        index[name] = {"crc32": _tensor_checksum(dense), "order": order}
    metadata = {"format": "pt", RECORD_KEY: record.to_json(), TENSOR_INDEX_KEY: json.dumps(index)}
    metadata[_FILE_HEADER_CHECKSUM] = _file_header_checksum(metadata)
    if not (is_replaceable(file) and is_utf8(os.path.realpath(name_of(file)))):
        data = safetensors.torch.save(stored, metadata)
        return write_atomically(file, lambda stream: stream.write(data))
    with replacing(Path(name_of(file))) as partial:
        try:
            safetensors.torch.save_file(stored, partial, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(first_line(error)) from error


def has_safetensors_header(start: bytes) -> bool:
    """Whether a file starts with a header's length, in eight bytes, and its opening brace."""
    return start[5:START_BYTES] == b"\0\0\0{"


def _raw_contents(
    file: File, stream: IO[bytes]
) -> tuple[dict[str, str], Iterator[tuple[str, Tensor]]]:
    if is_path(file) and is_utf8(name_of(file)) and os.path.isfile(name_of(file)):
        reader = safetensors.safe_open(name_of(file), "pt")
        return reader.metadata() or {}, ((key, reader.get_tensor(key)) for key in reader.keys())  # noqa: SIM118
    data = stream.read()
    tensors = safetensors.torch.load(data)
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return header.get("__metadata__", {}), iter(tensors.items())


def _own_copy(tensor: Tensor, order: list[int]) -> Tensor:
    """Copies a tensor off the file's mapping, which is unaligned and would follow later writes."""
    layout = order or [*range(tensor.dim())]
    blank = torch.empty_permuted(tensor.shape, layout, dtype=tensor.dtype, device="cpu")
    return blank.copy_(tensor)


def read(file: File, stream: IO[bytes], *, keep: bool) -> tuple[dict[str, Tensor], Summary]:
    """Checks a file, and returns its tensors and its record. Without `keep`, only the record."""
    name = name_of(file)

    def damaged(why: str) -> GraphQuantError:
        return GraphQuantError(f"{name} is truncated or damaged: {why}; copy or save it again")

    tensors = {}
    try:
        metadata, stored = _raw_contents(file, stream)
        if PROGRAM_KEY in metadata:
            raise GraphQuantError(f"{name} holds a program; load it by a path that ends in .gq")
        if not metadata.keys() & {RECORD_KEY, TENSOR_INDEX_KEY, _FILE_HEADER_CHECKSUM}:
            raise GraphQuantError(
                f"{name} is not a graph-quant file: it has no record. Write one with "
                "graph_quant.save; for a folder from save_pretrained, use from_pretrained"
            )
        if not metadata.keys() & {TENSOR_INDEX_KEY, _FILE_HEADER_CHECKSUM}:
            raise GraphQuantError(
                f"{name} is part of a folder from save_pretrained; give that folder to "
                "from_pretrained, or to graph-quant inspect"
            )
        record = Summary.from_json(metadata[RECORD_KEY])
        if metadata[_FILE_HEADER_CHECKSUM] != _file_header_checksum(metadata):
            raise damaged("the checksum of its record is wrong")
        index = json.loads(metadata[TENSOR_INDEX_KEY])
        for key, tensor in stored:
            entry = index.pop(key)
            if _tensor_checksum(tensor) != entry["crc32"]:
                raise damaged(f"the checksum of {key} is wrong")
            tensors[key] = _own_copy(tensor, entry["order"]) if keep else tensor
        tensors.update({key: tensors[entry["same_as"]] for key, entry in index.items()})
    except GraphQuantError:
        raise
    except (safetensors.SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise damaged(first_line(error)) from error
    return tensors if keep else {}, record


def _damaged(file: Path, why: str) -> GraphQuantError:
    return GraphQuantError(f"{file} is damaged: {why}; copy or save the folder again")


def _shard_header_checksum(metadata: Mapping[str, str]) -> str:
    ours = sorted(
        key for key in metadata if key.startswith(RECORD_KEY) and key != _SHARD_HEADER_CHECKSUM
    )
    return str(zlib.crc32(json.dumps([(key, metadata[key]) for key in ours]).encode()))


def with_checksums(metadata: dict[str, str], state: Mapping[str, Tensor]) -> dict[str, str]:
    """Returns a shard's metadata with the checksums of the state and of the metadata itself.

    Each tensor is listed with all its names, since only one name of a tied tensor is saved.
    """
    names = defaultdict(list)
    for key, tensor in state.items():
        if isinstance(tensor, Tensor):
            names[identity(tensor)].append(key)
    table = [(keys, _tensor_checksum(state[keys[0]].contiguous())) for keys in names.values()]
    metadata = {**metadata, _SHARD_CHECKSUMS: json.dumps(table)}
    return {**metadata, _SHARD_HEADER_CHECKSUM: _shard_header_checksum(metadata)}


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
        first = next(iter(self._readers))
        expected = _shard_header_checksum(self.metadata)
        for file, reader in self._readers.items():
            metadata = reader.metadata() or {}
            checksum = _shard_header_checksum(metadata)
            has_checksums = metadata.keys() & {_SHARD_CHECKSUMS, _SHARD_HEADER_CHECKSUM}
            if has_checksums and metadata.get(_SHARD_HEADER_CHECKSUM) != checksum:
                raise _damaged(file, "the checksum of its record is wrong")
            if checksum != expected:
                raise _damaged(file, f"it is not from the same save as {first.name}")

    def verify(self) -> None:
        """Checks the headers and tensors. Files older than checksums need only belong together."""
        self._check_headers()
        if _SHARD_CHECKSUMS not in self.metadata:
            return
        table = json.loads(self.metadata[_SHARD_CHECKSUMS])
        for keys, _ in table:
            if not any(key in self.files for key in keys):
                raise _damaged(next(iter(self._readers)).parent, f"it lacks {keys[0]}")
        expected = {key: checksum for keys, checksum in table for key in keys}
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            found = [*pool.map(_tensor_checksum, map(self.tensor, self.files))]
        for (key, file), checksum in zip(self.files.items(), found, strict=True):
            if checksum != expected.get(key):
                raise _damaged(file, f"the checksum of {key} is wrong")


def _indexed_files(index: Path) -> list[Path]:
    try:
        names = json.loads(index.read_bytes())["weight_map"].values()
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(index, "it does not list the shards") from error
    return [index.parent / name for name in sorted(set(names))]


def _models_in(model_folder: Path) -> list[list[Path]]:
    """Returns the files of each quantized model in a folder. Each variant counts as a model."""
    sharded = [*map(_indexed_files, sorted(model_folder.glob("model.safetensors.index*.json")))]
    indexed = {file for files in sharded for file in files}
    whole = [
        [file] for file in sorted(model_folder.glob("model*.safetensors")) if file not in indexed
    ]

    def may_be_ours(file: Path) -> bool:
        return not file.is_file() or is_our_shard(file) or tensor_metadata(file) is None

    return [files for files in (*sharded, *whole) if any(map(may_be_ours, files))]


def examine_folder(folder: Path) -> tuple[Summary | None, list[str]]:
    """Checks all the weights. Returns their record, and the other files that have changed."""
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
    for model_folder in (folder, *towers):
        for files in _models_in(model_folder):
            shards = Shards(files)
            shards.verify()
            if RECORD_KEY in shards.metadata:
                name = model_folder.relative_to(folder).as_posix()
                records.setdefault(name, Summary.from_json(shards.metadata[RECORD_KEY]))
    return (joined_summaries(records) if records else None), changed
