"""The list, in a folder, of the files that graph-quant wrote there."""

import json
import zlib
from pathlib import Path

from graph_quant._support.errors import GraphQuantError

MANIFEST = "graph_quant_files.json"
# By each file's path in the folder, its CRC-32. Weights that hold their own checksums have None.
Manifest = dict[str, int | None]

_CHUNK_BYTES = 2**20
_WEIGHT_SUFFIXES = (".safetensors", ".bin")


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def read_manifest(folder: Path) -> Manifest:
    """Empty for a folder that has none."""
    path = folder / MANIFEST
    if not path.exists():
        return {}
    try:
        files: Manifest = dict(json.loads(path.read_bytes())["files"])
    except (ValueError, KeyError, TypeError) as error:
        raise GraphQuantError(f"{path} is damaged; copy it again, or remove it") from error
    return {name: crc for name, crc in files.items() if _stays_inside(name)}


def _stays_inside(name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts


def write_manifest(folder: Path, files: Manifest) -> None:
    (folder / MANIFEST).write_text(json.dumps({"files": files}, indent=2, sort_keys=True) + "\n")


def is_weight_file(name: str) -> bool:
    return name.endswith(_WEIGHT_SUFFIXES)


def has_changed(path: Path, checksum: int | None) -> bool:
    return checksum is not None and file_checksum(path) != checksum


def check_listed_weights(folder: Path) -> None:
    """Those of sentence-transformers' small modules, which hold no checksums of their own."""
    for name, checksum in read_manifest(folder).items():
        path = folder / name
        if is_weight_file(name) and path.exists() and has_changed(path, checksum):
            raise GraphQuantError(
                f"{path} is damaged: its checksum is wrong. Copy or save the folder again; if you "
                f"changed the file on purpose, remove {MANIFEST}"
            )
