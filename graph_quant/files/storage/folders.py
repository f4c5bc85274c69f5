"""Replaces the model in a folder. Other files stay, and nothing that we did not write is lost."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from graph_quant.files.storage.files import prepare_to_replace, real_path
from graph_quant.files.storage.manifest import (
    MANIFEST,
    Manifest,
    file_checksum,
    read_manifest,
    write_manifest,
)
from graph_quant.files.storage.ownership import (
    check_no_other_model,
    has_same_content,
    is_our_shard,
    not_ours,
    owned_files,
)
from graph_quant.files.storage.scratch import files_in, locked, remove_abandoned, scratch_folder
from graph_quant.files.storage.switch import settle, switch


def check_folder_is_replaceable(folder: Path) -> None:
    """What can be told before the new files exist."""
    owned = owned_files(folder, {folder})
    check_no_other_model(folder, owned)
    config = folder / "config.json"
    # One of ours that was edited may turn out to be what the save writes.
    if config.exists() and config not in owned and config.name not in read_manifest(folder):
        raise not_ours(config)


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """An empty folder on the same file system, from which `commit` can take the files."""
    folder = real_path(folder)
    # A save that was killed before the folder existed has left its files beside it.
    remove_abandoned(folder.parent)
    with scratch_folder(folder if folder.is_dir() else folder.parent) as staged:
        yield staged


def _manifest_of(staged: Path) -> Manifest:
    paths = {name: staged / name for name in files_in(staged) if name != MANIFEST}
    return {name: None if is_our_shard(x) else file_checksum(x) for name, x in paths.items()}


def _create(staged: Path, folder: Path) -> None:
    write_manifest(staged, _manifest_of(staged))
    for name in files_in(staged):
        prepare_to_replace(staged / name, folder / name)
    staged.rename(folder)


def _replace(staged: Path, folder: Path, is_superseded: Callable[[str], bool]) -> None:
    written, listed = _manifest_of(staged), read_manifest(folder)
    models = {(folder / name).parent for name, checksum in written.items() if checksum is None}
    owned = owned_files(folder, {folder, *models})
    for place in models:
        if (place / "config.json").relative_to(folder).as_posix() in written:
            check_no_other_model(place, owned)
    for name in [*written]:
        path = folder / name
        if os.path.lexists(path) and path not in owned:
            if not has_same_content(path, staged / name):
                raise not_ours(path)
            # Someone else's copy serves, and stays theirs. A config must bring our own keys.
            if name not in listed and path.name != "config.json":
                (staged / name).unlink()
                del written[name]
    earlier = {path.relative_to(folder).as_posix() for path in owned} - {MANIFEST, *written}
    removed = set(filter(is_superseded, earlier))
    kept = {name: crc for name, crc in listed.items() if name in earlier - removed}
    write_manifest(staged, kept | written)
    switch(staged, folder, removed)


def commit(staged: Path, folder: Path, is_superseded: Callable[[str], bool] | None = None) -> None:
    """`is_superseded` picks, of our earlier files, those to remove. By default all go."""
    folder = real_path(folder)
    if not folder.exists():
        try:
            return _create(staged, folder)
        except OSError:
            # Another save may have created it meanwhile.
            if not folder.is_dir():
                raise
    with locked(folder):
        settle(folder)
        _replace(staged, folder, is_superseded or (lambda _: True))
