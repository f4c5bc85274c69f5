"""Where the result goes. It is written beside that place, and moved in once it has passed."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from graph_quant._support.errors import GraphQuantError
from graph_quant.export.streams import is_read_only, is_replaceable, move_in
from graph_quant.export.tensor_files import record_in_folder

# What an earlier model may have left in a folder, and a library would read with the new one.
_MODEL_FILES = """
    model*.safetensors model.safetensors.index.json generation_config.json *processor_config.json
    tokenizer.json tokenizer.model tokenizer_config.json special_tokens_map.json added_tokens.json
    vocab.json vocab.txt merges.txt normalizer.json chat_template.jinja modules.json
    sentence_bert_config.json config_sentence_transformers.json
""".split()


def check_writable(path: Path) -> None:
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise GraphQuantError(f"cannot write {path}: its folder is missing or read-only")
    if is_read_only(path):
        raise GraphQuantError(f"cannot write {path}: it is read-only; name another")


class Destination:
    def __init__(self, name: str) -> None:
        self.path = Path(name)
        self.is_folder = name.endswith(("/", os.sep)) or self.path.is_dir()
        self.form = "folder" if self.is_folder else self.path.suffix.lower()
        self._holds_our_model = False

    def check(self, is_portable: bool) -> None:
        """Before the slow work."""
        if is_portable and self.form in ("folder", ".safetensors"):
            raise GraphQuantError(f"{self.path} would hold no ops, so it has no portable form")
        if not self.path.is_dir():
            if self.path.exists() and (self.is_folder or not is_replaceable(self.path)):
                raise GraphQuantError(f"cannot write {self.path}: something else has that name")
            return check_writable(self.path)
        check_writable(self.path / "config.json")
        found = [x for name in ("config.json", *_MODEL_FILES) for x in self.path.glob(name)]
        self._holds_our_model = bool(found) and record_in_folder(self.path) is not None
        if found and not self._holds_our_model:
            raise GraphQuantError(
                f"{self.path} holds {found[0].name}, which graph-quant did not write and would "
                "replace; name a new folder"
            )

    @contextlib.contextmanager
    def staged(self) -> Iterator[Path]:
        """A file keeps its name, which ONNX writes into a model with external data."""
        beside = self.path if self.path.is_dir() else self.path.parent
        with tempfile.TemporaryDirectory(".partial", ".", beside) as scratch:
            yield Path(scratch, "model" if self.is_folder else self.path.name)

    def files_in(self, staged: Path) -> list[Path]:
        return [path for path in staged.parent.rglob("*") if path.is_file()]

    def replace_with(self, staged: Path) -> None:
        if not self.is_folder:
            move_in(staged.parent, self.path.parent, follow=True)
            return
        written = move_in(staged, self.path, follow=False)
        for name in _MODEL_FILES if self._holds_our_model else ():
            for path in self.path.glob(name):
                if Path(path.name) not in written:
                    path.unlink()
