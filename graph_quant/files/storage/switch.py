"""Replaces several files of a folder in one step, and touches no other.

Swapping the folder itself would fail on a mount point, and would strand whatever has it open. So
each name first becomes a link through `current`, which points at the old files:

    model.safetensors -> .graph_quant_switch/current/model.safetensors
                         .graph_quant_switch/current -> old

One rename then points `current` at the new files, and `settle` puts real files in the links'
places. Whenever the process dies, a reader finds all the old files or all the new ones.
"""

import contextlib
import os
import shutil
import sys
from pathlib import Path

from graph_quant.files.storage.files import check_not_read_only, prepare_to_replace
from graph_quant.files.storage.scratch import files_in

_WORK = ".graph_quant_switch"
# No library opens a folder without it.
_KEYSTONE = "config.json"


def _keystone_last(names: set[str]) -> list[str]:
    return sorted(names, key=lambda name: (name == _KEYSTONE, name))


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
    for name in _keystone_last(names):
        path = folder / name
        if os.path.lexists(path) and not _is_our_link(path):
            continue
        if (chosen / name).exists():
            (chosen / name).replace(_with_parents(path))
        else:
            path.unlink(missing_ok=True)
            _remove_empty_parents(folder, name)
    shutil.rmtree(work)


def _link_old_files(folder: Path, work: Path, names: list[str]) -> bool:
    """False where the file system has no links."""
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
    """A kill in here leaves a folder that does not open until it is settled, but no mixture."""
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
        check_not_read_only(folder / name)
    names, work = _keystone_last({*written, *removed}), folder / _WORK
    try:
        (work / "old").mkdir(parents=True)
        staged.rename(work / "new")
        if sys.platform != "win32" and _link_old_files(folder, work, names):
            _switch_by_links(folder, work, names)
        else:
            shutil.rmtree(work / "old")
            _switch_by_renames(folder, work, names)
    finally:
        settle(folder)
