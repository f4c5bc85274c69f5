"""Tells the files that graph-quant wrote from those that it must not replace."""

import filecmp
import json
import os
import zipfile
import zlib
from pathlib import Path

from graph_quant._support.errors import GraphQuantError, required
from graph_quant.record import ARCHIVE_RECORD, PROGRAM_KEY, RECORD_KEY, TENSOR_INDEX_KEY
from graph_quant_runtime.program import FOLDER_PROGRAM

MANIFEST = "graph_quant_files.json"
# By each file's path in the folder, its CRC-32. Weights that hold their own checksums have None.
Manifest = dict[str, int | None]

_CHUNK_BYTES = 2**20
_WEIGHT_SUFFIXES = (".safetensors", ".bin")
# What a save adds to a config.json. See `hf/config.py`.
NOTICE_KEY, STAMP_KEY = "transformers_weights", "graph_quant_stamp"
_BOOKKEEPING_KEYS = (NOTICE_KEY, STAMP_KEY, "transformers_version", "_from_model_config")
# The weights that transformers reads from a folder.
_FOLDER_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
# What `save_pretrained` always writes beside them.
_CONFIGS = ("config.json", "generation_config.json")
_BESIDE_WEIGHTS = (*_CONFIGS, "model.safetensors.index*.json")
_BESIDE_ADAPTERS = ("adapter_config.json", "generation_config.json")
# The limit that safetensors itself sets.
_LONGEST_HEADER = 100_000_000


def file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _stays_inside(name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts


def read_manifest(folder: Path) -> Manifest:
    """Returns the folder's manifest, which is empty if it has none."""
    path = folder / MANIFEST
    if not path.exists():
        return {}
    try:
        files: Manifest = dict(json.loads(path.read_bytes())["files"])
    except (ValueError, KeyError, TypeError) as error:
        raise GraphQuantError(f"{path} is damaged; copy it again, or remove it") from error
    return {name: crc for name, crc in files.items() if _stays_inside(name)}


def write_manifest(folder: Path, files: Manifest) -> None:
    (folder / MANIFEST).write_text(json.dumps({"files": files}, indent=2, sort_keys=True) + "\n")


def is_weight_file(name: str) -> bool:
    return name.endswith(_WEIGHT_SUFFIXES)


def has_changed(path: Path, checksum: int | None) -> bool:
    return checksum is not None and file_checksum(path) != checksum


def check_listed_weights(folder: Path) -> None:
    """Checks weights that hold no checksums, such as sentence-transformers' small modules."""
    for name, checksum in read_manifest(folder).items():
        path = folder / name
        if is_weight_file(name) and path.exists() and has_changed(path, checksum):
            raise GraphQuantError(
                f"{path} is damaged: its checksum is wrong. Copy or save the folder again; if you "
                f"changed the file on purpose, remove {MANIFEST}"
            )


def tensor_metadata(path: Path) -> dict[str, str] | None:
    """Returns the metadata in a safetensors header, or None if there is no such header."""
    with path.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        try:
            header = json.loads(stream.read(size)) if size < _LONGEST_HEADER else None
        except (ValueError, RecursionError):
            return None
    return header.get("__metadata__", {}) if isinstance(header, dict) else None


def is_our_shard(path: Path) -> bool:
    """Whether the file holds weights that `save_pretrained` wrote for a quantized model."""
    if path.suffix != ".safetensors" or not path.is_file():
        return False
    metadata = tensor_metadata(path) or {}
    return RECORD_KEY in metadata and TENSOR_INDEX_KEY not in metadata


def onnx_metadata(file: object) -> dict[str, str] | None:
    """Returns the metadata of an ONNX file, or None if it cannot be parsed."""
    onnx = required("onnx", "an .onnx file", "onnx")
    protobuf = required("google.protobuf.message", "an .onnx file", "onnx")
    try:
        model = onnx.load(file, format="protobuf", load_external_data=False)
    except (protobuf.DecodeError, ValueError):
        return None
    return {entry.key: entry.value for entry in model.metadata_props}


def has_record(path: Path, suffix: str) -> bool:
    """Whether the file has the record that `graph_quant.save` writes."""
    if (metadata := tensor_metadata(path)) is not None:
        return TENSOR_INDEX_KEY in metadata or PROGRAM_KEY in metadata
    try:
        with zipfile.ZipFile(path) as archive:
            names = (name.partition("/")[2] for name in archive.namelist())
            return f"extra/{ARCHIVE_RECORD}" in names
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return suffix == ".onnx" and RECORD_KEY in (onnx_metadata(path) or {})


def _settings_in(path: Path) -> object:
    def without_bookkeeping(items: dict[str, object]) -> dict[str, object]:
        return {key: value for key, value in items.items() if key not in _BOOKKEEPING_KEYS}

    return json.loads(path.read_bytes(), object_hook=without_bookkeeping)


def has_same_content(old: Path, new: Path) -> bool:
    """Whether replacing `old` loses nothing. A config is compared by its values."""
    if not old.is_file():
        return False
    if filecmp.cmp(old, new, shallow=False):
        return True
    try:
        return new.name in _CONFIGS and _settings_in(old) == _settings_in(new)
    except (ValueError, RecursionError):
        return False


def not_ours(path: Path) -> GraphQuantError:
    return GraphQuantError(
        f"{path} would be lost, and graph-quant did not write it as it is now. Nothing was "
        "replaced; save somewhere else, or remove it first"
    )


def check_file_is_replaceable(path: Path) -> None:
    """Refuses a file that is neither empty nor known to be an earlier result."""
    if path.is_file() and path.stat().st_size and not has_record(path, path.suffix.lower()):
        raise not_ours(path)


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern) if path.is_file())


def _is_as_listed(path: Path, checksum: int | None) -> bool:
    if not path.is_file():
        return False
    if checksum is not None:
        return not has_changed(path, checksum)
    # Another model may have been saved over it.
    return is_our_shard(path) or not path.stat().st_size


def owned_files(folder: Path, model_folders: set[Path]) -> set[Path]:
    """Returns the files that we wrote: unchanged ones in the manifest, our shards and programs.

    Shards are sought in `model_folders`. Those older than manifests bring their configs.
    """
    listed = read_manifest(folder)
    owned = {folder / name for name, crc in listed.items() if _is_as_listed(folder / name, crc)}
    for model_folder in model_folders:
        owned.add(model_folder / MANIFEST)
        owned.update(x for x in _matching(model_folder, (FOLDER_PROGRAM,)) if has_record(x, ".gq"))
        for shard in filter(is_our_shard, model_folder.glob("*.safetensors")):
            beside = _BESIDE_ADAPTERS if shard.name.startswith("adapter") else _BESIDE_WEIGHTS
            is_listed = shard.relative_to(folder).as_posix() in listed
            owned.update([shard] if is_listed else [shard, *_matching(model_folder, beside)])
    return set(filter(os.path.lexists, owned))


def check_no_other_model(model_folder: Path, owned: set[Path]) -> None:
    """Refuses a folder with another model, whose weights would be replaced or lose their config."""
    for path in _matching(model_folder, _FOLDER_WEIGHTS):
        if path not in owned and not (path.suffix == ".safetensors" and has_record(path, "")):
            raise not_ours(path)
