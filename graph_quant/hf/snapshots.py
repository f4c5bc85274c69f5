"""Refuses a model whose folder was saved to while it loaded.

The libraries open a folder's files one after another, and so could read parts of two saves.
"""

import os
import weakref
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from graph_quant._support.errors import GraphQuantError
from graph_quant.eager.libraries import is_embedder
from graph_quant.hf.notice import stamp_in


def _version_of(file: str) -> tuple[int, int, int] | None:
    """Every save gives the weights new files, so this differs after one."""
    try:
        status = os.stat(file)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Snapshot:
    """The weight files as a load found them, and the stamp of the config that it read before."""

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
    """An embedder takes its modules only once it has read them all."""
    if child is not None and _of_loaded_models and is_embedder(parent):
        for part in child.modules():
            if snapshot := _of_loaded_models.pop(part, None):
                snapshot.check()


nn.modules.module.register_module_module_registration_hook(_on_new_child)
