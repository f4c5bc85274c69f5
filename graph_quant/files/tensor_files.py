"""A safetensors file with a record, and a checksum of every tensor and of the record."""

import json
import os
import zlib
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import IO

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from graph_quant._support.errors import GraphQuantError, first_line
from graph_quant._support.tensors import identity, storage_of
from graph_quant.files.storage.files import replacing
from graph_quant.files.streams import (
    File,
    is_path,
    is_replaceable,
    is_utf8,
    name_of,
    write_atomically,
)
from graph_quant.record import RECORD_KEY, TENSOR_INDEX_KEY, Summary

_RECORD, _INDEX, _CHECKSUM = RECORD_KEY, TENSOR_INDEX_KEY, "graph_quant_crc32"
START_BYTES = 9


def tensor_checksum(tensor: Tensor) -> int:
    start = zlib.crc32(f"{tensor.dtype}{list(tensor.shape)}".encode())
    return (
        zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, start)
        if tensor.numel()
        else start
    )


def _header_checksum(metadata: dict[str, str]) -> str:
    return str(zlib.crc32((metadata[_RECORD] + metadata[_INDEX]).encode()))


def write(file: File, tensors: dict[str, Tensor], record: Summary) -> None:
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
        index[name] = {"crc32": tensor_checksum(dense), "order": order}
    metadata = {"format": "pt", _RECORD: record.to_json(), _INDEX: json.dumps(index)}
    metadata[_CHECKSUM] = _header_checksum(metadata)
    if not (is_replaceable(file) and is_utf8(os.path.realpath(name_of(file)))):
        data = safetensors.torch.save(stored, metadata)
        return write_atomically(file, lambda stream: stream.write(data))
    with replacing(Path(name_of(file))) as partial:
        try:
            safetensors.torch.save_file(stored, partial, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(first_line(error)) from error


def is_start_of_one(start: bytes) -> bool:
    """The header's length in eight bytes, and the header's opening brace."""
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
    """Off the file's mapping, which is not aligned and would follow a later write to the file."""
    layout = order or [*range(tensor.dim())]
    blank = torch.empty_permuted(tensor.shape, layout, dtype=tensor.dtype, device="cpu")
    return blank.copy_(tensor)


def read(file: File, stream: IO[bytes], keep: bool) -> tuple[dict[str, Tensor], Summary]:
    """Without `keep`, the tensors are only checked."""
    name = name_of(file)

    def damaged(why: str) -> GraphQuantError:
        return GraphQuantError(f"{name} is truncated or damaged: {why}; copy or save it again")

    tensors = {}
    try:
        metadata, stored = _raw_contents(file, stream)
        if not metadata.keys() & {_RECORD, _INDEX, _CHECKSUM}:
            raise GraphQuantError(
                f"{name} is not a graph-quant file: it has no record. Write one with "
                "graph_quant.save; for a folder from save_pretrained, use from_pretrained"
            )
        if not metadata.keys() & {_INDEX, _CHECKSUM}:
            raise GraphQuantError(
                f"{name} is part of a folder from save_pretrained; give that folder to "
                "from_pretrained, or to graph-quant inspect"
            )
        record = Summary.from_json(metadata[_RECORD])
        if metadata[_CHECKSUM] != _header_checksum(metadata):
            raise damaged("the checksum of its record is wrong")
        index = json.loads(metadata[_INDEX])
        for key, tensor in stored:
            entry = index.pop(key)
            if tensor_checksum(tensor) != entry["crc32"]:
                raise damaged(f"the checksum of {key} is wrong")
            tensors[key] = _own_copy(tensor, entry["order"]) if keep else tensor
        tensors.update({key: tensors[entry["same_as"]] for key, entry in index.items()})
    except GraphQuantError:
        raise
    except (safetensors.SafetensorError, KeyError, ValueError, RuntimeError) as error:
        raise damaged(first_line(error)) from error
    return tensors if keep else {}, record
