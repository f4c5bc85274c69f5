"""Where the result goes. It is written beside that place, and moved in once it has passed."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from graph_quant._support.errors import GraphQuantError, naming_write_errors
from graph_quant.files.onnx.files import move_in_with_data
from graph_quant.files.storage import folders
from graph_quant.files.storage.files import check_not_read_only, prepare_to_replace, real_path
from graph_quant.files.storage.ownership import check_file_is_replaceable
from graph_quant.files.storage.scratch import files_in, scratch_folder
from graph_quant.files.streams import is_replaceable, suffix_of

# Beside a config.json, transformers would read these in place of the model's own weights.
_WEIGHT_NAMES = ("model.safetensors", "pytorch_model.bin")


def check_writable(path: Path) -> None:
    with naming_write_errors(path):
        target = real_path(path)
        if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
            raise GraphQuantError(f"cannot write {path}: its folder is missing or read-only")
        check_not_read_only(target)


class Destination:
    def __init__(self, name: str) -> None:
        self.path = Path(name)
        self.is_folder = name.endswith(("/", os.sep)) or self.path.is_dir()
        self.form = "folder" if self.is_folder else suffix_of(name)

    def check(self, is_portable: bool) -> None:
        """Before the slow work."""
        if is_portable and self.form in ("folder", ".safetensors"):
            raise GraphQuantError(f"{self.path} would hold no ops, so it has no portable form")
        if self.path.is_dir():
            check_writable(self.path / "config.json")
            return folders.check_folder_is_replaceable(self.path)
        if self.path.exists() and (self.is_folder or not is_replaceable(self.path)):
            raise GraphQuantError(f"cannot write {self.path}: something else has that name")
        check_writable(self.path)
        check_file_is_replaceable(self.path)
        is_in_a_model = self.path.with_name("config.json").exists() and any(
            self.path.parent.glob("*model*.index.json")
        )
        shadows = any(self.path.with_name(x).exists() for x in _WEIGHT_NAMES if x != self.path.name)
        if self.path.name in _WEIGHT_NAMES and (is_in_a_model or shadows):
            raise GraphQuantError(
                f"{self.path} would hide the weights of the model in that folder; name another"
            )

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        """A file keeps its name, which ONNX writes into a model with external data."""
        if self.is_folder:
            with folders.staging(self.path) as folder:
                yield folder
        else:
            with scratch_folder(real_path(self.path).parent) as scratch:
                yield scratch / self.path.name

    def size_of(self, staged: Path) -> int:
        folder = staged if self.is_folder else staged.parent
        return sum((folder / name).stat().st_size for name in files_in(folder))

    def replace_with(self, staged: Path) -> None:
        with naming_write_errors(self.path):
            if self.is_folder:
                return folders.commit(staged, self.path)
            # It may have appeared while the model was quantized.
            check_file_is_replaceable(self.path)
            if len(files_in(staged.parent)) > 1:
                return move_in_with_data(staged.parent, self.path)
            prepare_to_replace(staged, real_path(self.path))
            staged.replace(real_path(self.path))
