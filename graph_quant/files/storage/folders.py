"""Replaces the model in a folder. Other files stay, and nothing that we did not write is lost.

Swapping the folder itself would fail on a mount point, and would strand whatever has it open. So
each name first becomes a link through `current`, which points at the old files:

    model.safetensors -> .graph_quant_switch/current/model.safetensors
                         .graph_quant_switch/current -> old

One rename then points `current` at the new files, and `settle` replaces the links with real files.
Whenever the process dies, a reader finds all the old files or all the new ones.
"""

import contextlib
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from graph_quant.files.storage.files import (
    check_may_replace,
    discard,
    files_in,
    locked,
    prepare_to_replace,
    real_path,
    remove_abandoned,
    scratch_folder,
)
from graph_quant.files.storage.ownership import (
    MANIFEST,
    Manifest,
    check_no_other_model,
    file_checksum,
    has_same_content,
    is_our_shard,
    not_ours,
    owned_files,
    read_manifest,
    write_manifest,
)

_WORK = ".graph_quant_switch"
# No library opens a folder without it, so it is the first to go and the last to come.
_CONFIG = "config.json"


def _config_last(names: set[str]) -> list[str]:
    return sorted(names, key=lambda name: (name == _CONFIG, name))


def _with_parents(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _is_our_link(path: Path) -> bool:
    return path.is_symlink() and _WORK in path.readlink().parts


def _remove_empty_parents(folder: Path, name: str) -> None:
    with contextlib.suppress(OSError):
        for parent in Path(name).parents[:-1]:
            (folder / parent).rmdir()


def settle(folder: Path) -> None:
    """Finishes a switch that has taken effect, and undoes one that has not."""
    work = folder / _WORK
    if not work.is_dir():
        return
    chosen = work / "current" if (work / "current").exists() else work / "old"
    names = {name for side in (work / "old", work / "new", chosen) for name in files_in(side)}
    for name in _config_last(names):
        path = folder / name
        if os.path.lexists(path) and not _is_our_link(path):
            continue
        if (chosen / name).exists():
            (chosen / name).replace(_with_parents(path))
        else:
            path.unlink(missing_ok=True)
            _remove_empty_parents(folder, name)
    discard(work)


def _link_old_files(folder: Path, work: Path, names: list[str]) -> bool:
    """Hard-links the old files below `current`. Returns False if the file system has no links."""
    try:
        for name in names:
            if (folder / name).exists():
                os.link((folder / name).resolve(), _with_parents(work / "old" / name))
        (work / "current").symlink_to("old", target_is_directory=True)
    except OSError:
        return False
    return True


def _switch_by_links(folder: Path, work: Path, names: list[str]) -> None:
    link = work / "link"
    for name in names:
        path = _with_parents(folder / name)
        link.symlink_to(os.path.relpath(work / "current" / name, path.parent.resolve()))
        link.replace(path)
    link.symlink_to("new", target_is_directory=True)
    link.replace(work / "current")


def _switch_by_renames(folder: Path, work: Path, names: list[str]) -> None:
    """Switches without links. After a kill, the folder opens only once settled, but never mixed."""
    for name in reversed(names):
        if (folder / name).exists():
            (folder / name).replace(_with_parents(work / "old" / name))
    (work / "new").rename(work / "current")


def switch(staged: Path, folder: Path, removed: set[str]) -> None:
    """Moves in every file of `staged`, and takes out `removed`.

    `folder` is a real path. The caller holds its lock and has settled it.
    """
    written = files_in(staged)
    for name in written:
        prepare_to_replace(staged / name, folder / name)
    for name in removed:
        check_may_replace(folder / name)
    names = _config_last({*written, *removed})
    work = folder / _WORK
    try:
        (work / "old").mkdir(parents=True)
        staged.rename(work / "new")
        if sys.platform != "win32" and _link_old_files(folder, work, names):
            _switch_by_links(folder, work, names)
        else:
            shutil.rmtree(work / "old")
            _switch_by_renames(folder, work, names)
    finally:
        try:
            settle(folder)
        except OSError:
            # On Windows a virus scanner may hold a new file for a moment, and no link stands in.
            time.sleep(0.2)
            settle(folder)


def check_folder_is_replaceable(folder: Path) -> None:
    """Refuses a folder for whatever can be told before the new files exist."""
    owned = owned_files(folder, {folder})
    check_no_other_model(folder, owned)
    config = folder / _CONFIG
    # One of ours that was edited may turn out to be what the save writes.
    if config.exists() and config not in owned and config.name not in read_manifest(folder):
        raise not_ours(config)


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yields an empty folder on the same file system, from which `commit` can take the files."""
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
    written = _manifest_of(staged)
    listed = read_manifest(folder)
    model_folders = {
        (folder / name).parent for name, checksum in written.items() if checksum is None
    }
    owned = owned_files(folder, {folder, *model_folders})
    for model_folder in model_folders:
        if (model_folder / _CONFIG).relative_to(folder).as_posix() in written:
            check_no_other_model(model_folder, owned)
    for name in [*written]:
        path = folder / name
        if os.path.lexists(path) and path not in owned:
            if not has_same_content(path, staged / name):
                raise not_ours(path)
            # Someone else's copy serves, and stays theirs. A config must bring our own keys.
            if name not in listed and path.name != _CONFIG:
                (staged / name).unlink()
                del written[name]
    earlier = {path.relative_to(folder).as_posix() for path in owned} - {MANIFEST, *written}
    removed = set(filter(is_superseded, earlier))
    kept = {name: crc for name, crc in listed.items() if name in earlier - removed}
    write_manifest(staged, kept | written)
    switch(staged, folder, removed)


def commit(staged: Path, folder: Path, is_superseded: Callable[[str], bool] | None = None) -> None:
    """Moves the staged files into the folder, which it creates if need be.

    `is_superseded` picks, of our earlier files, those to remove. By default all go.
    """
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
